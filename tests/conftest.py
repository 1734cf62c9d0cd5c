import pytest

from support import ops
from support.training import Project


def pytest_addoption(parser):
    parser.addoption("--device", help="run the op tests on this device instead of the CPU")
    parser.addoption("--wheel", action="store_true", help="compile the last commit as a wheel, and test that too")


def pytest_configure(config):
    if device := config.getoption("device"):
        ops.DEFAULT_OPTIONS["device"] = device


@pytest.fixture(autouse=True)
def seeded(request):
    ops.reseed(request.node.name)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
