"""The interface's promise: packs from other versions, compilers and standard libraries."""

import re
import shutil

import ml_dtypes
import numpy as np
import pytest

from support import ROOT, Op, Text, cli, random
from support.packs import INCLUDE, check_pack, compile_pack

FROZEN = ROOT / "tests" / "sdk" / "v1"
CUBE = ROOT / "sdk/examples/cube/cube.cpp"


def assert_cubes(pack):
    x, dy = random(3, 4), random(3, 4)
    cube = Op("com.acme.Cube", x, scale=2.0, options={"plugins": [pack]})
    cube.check_values(2 * x**3)
    np.testing.assert_allclose(cube.gradients(dy)[0], 6 * x**2 * dy, rtol=1e-5)
    assert check_pack(pack)["not_checked"] == []


def declarations(header):
    """Each struct's fields, and the other statements, without comments or spaces."""
    code = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.S)
    struct = re.compile(r"^(?:typedef )?struct (\w+) \{(.*?)^\}(?: \1)?;", re.S | re.M)
    structs = {name: re.sub(r"\s", "", fields) for name, fields in struct.findall(code)}
    rest = struct.sub("", code)
    statements = re.findall(
        r"#define (?!TENON_ABI_MINOR|TENON_C_API_VERSION).*|\w+ = \d+|(?:typedef|TENON_EXPORT \w)[^;]*;", rest
    )
    return structs, {re.sub(r"\s", "", statement) for statement in statements}


@pytest.mark.parametrize(
    "released", sorted(FROZEN.parent.glob("v*/tenon/*.h")), ids=lambda h: f"{h.parts[-3]}-{h.stem}"
)
def test_the_header_has_only_grown(released):
    old_structs, old_statements = declarations(released)
    folder = ROOT / "frontend" / "include" if released.name == "c_api.h" else INCLUDE
    structs, statements = declarations(folder / "tenon" / released.name)
    assert old_structs and old_statements <= statements
    for struct, fields in old_structs.items():
        assert structs[struct].startswith(fields), struct


def test_a_pack_of_version_1_0(tmp_path):
    pack = compile_pack(tmp_path, "gcc", "-std=c99", "-pedantic", FROZEN / "pack.c", include=FROZEN)
    model = """<ir_version: 10, opset_import: ["com.v1": 1]>
    g (float[N] x) => (float[N] y, float[M] z) {
        shifted = com.v1.Shift <by = 0.5> (x)
        y = com.v1.Scaled(shifted)
        once = com.v1.Positive(y)
        z = com.v1.Positive(once)
    }"""
    x, dy = random(20), random(20)
    case = Text(model, x=x, options={"plugins": [pack], "options": {"v1": {"factor": 3}}})
    y = 3 * (x + 0.5)
    case.check_values(y, y[y > 0])
    np.testing.assert_allclose(case.gradients(dy)[0], 3 * dy)
    Op("com.v1.Shift", 1.0, options={"plugins": [pack]}).refuses("Shift", "pack v1", "x is a scalar")
    assert check_pack(pack)["not_checked"] == []


def test_a_pack_of_version_1_0_meets_no_later_type(tmp_path):
    source = tmp_path / "pack.cpp"
    source.write_text("""#include <tenon/pack.hpp>
    TENON_OPS(pack) {
      using namespace tenon;
      const TypeSet all(~uint64_t{0});
      pack.op("com.acme", "Same", 1).type("T", all).input("x", "T").output("y", "T").shape(like_input)
          .kernel(all, view_input);
      pack.extend("", "Transpose", 26).kernel(all, Run([](Call&) { fail("the kernel was called"); }));
      pack.rewrite("watch", "Size", Stage::simplify, [](Rule&) -> Values { fail("the rewrite was called"); });
    }""")
    options = {"plugins": [compile_pack(tmp_path, "g++", source)]}
    Op("com.acme.Same", [1], options=options).check([1])
    Op("Transpose", [[1, 2]], options=options).refuses("the kernel was called")
    for x in (np.array([["a", "b"]], object), np.ones((1, 2), ml_dtypes.float6_e2m3fn)):
        Op("com.acme.Same", x, options=options).refuses("pack acme is for version 1.0")
        Op("Transpose", x, options=options).check(x.T)
        Op("Size", x, options=options).check(2)


@pytest.mark.parametrize("compiler", [["clang++"], ["g++", "-D_GLIBCXX_USE_CXX11_ABI=0"]], ids=" ".join)
def test_another_compiler_or_library(tmp_path, compiler):
    pack = compile_pack(tmp_path, *compiler, "-std=c++17", CUBE)
    assert_cubes(pack)
    Op("com.acme.Cube", np.float64([1]), options={"plugins": [pack]}).refuses("Cube", "float64")


@pytest.fixture
def newer_headers(tmp_path):
    """As a later release may have them: the next minor version, with a new field in every struct."""
    header = shutil.copytree(INCLUDE, tmp_path / "include") / "tenon" / "abi.h"
    code = re.sub(r"(?<=define TENON_ABI_MINOR )\d+", lambda minor: str(int(minor[0]) + 1), header.read_text())
    code, structs = re.subn(r"^\} Tenon\w+;", r"  int64_t newer[3];\n\g<0>", code, flags=re.M)
    assert structs > 8
    header.write_text(code)
    return tmp_path / "include"


def test_a_pack_built_with_newer_headers_loads(tmp_path, newer_headers):
    assert_cubes(compile_pack(tmp_path, "g++", CUBE, include=newer_headers))


def test_one_that_needs_a_newer_host_is_refused(tmp_path, newer_headers):
    pack = compile_pack(tmp_path, "g++", CUBE, "-DTENON_PACK_NEEDS_MINOR=2", include=newer_headers)
    message = "needs version 1.2 of the pack interface, and this Tenon has version 1.1"
    assert message in cli("packs", "--plugins", pack).stdout
    assert message in check_pack(pack, status=1)["faults"][0]


def test_a_struct_without_its_size_is_refused(tmp_path):
    source = tmp_path / "pack.c"
    source.write_text((FROZEN / "pack.c").read_text().replace(".size = sizeof positive,", ""))
    pack = compile_pack(tmp_path, "gcc", source)
    assert "TenonKernel whose field `size`" in cli("packs", "--plugins", pack).stdout
