"""Gathers that feed sums. Each check runs with and without the rewrites."""

import os

import numpy as np
import pytest

import tenon
from support import Const, Op, Text, assert_close, cli, random

NODES = 7
SUMS = {
    "ScatterReduce": f"y = ai.graphcore.ScatterReduce <axis = 0, axis_size = {NODES}> (messages, targets, x)",
    "ScatterND": 'y = ScatterND <reduction = "add"> (x, targets, messages)',
    "ScatterElements": """shape = Shape(messages)
        spread = Expand(targets, shape)
        y = ScatterElements <reduction = "add"> (x, spread, messages)""",
}


def edges(count, nodes=NODES):
    return random(count, dtype=np.int64, low=0, high=nodes)


def propagation(spelling, x, sources, targets, weights):
    model = f"""g (float[N, F] x, int64[E] sources, int64[T, 1] targets, float[W, 1] weights) => (float[?, ?] y) {{
        rows = Gather(x, sources)
        messages = Mul(weights, rows)
        {SUMS[spelling]}
    }}"""
    return Text(model, x=x, sources=sources, targets=targets[:, None], weights=weights)


@pytest.mark.parametrize("spelling", SUMS)
@pytest.mark.parametrize(("count", "width"), [(0, 3), (9, 1), (9, 13), (30, 16), (700, 251)])
def test_gather_scale_and_scatter(spelling, count, width):
    x, sources, targets, weights = random(NODES, width), edges(count), edges(count), random(count, 1)
    expected = x.astype(float)
    np.add.at(expected, targets, weights * x[sources])
    propagation(spelling, x, sources, targets, weights).check(expected)


@pytest.mark.parametrize(("source_count", "weight_count"), [(1, 5), (5, 1)])
def test_a_lone_source_or_weight_broadcasts(source_count, weight_count):
    x, sources, targets, weights = random(NODES, 3), edges(source_count), edges(5), random(weight_count, 1)
    expected = x.astype(float)
    np.add.at(expected, targets, weights * x[sources])
    propagation("ScatterND", x, sources, targets, weights).check(expected)


@pytest.mark.parametrize("spelling", SUMS)
def test_both_passes_fuse(spelling, tmp_path):
    case = propagation(spelling, random(NODES, 4), edges(9), edges(9), random(9, 1))
    (tmp_path / "model.onnx").write_bytes(tenon.grad(case.model, ["y"], ["x", "weights"]))
    np.savez(tmp_path / "in.npz", **case.feed, **{"y.grad": random(NODES, 4)})
    log = cli("run", "model.onnx", "-i", "in.npz", cwd=tmp_path, env=os.environ | {"SPDLOG_LEVEL": "debug"}).stderr
    assert log.count("sum over edges") == 2, log
    assert log.count("dot products over edges") == 1, log


@pytest.mark.parametrize("spelling", SUMS)
def test_fused_edges_are_checked(spelling):
    x, weights = random(NODES, 4), random(2, 1)
    propagation(spelling, x, np.array([0, 91]), edges(2), weights).refuses("91", "out of range")
    propagation(spelling, x, edges(2), np.array([0, 92]), weights).refuses("92", "out of range")


@pytest.mark.parametrize(("op", "reference"), [("ReduceSum", np.sum), ("ReduceMean", np.mean)])
@pytest.mark.parametrize(("shape", "keepdims"), [((5, 3), 0), ((2, 2, 4), 1), ((6,), 0)])
def test_bags(op, reference, shape, keepdims):
    table, indices = random(NODES, 11), random(*shape, dtype=np.int32, low=-NODES, high=NODES)
    result = reference(table[indices], -2, keepdims=keepdims)
    model = f"""g (float[N, F] table, int32{list(shape)} indices) => (float{list(result.shape)} y)
        <int64[1] axis = {{-2}}> {{
        rows = Gather(table, indices)
        y = {op} <keepdims = {keepdims}> (rows, axis)
    }}"""
    Text(model, table=table, indices=indices).check(result)


def test_dot_products_over_edges():
    x, left, right = random(NODES, 19), edges(12), edges(12)
    model = """g (float[N, F] x, int64[E] left, int64[E] right) => (float[E] y) <int64[1] axis = {1}> {
        a = Gather(x, left)
        b = Gather(x, right)
        products = Mul(a, b)
        y = ReduceSum <keepdims = 0> (products, axis)
    }"""
    Text(model, x=x, left=left, right=right).check((x[left] * x[right]).sum(1))


def test_uneven_degrees_give_the_same_sums_on_any_number_of_threads():
    x, sources = random(50, 24), edges(6000, 50)
    ends = np.array([0, 0, 5000, 5001, 5001, 6000, 6000])
    expected = [x[part].sum(0, dtype=float) for part in np.split(sources, ends[:-1])]
    op = Op("ai.tenon.EdgeSum", x, Const(ends), sources)
    first = op.run(threads=1)[0]
    assert_close(first, expected, 1e-3)
    for threads in (2, 3):
        assert_close(op.run(threads=threads)[0], first, 0)
    Op("ai.tenon.EdgeSum", x, ends[::-1], sources).refuses("ascend")


@pytest.mark.parametrize(("op", "formula"), [("ReduceSum", np.sum), ("ReduceMean", np.mean)])
def test_one_bag_of_scalars(op, formula):
    model = f"""g (float[N] x, int64[K] i) => (float y) <int64[1] axes = {{0}}> {{
        picked = Gather(x, i)  y = {op} <keepdims = 0> (picked, axes) }}"""
    x, i = random(NODES), edges(3)
    Text(model, x=x, i=i).check(formula(x[i]))
