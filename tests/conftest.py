import os
from pathlib import Path

import pytest

# Tenon proves each plan's aliasing, here and in the processes that tests start.
os.environ.setdefault("TENON_CHECK_PLANS", "1")
# The references' idle threads would spin on the cores that other tests need. NumPy reads this as it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from support import ops, seeds
from support.training import Project


def pytest_addoption(parser):
    parser.addoption("--device", help="run the op tests on this device instead of the CPU")
    parser.addoption("--graphs", default="0:250", help="the seeds of the random graphs, from A to B - 1", metavar="A:B")
    parser.addoption("--wheel", action="store_true", help="compile the project as a wheel, and test that too")
    parser.addoption(
        "--seeds", type=Path, help="keep the tests' small models and files in this folder, for the fuzzers"
    )


def pytest_configure(config):
    if device := config.getoption("device"):
        ops.DEFAULT_OPTIONS["device"] = device


@pytest.fixture(autouse=True)
def seeded(request):
    ops.reseed(request.node.name)


@pytest.fixture(autouse=True)
def sown(request, monkeypatch):
    folder = request.config.getoption("seeds")
    if folder:
        seeds.keep_models(folder, monkeypatch)
    yield
    if folder and "tmp_path" in request.node.funcargs:
        seeds.keep_files(folder, request.node.funcargs["tmp_path"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
