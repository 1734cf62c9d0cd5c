import numpy as np
import pytest

from support import Const, Op, Text, assert_close, random


def small_integers(*shape):
    """Their products are exact in float32, in whatever order they are summed."""
    return random(*shape, low=-3, high=4, dtype=np.int64).astype(np.float32)


@pytest.mark.parametrize(
    "first, second",
    [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (4, 5)),
        ((3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 3, 4), (1, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((2, 0, 4), (4, 5)),
        ((3, 0), (0, 5)),
    ],
)
def test_shapes(first, second):
    a, b = random(*first), random(*second)
    Op("MatMul", a, b).check(a @ b)
    Op("MatMul", a, Const(b)).check_values(a @ b)
    whole_a, whole_b = (9 * a).astype(np.int32), (9 * b).astype(np.int32)
    Op("MatMul", whole_a, whole_b).check(whole_a @ whole_b)


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("constant", [False, True])
def test_every_edge_of_the_tiles(trans_a, trans_b, constant):
    sizes = [(m, n, k) for m in (1, 2, 3, 5, 7, 14) for n in (1, 3, 8, 23, 139) for k in (1, 37)]
    for m, n, k in [*sizes, (2, 300, 50), (160, 70, 400), (60, 150, 1024), (500, 2, 900), (33, 50, 1001)]:
        a, b, bias = small_integers(m, k), small_integers(k, n), small_integers(n)
        left, right = a.T.copy() if trans_a else a, b.T.copy() if trans_b else b
        gemm = Op("Gemm", left, Const(right) if constant else right, bias, transA=trans_a, transB=trans_b, fixed=True)
        assert_close(gemm.run()[0], a @ b + bias, 0, f"the product of {m} x {k} x {n}")


@pytest.mark.parametrize("m, n, k", [(1, 2000, 500), (13, 300, 800), (301, 17, 500), (130, 130, 130), (41, 50, 999)])
def test_results_ignore_the_thread_count(m, n, k):
    product = Op("Gemm", random(k, m), random(k, n), transA=1)
    for threads in (2, 3, 5):
        assert_close(product.run(threads=threads)[0], product.run(threads=1)[0], 0)


@pytest.mark.parametrize(
    "activation, formula",
    [("Relu", lambda x: x.clip(0)), ("Tanh", np.tanh), ("Sigmoid", lambda x: (np.tanh(x / 2) + 1) / 2)],
)
@pytest.mark.parametrize("m, n, k", [(1, 100, 9), (20, 35, 400), (3, 1, 64), (4, 5, 0)])
def test_epilogues(activation, formula, m, n, k):
    x, w, bias, skip = random(2, m, k), random(k, n) / 8, random(n), random(2, m, n)
    model = f"""g (float[2, {m}, {k}] x, float[{k}, {n}] w, float[{n}] bias, float[2, {m}, {n}] skip) => (float y) {{
        product = MatMul(x, w)
        shifted = Add(bias, product)
        negated = Neg(skip)
        sum = Add(shifted, negated)
        y = {activation}(sum)
    }}""".replace("(float y)", f"(float[2, {m}, {n}] y)")
    Text(model, x=x, w=w, bias=bias, skip=skip).check_values(formula(x.astype(float) @ w + bias - skip))


@pytest.mark.parametrize("c_shape", [(), (5,), (3, 1), (3, 5)])
def test_gemm(c_shape):
    a, b, c = random(4, 3), random(5, 4), random(*c_shape)
    Op("Gemm", a, b, c, transA=1, transB=1, alpha=0.5, beta=2.0).check(a.T @ b.T / 2 + 2 * c)


def test_gradient_of_an_operand_of_unknown_rank():
    model = """g (float[A, B, C] x, float[4, 5] w) => (float[A, 5] y) {
        squeezed = Squeeze(x)
        y = MatMul(squeezed, w)
    }"""
    x, w = random(3, 1, 4), random(4, 5)
    Text(model, x=x, w=w).check(x[:, 0] @ w)


def test_gemm_special_cases():
    a = random(3, 3)
    Op("Gemm", a, a, np.float32(np.nan), beta=0.0).check_values(a @ a)
    Op("Gemm", a, a, a[0], opset=6, broadcast=1).check(a @ a + a[0])
    Op("Gemm", [[2**40 + 1]], [[2**20 + 1]], [1], alpha=2.0).check([[2 * (2**40 + 1) * (2**20 + 1) + 1]])


def test_refusals():
    Op("MatMul", random(2, 3), random(4, 5)).refuses("MatMul", "[2, 3]", "[4, 5]")
    Op("MatMul", random(), random(2)).refuses("scalar")
    for alpha in (1e10, np.inf):
        Op("Gemm", np.int32([[1]]), np.int32([[1]]), alpha=alpha).refuses("Gemm", "outside the range")
    Op("Gemm", random(2, 3, 4), random(4, 5)).refuses("Gemm", "rank 3")
    Op("Gemm", random(1, 4), random(4, 5), random(3, 5), fixed=True).refuses("C has the shape [3, 5]")


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("ij,jk->ik", [(2, 3), (3, 4)]),
        ("bhqd,bhkd->bhqk", [(2, 2, 3, 4), (2, 2, 5, 4)]),
        ("abcd,dcef->feab", [(2, 3, 2, 3), (3, 2, 2, 4)]),
        ("i,i", [(3,), (3,)]),
        ("i,j", [(3,), (2,)]),
        ("bA", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("ijii->ji", [(3, 2, 3, 3)]),
        ("...ii -> ...i", [(2, 3, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (3, 4, 2)]),
        ("i...,i...->...", [(3, 2), (3, 4, 1)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,kl->ik", [(2, 3), (4, 2)]),
        ("ij,jk,kl,j->il", [(2, 3), (3, 4), (4, 2), (3,)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [random(*shape) for shape in shapes]
    Op("Einsum", *inputs, equation=equation).check(np.einsum(equation, *inputs))


def test_einsum_refusals():
    x = random(2, 3)
    Op("Einsum", x, equation="ij,jk").refuses("2 terms", "1 inputs")
    Op("Einsum", x, equation="ijk").refuses("'ijk'", "does not fit")
    Op("Einsum", x, equation="i.j").refuses("'i.j'", "only letters")
    Op("Einsum", x, equation="ij->k").refuses("'k'")
    Op("Einsum", x, equation="ii").refuses("Einsum")
    Op("Einsum", x, x.T, equation="ij,ij").refuses("Einsum", "broadcast")


def test_determinants():
    x = random(2, 4, 4)
    Op("Det", x).check(np.linalg.det(x))
    Op("Det", [[0.0, 1.0], [1.0, 0.0]]).check(-1)
    Op("Det", [[1.0, 2.0], [2.0, 4.0]]).check(0)
    Op("Det", random(0, 0)).check(1)
    Op("Det", random(2, 3)).refuses("[2, 3]", "square")
