"""Array files, through a model that gives its input back."""

import gzip
import io
import json
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from support import Op, assert_close, cli, random

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()


@pytest.fixture
def echo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(like, given, output="out.npz", status=0):
        onnx.save(Op("Identity", like).model, "model.onnx")
        done = cli("run", "model.onnx", "-i", given, "-o", output, status=status)
        if status:
            return done.stderr
        if output.endswith(".npy"):
            return np.load(output)
        return (np.load(output) if output.endswith(".npz") else safetensors.numpy.load_file(output))["y0"]

    return run


def npy_bytes(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def idx_bytes(array, code):
    sizes = np.array(array.shape, ">u4").tobytes()
    return bytes([0, 0, code, array.ndim]) + sizes + array.astype(array.dtype.newbyteorder(">")).tobytes()


@pytest.mark.parametrize("dtype", TYPES)
def test_each_type(echo, dtype):
    x = random(2, 3, low=0, high=100).astype(dtype)
    np.savez_compressed("in.npz", x0=x)
    assert_close(echo(x, "in.npz", "out.safetensors"), x, 0)
    safetensors.numpy.save_file({"x0": x}, "in.safetensors", {"note": "text"})
    assert_close(echo(x, "in.safetensors", "out.npy"), x, 0)


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_layouts(echo, tmp_path, shape, order, version):
    x = random(*shape)
    (tmp_path / "in.npy").write_bytes(npy_bytes(x.astype(">f4" if version[0] == 2 else "<f4", order=order), version))
    assert_close(echo(x, "x0=in.npy"), x, 0)


def test_any_byte_but_zero_is_true(echo):
    x = np.uint8([0, 1, 2, 255]).view(bool)
    np.save("in.npy", x)
    assert_close(echo(x, "in.npy").view(np.uint8), np.uint8([0, 1, 1, 1]))


def test_types_that_numpy_saves_as_raw_bytes(echo):
    x = random(5, dtype=ml_dtypes.bfloat16)
    np.save("in.npy", x)
    assert_close(echo(x, "in.npy").view(x.dtype), x, 0)


@pytest.mark.parametrize(("dtype", "code"), [(np.uint8, 8), (np.int16, 11), (np.float64, 14)])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx(echo, tmp_path, dtype, code, pack):
    x = random(3, 2, 5, low=0, high=200).astype(dtype)
    (tmp_path / "images").write_bytes(pack(idx_bytes(x, code)))
    assert_close(echo(x, "x0=images"), x, 0)


def test_pb(echo):
    x = random(2, 3)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "in.pb")
    assert_close(echo(x, "x0=in.pb"), x, 0)


def test_conversions(echo):
    np.save("in.npy", np.array([1, 300]))
    assert_close(echo(np.zeros(2, np.int16), "in.npy"), np.array([1, 300], np.int16))
    assert "300" in echo(np.zeros(2, np.uint8), "in.npy", status=1)
    np.save("in.npy", np.array([0.1, 2.0]))
    assert_close(echo(random(2), "in.npy"), np.array([0.1, 2], np.float32), 0)
    assert "'x0'" in echo(np.zeros(2, np.int64), "in.npy", status=1)


@pytest.mark.parametrize(
    ("array", "word"),
    [
        (np.array([None, 1]), "pickle"),
        (np.zeros(1, "M8[s]"), "<M8"),
        (np.zeros(2, "i4,f4"), "record"),
        (np.zeros(1, "c8"), "<c8"),
    ],
)
def test_unsupported_types_are_named(echo, array, word):
    np.savez("in.npz", x0=array)
    message = echo(random(2), "in.npz", status=1)
    assert "in.npz" in message and "'x0'" in message and word in message


@pytest.mark.parametrize("name", ["in.npy", "in.npz", "in.safetensors", "in.idx", "in.idx.gz"])
def test_files_that_are_cut_short(echo, tmp_path, name):
    x = random(40, 3)
    np.save("in.npy", x)
    np.savez("in.npz", x0=x)
    safetensors.numpy.save_file({"x0": x}, "in.safetensors")
    (tmp_path / "in.idx").write_bytes(idx_bytes(x, 13))
    (tmp_path / "in.idx.gz").write_bytes(gzip.compress(idx_bytes(x, 13)))
    whole = (tmp_path / name).read_bytes()
    for length in (0, 1, 7, 30, len(whole) // 2, len(whole) - 1):
        (tmp_path / name).write_bytes(whole[:length])
        assert name in echo(x, f"x0={name}", status=1)


def test_a_safetensors_file_names_each_array_once(echo, tmp_path):
    entries = (f'"x0": {{"dtype": "F32", "shape": [1], "data_offsets": [{at}, {at + 4}]}}' for at in (0, 4))
    header = f"{{{', '.join(entries)}}}".encode()
    (tmp_path / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert "two arrays named 'x0'" in echo(random(1), "in.safetensors", status=1)


@pytest.mark.parametrize(
    ("dtype", "shape", "words"),
    [("C64", [1], "element type C64"), ("F4", [16], "element type F4"), ("F64", [1] * 17, "rank 17")],
)
def test_an_unsupported_array_in_a_safetensors_file_matters_only_if_it_is_read(echo, tmp_path, dtype, shape, words):
    def write(odd, plain):
        entries = {odd: {"dtype": dtype, "shape": shape, "data_offsets": [0, 8]}}
        header = json.dumps(entries | {plain: {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]}}).encode()
        (tmp_path / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8) + x.tobytes())

    x = random(2)
    write("other", "x0")
    assert_close(echo(x, "x0=in.safetensors"), x, 0)
    write("x0", "other")
    assert f"'x0': its {words} is not supported" in echo(x, "x0=in.safetensors", status=1)


def test_a_flipped_bit_in_an_npz(echo, tmp_path):
    x = random(200)
    np.savez("in.npz", x0=x)
    content = bytearray((tmp_path / "in.npz").read_bytes())
    content[500] ^= 1
    (tmp_path / "in.npz").write_bytes(content)
    assert "damaged" in echo(x, "in.npz", status=1)


@pytest.mark.parametrize("shape", ["(-2, -3)", "(4294967296, 4294967296)", "(99999999999999999999,)", "(2, x)", "(2"])
def test_impossible_shapes(echo, shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}".encode()
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("x0.npy", b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + bytes(24))
    assert "in.npz" in echo(random(2, 3), "in.npz", status=1)


def test_outputs_that_cannot_be_written(echo):
    np.save("in.npy", random(2))
    assert "out.csv" in echo(random(2), "in.npy", "out.csv", status=1)
    assert "nowhere/out.npz" in echo(random(2), "in.npy", "nowhere/out.npz", status=1)
