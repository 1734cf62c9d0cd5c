"""Packs that claim parts of a graph: tests/packs/vendor.cpp, and the example that hands them to oneDNN."""

import json
import os

import numpy as np
import onnx
import pytest

import tenon
from support import assert_close, cli, parse, random
from support.packs import example_pack, pack_of_tests

VENDOR = pack_of_tests("vendor")
# Relu is not claimed, and lies between a and c.
DETOUR = """g (float[N, 3] x) => (float[N, 3] y) {
    a = Neg(x)
    b = Sub(a, x)
    r = Relu(a)
    c = Sub(b, r)
    y = Neg(c)
}"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "tenon" / "regions"


def inspect(tmp_path, model, *arguments, pack=VENDOR, **options):
    onnx.save(parse(model) if isinstance(model, str) else model, tmp_path / "model.onnx")
    done = cli("inspect", tmp_path / "model.onnx", "--json", "--plugins", pack, *arguments, **options)
    return json.loads(done.stdout) | {"stderr": done.stderr}


def were_cached(report):
    return [region["cached"] for region in report["regions"]]


def assert_runs_detour(**options):
    session = tenon.InferenceSession(parse(DETOUR), plugins=[VENDOR], **options)
    for batch in (2, 5, 0, 2):
        x = random(batch, 3)
        assert_close(session.run(None, {"x": x})[0], 2 * x + np.maximum(-x, 0))


def test_a_region_ends_where_it_would_make_a_cycle(tmp_path):
    report = inspect(tmp_path, DETOUR)
    assert [node["region"] for node in report["nodes"]] == [0, 0, None, 1, 1]
    assert [node["pack"] for node in report["nodes"]] == ["vendor", "vendor", "math", "vendor", "vendor"]
    assert [(region["inputs"], region["outputs"]) for region in report["regions"]] == [
        (["x"], ["a", "b"]),
        (["b", "r"], ["y"]),
    ]
    assert "vendor, region 1" in cli("inspect", tmp_path / "model.onnx", "--plugins", VENDOR).stdout
    assert_runs_detour()
    assert_runs_detour(optimize=False)


def reaches(edges, start, end):
    return any(b == end or reaches(edges, b, end) for a, b in edges if a == start)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_are_right_and_no_two_regions_could_join(tmp_path, seed):
    draw = np.random.default_rng(seed)
    values, lines, edges = [random(4)], [], set()
    for made in range(1, 15):
        op = draw.choice(["Sub", "Sub", "Add"])
        a, b = max(made - draw.integers(1, 4), 0), draw.integers(made)
        if any(line.endswith(f"{op}(v{a}, v{b})") for line in lines):
            a, b = made - 1, 0
        values.append(values[a] - values[b] if op == "Sub" else values[a] + values[b])
        lines.append(f"v{made} = {op}(v{a}, v{b})")
        edges |= {(a, made), (b, made)}
    model = f"g (float[4] v0) => ({', '.join(f'float[4] v{i}' for i in range(1, 15))}) {{ {' '.join(lines)} }}"
    results = tenon.InferenceSession(parse(model), plugins=[VENDOR]).run(None, {"v0": values[0]})
    assert_close(np.stack(results), np.stack(values[1:]))

    nodes = inspect(tmp_path, model)["nodes"]
    assert all((node["region"] is not None) == (node["op"] == "Sub") for node in nodes)
    group = [0, *(i if node["region"] is None else f"region {node['region']}" for i, node in enumerate(nodes, 1))]
    edges = {(group[a], group[b]) for a, b in edges if group[a] != group[b]}
    for a, b in edges:
        assert not (isinstance(a, str) and isinstance(b, str)) or reaches(edges - {(a, b)}, a, b)


def test_an_inner_value_can_be_fetched():
    x = random(2, 3)
    session = tenon.InferenceSession(parse(DETOUR), plugins=[VENDOR], fetch=["c"])
    assert_close(session.run(None, {"x": x})[1], -2 * x - np.maximum(-x, 0))


def test_a_loop_body_has_regions(cache):
    model = parse("""g (float[3] x, int64 n) => (float[3] y) {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[3] v) => (bool on, float[3] next) {
            on = Identity(go)
            minus = Neg(v)
            next = Sub(v, minus)
        }>
    }""")
    x = random(3)
    assert_close(tenon.InferenceSession(model, plugins=[VENDOR]).run(None, {"x": x, "n": np.int64(3)})[0], 8 * x)
    assert list(cache.iterdir())


def test_in_training_only_what_needs_no_gradient_is_claimed(cache):
    model = parse("""g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> {
        frozen = Neg(x)
        scaled = Mul(frozen, w)
        y = Neg(scaled)
    }""")
    settings = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": {"type": "sgd", "lr": 0.1}}
    trainer = tenon.TrainingSession(model, plugins=[VENDOR], **settings)
    x, t, w = random(2), random(2), np.float32([1, 2])
    assert trainer.step({"x": x, "t": t}) == pytest.approx(np.mean((x * w - t) ** 2))
    assert_close(trainer.weights()["w"], w - 0.1 * (x * w - t) * x)
    assert len(list(cache.iterdir())) == 1


def test_a_region_that_does_not_compile(tmp_path):
    report = inspect(tmp_path, DETOUR, "--set", "options.vendor.breaks=1")
    assert report["regions"] == []
    assert "pack vendor cannot compile the region of the node that makes 'a' and 1 more: the chip" in report["stderr"]
    assert_runs_detour(options={"vendor": {"breaks": 1}})
    with pytest.raises(tenon.Error, match="the chip is unplugged; and `fallback` is error"):
        assert_runs_detour(options={"vendor": {"breaks": 1}}, fallback="error")


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-8], lambda old: old[:-8] + bytes([9] * 8)])
def test_a_damaged_cache_is_rebuilt(tmp_path, cache, damage):
    assert were_cached(inspect(tmp_path, DETOUR)) == [False, False]
    for file in cache.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    report = inspect(tmp_path, DETOUR)
    assert were_cached(report) == [False, False]
    assert "is compiled again: it is damaged" in report["stderr"]
    assert were_cached(inspect(tmp_path, DETOUR)) == [True, True]
    assert_runs_detour()


def test_bytes_that_the_pack_refuses_are_compiled_again(tmp_path):
    inspect(tmp_path, DETOUR)
    assert were_cached(inspect(tmp_path, DETOUR, env=os.environ | {"VENDOR_NEEDS_NEW_BYTES": "1"})) == [False, True]


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, cache):
    cache.parent.write_text("a file")
    assert "a compiled region is not kept" in inspect(tmp_path, DETOUR)["stderr"]
    assert_runs_detour()


def residual_block():
    model = parse("""<ir_version: 7, opset_import: ["": 11]>
    g (float[N, 3, 13, 11] x) => (float[N, 8] y, float[N, 8, 4, 3] sum) {
        conv = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w)
        normal = BatchNormalization(conv, scale, shift, mean, variance)
        pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (normal)
        active = Relu(pooled)
        branch = Conv <group = 2, dilations = [2, 1], pads = [2, 0, 2, 2]> (active, v, shift)
        sum = Add(branch, active)
        block = Relu(sum)
        features = GlobalAveragePool(block)
        y = Flatten(features)
    }""")
    weights = {"w": random(8, 3, 3, 3), "v": random(8, 4, 3, 3), "variance": random(8, low=0.5, high=2)}
    weights |= {name: random(8) for name in ("scale", "shift", "mean")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def test_the_example_gives_the_results_of_the_cpu(tmp_path):
    model, pack = residual_block(), example_pack("regions")
    assert [node["region"] for node in inspect(tmp_path, model, pack=pack)["nodes"]] == [0] * 8 + [None]
    sessions = tenon.InferenceSession(model, plugins=[pack]), tenon.InferenceSession(model)
    for batch in (1, 3, 1):
        feeds = {"x": random(batch, 3, 13, 11)}
        for found, expected in zip(*(session.run(None, feeds) for session in sessions), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_other_weights_or_options_are_compiled_anew(tmp_path):
    pack = example_pack("regions")
    model = residual_block()
    assert [were_cached(inspect(tmp_path, model, pack=pack)) for _ in range(2)] == [[False], [True]]
    assert were_cached(inspect(tmp_path, residual_block(), pack=pack)) == [False]
    inspect(tmp_path, DETOUR)
    assert inspect(tmp_path, DETOUR, "--set", "options.vendor.breaks=1")["regions"] == []
