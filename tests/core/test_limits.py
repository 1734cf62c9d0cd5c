"""Each stated limit gives a refusal that names it, in a process that lacks the memory to go past it."""

import gzip
import json
import subprocess
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

from support import Op, Text, assert_close, parse, random
from support.command import SANITIZED, TENON

HEADER = '<ir_version: 8, opset_import: ["": 18, "local": 1]>\n'
X = np.float32([1, -2])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "neg.onnx")


def run(model="neg.onnx", given="x.npy", status=1, mib=200):
    """Returns the message, or with the status 0 the output."""
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, "model.onnx")
        model = "model.onnx"
    # The sanitizer reserves terabytes.
    limit = [] if SANITIZED else ["prlimit", f"--data={mib << 20}"]
    command = [*limit, TENON, "run", model, "-i", given, "-o", "y.npy", "--threads=1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == status, done.stderr
    return done.stderr if status else np.load("y.npy")


def test_rank():
    x = random(*[1] * 16)
    Op("Neg", x).check_values(-x)
    Op("Neg", x[None]).refuses("rank", "16")
    Op("Unsqueeze", x, [0]).refuses("Unsqueeze", "rank", "16")
    Op("Reshape", x, [1] * 17).refuses("Reshape", "rank", "16")
    np.save("deep.npy", x[None])
    assert "limit of 16" in run(given="deep.npy")


@pytest.mark.parametrize(
    ("sizes", "words"), [("1000000, 1000000, 2", "too large"), ("4294967296, " * 2 + "2", "overflows")]
)
def test_one_tensor(sizes, words):
    assert words in run(parse(f"g (float[2] x) => (y) <int64[3] s = {{{sizes}}}> {{ y = Expand(x, s) }}"))
    sparse = parse("g (float[2] x) => (y) { y = Add(x, w) }")
    values, indices = (onnx.numpy_helper.from_array(array, "w") for array in (np.float32([1]), np.int64([0])))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, json.loads(f"[{sizes}]")))
    assert words in run(sparse)


def test_a_weight_has_the_data_that_it_declares():
    model = parse("g (float[2] x) => (y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    model.graph.initializer[0].dims[0] = 1 << 28
    assert "'w': it has 2 elements" in run(model)


def nested_loops(depth):
    """Negates x."""
    opening = "".join(
        f"v{i} = Loop(once, , a{i}) <body = g (int64 i{i}, bool c{i}, float[2] a{i + 1})"
        f" => (bool c{i}, float[2] v{i + 1}) {{"
        for i in range(depth)
    )
    nodes = f"once = Constant <value_int = 1> () {opening} v{depth} = Neg(a{depth}) {'}>' * depth}"
    return f"{HEADER}g (float[2] a0) => (float[2] v0) {{ {nodes} }}"


def test_nested_graphs(tmp_path):
    assert_close(run(parse(nested_loops(30)), status=0), -X)
    assert "nested more than 30" in run(parse(nested_loops(31)))
    (tmp_path / "model.onnxtxt").write_text(nested_loops(30))
    assert_close(run("model.onnxtxt", status=0), -X)


def field(number, content):
    """In protobuf's binary form, which has no limit when written by hand."""
    length, digits = len(content), bytearray()
    while length >= 128:
        digits.append(length & 127 | 128)
        length >>= 7
    return bytes([number << 3 | 2, *digits, length]) + content


def test_nesting_that_would_overflow_the_stack(tmp_path):
    graph = b""
    for _ in range(5000):
        graph = field(1, field(5, field(6, graph)))
    files = {
        "model.onnx": field(7, graph),
        "model.textproto": ("graph {" + "node { attribute { g {" * 50_000).encode(),
        "graphs.onnxtxt": (HEADER + "g () => () {" + "y = If(c) <then_branch = g () => () {" * 50_000).encode(),
        "types.onnxtxt": (HEADER + "g (" + "seq(" * 200_000).encode(),
        "hidden.onnxtxt": (HEADER + "g (" + "seq( # )\n" * 200_000).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        message = run(name)
        assert "nested" in message or "too deep" in message, message


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "empty"), (nested_loops(1).encode("utf-16"), "UTF-8")], ids=["empty", "utf-16"]
)
def test_text_that_the_parser_would_cut_short(tmp_path, content, words):
    (tmp_path / "model.onnxtxt").write_bytes(content)
    assert words in run("model.onnxtxt")


def with_functions(*bodies, call="y = local.f0(x)"):
    """Function i is named f<i>, takes a and the attribute `given`, and gives b."""
    functions = (
        f'<domain: "local", opset_import: ["": 18, "local": 1]> f{i} <given> (a) => (b) {{ {body} }}'
        for i, body in enumerate(bodies)
    )
    return parse(f"{HEADER}g (float[2] x) => (float[2] y) {{ {call} }}\n" + "\n".join(functions))


def doubling(levels):
    return [f"t = local.f{i + 1}(a) b = local.f{i + 1}(t)" for i in range(levels)]


def test_nested_functions():
    calls = [f"b = local.f{i + 1}(a)" for i in range(2000)]
    assert_close(run(with_functions(*calls[:29], "b = Neg(a)"), status=0), -X)
    for depth in (30, 2000):
        assert "nested more than 30" in run(with_functions(*calls[:depth], "b = Neg(a)"))
    assert "recursive" in run(with_functions("b = local.f1(a)", "b = local.f0(a)"))


def test_function_expansion():
    assert_close(run(with_functions(*doubling(8), "b = Abs(a)"), status=0), abs(X))
    assert "over 1000000 nodes" in run(with_functions(*doubling(25), "b = Abs(a)"))


def test_nodes_in_a_functions_subgraphs_count():
    branch = "h () => (float[2] t999) { " + " ".join(f"t{i} = Abs(a)" for i in range(1000)) + " }"
    last = f"b = If(a) <then_branch = {branch}, else_branch = {branch}>"
    assert "over 1000000 nodes" in run(with_functions(*doubling(12), last))


def test_graphs_that_are_passed_to_functions_count():
    twice = "h () => (float[2] t) { t = If(a) <then_branch: graph = @given, else_branch: graph = @given> }"
    bodies = [f"b = local.f{i + 1} <given = {twice}> (a)" for i in range(25)]
    last = "b = If(a) <then_branch: graph = @given, else_branch: graph = @given>"
    call = "y = local.f0 <given = h () => (float[2] t) { t = Abs(x) }> (x)"
    assert "functions expand to over" in run(with_functions(*bodies, last, call=call))


def test_constants_in_functions_count():
    model = with_functions(*doubling(15), "b = Constant <value = float[1] {0}> ()")
    model.functions[-1].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1 << 18, np.float32)))
    assert "over 2 GiB" in run(model)


def test_yaml_keys_that_every_value_repeats(tmp_path):
    (tmp_path / "session.yaml").write_text(f"? {'k' * 100_000}\n: [{'1, ' * 100_000}]")
    assert "limit of 64 MiB" in run("session.yaml")


def test_yaml_aliases(tmp_path):
    aliases = (f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
    (tmp_path / "session.yaml").write_text("a0: &a0 [x, x]\n" + "".join(aliases))
    assert "limit of 64 MiB" in run("session.yaml", mib=300)


def npy_header(shape):
    header = str({"descr": "<f4", "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


@pytest.mark.parametrize(("shape", "words"), [((2,), "more follows"), ((1 << 45,), "too large")])
def test_bombs(tmp_path, shape, words):
    zeros = bytes(1 << 20)
    (tmp_path / "x.gz").write_bytes(gzip.compress(npy_header(shape)) + gzip.compress(zeros) * 1000)
    assert words in run(given="x.gz")
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("x.npy", "w") as entry:
            entry.writelines([npy_header(shape), *[zeros] * 220])
    assert words in run(given="x.npz")


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ("[" * 1_000_000, "limit of 32"),
        (json.dumps({"k" * 100_000: [0] * 100_000}), "limit of 512 MiB"),
        (json.dumps(dict.fromkeys("xyz", {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})), "overlap"),
    ],
    ids=["nesting", "size", "overlap"],
)
def test_safetensors_headers(tmp_path, header, words):
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + X.tobytes())
    assert words in run(given="x.safetensors", mib=1200)


def save_with_external(file, location, **more):
    model = Text("g (float[2] x) => (float[2] y) { y = Add(x, w) }").model
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[2], data_location="EXTERNAL")
    for key, value in {"location": location, **more}.items():
        weight.external_data.add(key=key, value=str(value))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(model.SerializeToString())
    return file


def test_external_data_stays_in_the_models_folder(tmp_path):
    file = tmp_path / "model/model.onnx"
    for inside in ("model/sub/w.bin", "outside.bin", "model-2/w.bin"):
        (tmp_path / inside).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / inside).write_bytes(X.tobytes())
    (tmp_path / "model/link.bin").symlink_to("../outside.bin")
    (tmp_path / "model/up").symlink_to("..")
    assert_close(run(save_with_external(file, "sub/w.bin"), status=0), 2 * X)
    outside = "../outside.bin", "sub/../../outside.bin", "../model-2/w.bin", "link.bin", "up/outside.bin"
    for location in (*outside, tmp_path / "outside.bin"):
        assert "outside the model's folder" in run(save_with_external(file, location)), location
    assert "NUL" in run(save_with_external(file, "link.bin\0/../sub"))
    for more in ({"offset": 4}, {"length": 1 << 40}, {"offset": (1 << 64) - 4}):
        assert "too short" in run(save_with_external(file, "sub/w.bin", **more))


def test_a_hubs_cache_links_the_model_and_its_data(tmp_path):
    save_with_external(tmp_path / "blobs/1a", "w.bin")
    (tmp_path / "blobs/2b").write_bytes(X.tobytes())
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1a")
    (snapshot / "w.bin").symlink_to("../../blobs/2b")
    assert_close(run(snapshot / "model.onnx", status=0), 2 * X)
