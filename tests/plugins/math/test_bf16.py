"""Products with `precision: bf16`, which round their operands and nothing else."""

import numpy as np
import pytest

import tenon
from support import Const, Op, Text, assert_close, in_bf16, random
from support.training import with_weights

BF16 = {"precision": "bf16", "device": "cpu"}


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("wrap", [np.asarray, Const])
def test_every_edge_of_the_tiles(trans_a, trans_b, wrap):
    sizes = [(m, n, k) for m in (1, 2, 7) for n in (1, 23, 139) for k in (0, 1, 16, 49)]
    for m, n, k in [*sizes, (150, 70, 801), (300, 2, 770), (33, 50, 1603)]:
        a, b, bias = random(m, k), random(k, n) / max(k, 1) ** 0.5, random(n)
        left, right = a.T.copy() if trans_a else a, b.T.copy() if trans_b else b
        gemm = Op("Gemm", left, wrap(right), bias, transA=trans_a, transB=trans_b, fixed=True, options=BF16)
        gemm.check_values(in_bf16(a) @ in_bf16(b) + bias)


def test_rounding_is_to_the_nearest_even():
    ties = 1 + np.arange(8) / 256
    largest = np.finfo(np.float32).max
    nans = np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)
    x = np.float32([*ties, *-ties, *np.nextafter(np.float32(ties), 2), 0, largest, -np.inf])
    x, expected = np.concatenate([x, nans])[:, None], np.concatenate([in_bf16(x), [np.nan] * 2])[:, None]
    one = np.ones((1, 1), np.float32)
    Op("MatMul", x, one, options=BF16).check_values(expected, tolerance=0)
    Op("MatMul", one, x.T.copy(), options=BF16).check_values(expected.T, tolerance=0)


@pytest.mark.parametrize("m, n, k", [(13, 300, 800), (301, 17, 500), (41, 50, 999)])
def test_results_ignore_the_thread_count(m, n, k):
    product = Op("Gemm", random(k, m), random(k, n), transA=1, options=BF16)
    assert_close(product.run(threads=3), product.run(threads=1), 0)


def test_fused_neighbours_stay_in_float32():
    model = """g (float[4, 9] x, float[9, 20] w, float[20, 4] skip) => (float[20, 4] y) {
        product = MatMul(x, w)  turned = Transpose(product)  sum = Add(turned, skip)  y = Tanh(sum)
    }"""
    x, w, skip = random(4, 9), random(9, 20), random(20, 4)
    Text(model, x=x, w=w, skip=skip, options=BF16).check_values(np.tanh((in_bf16(x) @ in_bf16(w)).T + skip))


def test_float64_stays_exact():
    a, b = random(3, 5, dtype=np.float64), random(5, 4, dtype=np.float64)
    Op("MatMul", a, b, options=BF16).check_values(a @ b)


def test_the_backward_products_round_too():
    text = """g (float[N, 7] seed) => (float y) {
        product = MatMul(a, b)  weighted = Mul(product, seed)  y = ReduceSum <keepdims = 0> (weighted)
    }"""
    a, b, seed = random(5, 33), random(33, 7), random(5, 7)
    trainer = tenon.TrainingSession(
        with_weights(text, a=a, b=b), loss={"output": "y"}, optimizer={"type": "sgd"}, **BF16
    )
    gradients = trainer.gradients({"seed": seed})
    assert_close(gradients["a"], in_bf16(seed) @ in_bf16(b).T)
    assert_close(gradients["b"], in_bf16(a).T @ in_bf16(seed))
