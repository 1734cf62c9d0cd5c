"""What holds for every function of tenon/c_api.h. c_api_test.cpp tries each one's own work."""

import ctypes
import re
import subprocess

import pytest

import tenon
from support import BUILD, ROOT

HEADER = ROOT / "frontend/include/tenon/c_api.h"
LIBRARY = BUILD / "lib/libtenon_c.so"
DECLARED = re.findall(r"TENON_EXPORT (.+?) (tenon_\w+)\((.*?)\);", HEADER.read_text(), re.S)
FUNCTIONS = {
    name: re.sub(r"\(\*(\w+)\)\(.*?\)", r"* \1", parameters).split(",")
    for result, name, parameters in DECLARED
    if result == "TenonStatus"
}
NULLABLE = {("tenon_settings_new", "file"), ("tenon_fit", "options"), ("tenon_evaluate", "samples")}
NULLABLE |= {("tenon_register_pack", "user"), ("tenon_tensors_set", "shape"), ("tenon_with_state", "pairs")}


@pytest.fixture(scope="module")
def library():
    loaded = ctypes.CDLL(str(LIBRARY))
    loaded.tenon_error.restype = loaded.tenon_version.restype = ctypes.c_char_p
    return loaded


def test_the_library_exports_the_header_and_nothing_else(library):
    listing = subprocess.run(["nm", "-D", "--defined-only", "-j", LIBRARY], capture_output=True, text=True, check=True)
    assert set(listing.stdout.split()) == {name for _, name, _ in DECLARED}
    assert library.tenon_version().decode() == tenon.__version__
    assert f"#define TENON_C_API_VERSION {library.tenon_c_api_version()}\n" in HEADER.read_text()


@pytest.fixture
def objects(library, project):
    """A valid handle of each type."""
    made = {kind: ctypes.c_void_p() for kind in ("TenonTensors", "TenonSettings", "TenonSession")}
    assert library.tenon_tensors_new(ctypes.byref(made["TenonTensors"])) == 0
    assert library.tenon_settings_new(bytes(project.file), ctypes.byref(made["TenonSettings"])) == 0
    assert library.tenon_training_new(made["TenonSettings"], ctypes.byref(made["TenonSession"])) == 0
    yield made
    for handle in (*made.values(), None):
        library.tenon_release(handle)


def argument(parameter, objects):
    """Something valid for a parameter's type."""
    kind = parameter.replace("const ", "").split()[0]
    if kind.removesuffix("*") in objects:
        return objects[kind.removesuffix("*")]
    numbers = {"double": ctypes.c_double(1), "size_t": ctypes.c_size_t(4), "int64_t": ctypes.c_int64(0)}
    if kind == "int32_t":
        return int("dtype" in parameter)
    return b"x" if kind == "char*" else numbers.get(kind, (ctypes.c_int64 * 16)())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_null_gives_a_message_that_names_the_parameter(library, objects, function):
    parameters = FUNCTIONS[function]
    for position, parameter in enumerate(parameters):
        name = parameter.split()[-1]
        if "*" not in parameter or (function, name) in NULLABLE:
            continue
        arguments = [argument(each, objects) for each in parameters]
        arguments[position] = None
        assert getattr(library, function)(*arguments) == 1
        message = library.tenon_error().decode()
        assert message.startswith(f"{function}: ")
        assert f"`{name}` is null" in message
