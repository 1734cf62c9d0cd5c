"""Each kind of installation, made once, in a folder whose name has a space."""

import sys
import tempfile

import pytest

from support import BUILD, ROOT
from support.installation import Installation, make_venv, run


@pytest.fixture(scope="session")
def far(tmp_path_factory):
    return tmp_path_factory.mktemp("far away").resolve()


@pytest.fixture(scope="session")
def moved_tree(far):
    run("cmake", "--install", BUILD, "--prefix", far / "first")
    prefix = (far / "first").rename(far / "moved")
    return Installation(prefix, prefix / "bin/tenon")


@pytest.fixture(scope="session")
def deb_file(far):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", far / "cpack")
    (file,) = (far / "cpack").glob("tenon_*.deb")
    return file


@pytest.fixture(scope="session")
def deb(far, deb_file):
    run("dpkg-deb", "--extract", deb_file, far / "root")
    return Installation(far / "root/usr", far / "root/usr/bin/tenon")


@pytest.fixture(scope="session")
def wheel_file(far, pytestconfig):
    if not pytestconfig.getoption("wheel"):
        pytest.skip("--wheel compiles the project once more, as a wheel")
    # Beside the build, its commands have the same relative paths, so ccache can reuse the build's objects.
    with tempfile.TemporaryDirectory(prefix="build-wheel-", dir=ROOT) as folder:
        options = ["--no-deps", "--wheel-dir", far / "dist", f"--config-settings=build-dir={folder}"]
        run(sys.executable, "-m", "pip", "wheel", *options, ROOT)
    (file,) = (far / "dist").glob("tenon_runtime-*.whl")
    return file


@pytest.fixture(scope="session")
def wheel(far, wheel_file):
    return make_venv(far / "plain", wheel_file)


@pytest.fixture(scope="session")
def repaired_wheel(far, wheel_file):
    run("auditwheel", "repair", "--exclude", "libmpi.so.*", "--wheel-dir", far / "wheelhouse", wheel_file)
    (file,) = (far / "wheelhouse").glob("*manylinux*.whl")
    return make_venv(far / "repaired", file, "scikit-build-core")


@pytest.fixture(params=["moved_tree", "deb", "wheel", "repaired_wheel"])
def installation(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
