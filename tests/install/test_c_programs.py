"""The example in C, built against an installation in both ways."""

import re
import shlex
import shutil

import pytest

import tenon
from support import ROOT
from support.installation import build_project, run

EXAMPLE = ROOT / "examples/c"


def assert_learns_the_curve(program):
    printed = run(program, EXAMPLE / "curve.onnxtxt", "trained.onnx").stdout
    assert float(re.search(r"y\(0.5\) = (\S+)", printed)[1]) == pytest.approx(0.5**3 - 0.5, abs=0.05)


def test_with_pkg_config(installation):
    lib = installation.prefix / "lib"
    env = {"PKG_CONFIG_PATH": lib / "pkgconfig"}
    assert run("pkg-config", "--modversion", "tenon", env=env).stdout.strip() == tenon.__version__
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "tenon", env=env).stdout)
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run("gcc", *strict, EXAMPLE / "train.c", "-o", "train", *flags, f"-Wl,-rpath,{lib}")
    assert re.findall(r"\[(libtenon.*)\]", run("readelf", "--dynamic", "train").stdout) == ["libtenon_c.so"]
    assert_learns_the_curve("./train")


def test_with_cmake(moved_tree):
    build_project(shutil.copytree(EXAMPLE, "source"), "built", f"-DCMAKE_PREFIX_PATH={moved_tree.prefix}")
    assert_learns_the_curve("built/train")
