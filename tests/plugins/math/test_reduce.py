import itertools

import numpy as np
import pytest

from support import Const, Op, assert_close, random

REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceL1": lambda x, **how: np.sum(abs(x), **how),
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "ReduceSumSquare": lambda x, **how: np.sum(x * x, **how),
    "ReduceLogSum": lambda x, **how: np.log(np.sum(x, **how)),
    "ReduceLogSumExp": lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_every_way_to_give_axes(op):
    x, formula = random(2, 3, 4, low=0.5, high=2), REDUCTIONS[op]
    Op(op, x, Const([0, -1]), keepdims=0).check(formula(x, axis=(0, 2)))
    Op(op, x, [1], keepdims=0).check(formula(x, axis=1))
    Op(op, x, [-1]).check(formula(x, axis=2, keepdims=True))
    Op(op, x, keepdims=0).check(formula(x))
    Op(op, x, [], keepdims=0).check(formula(x))
    Op(op, x, noop_with_empty_axes=1).check(formula(x, axis=()))
    Op(op, x, opset=11, axes=[1], keepdims=0).check(formula(x, axis=1))


@pytest.mark.parametrize("shape", [(3, 1, 5, 2), (2, 300, 3, 45), (9000, 1, 2, 1), (2, 2, 1, 9001)])
def test_every_set_of_axes(shape):
    x = random(*shape, low=-99, high=99, dtype=np.int64).astype(np.float32)
    for count in range(1, 5):
        for axes in itertools.combinations(range(4), count):
            for op in ("ReduceSum", "ReduceMax"):
                assert_close(Op(op, x, list(axes)).run()[0], REDUCTIONS[op](x, axis=axes, keepdims=True), 0)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (1_000_000, 3)])
def test_long_sums_are_accurate_and_ignore_the_thread_count(shape):
    x = random(*shape, low=1, high=2)
    one, three = (Op("ReduceMean", x, [0], keepdims=0).run(threads=threads)[0] for threads in (1, 3))
    assert_close(one, x.mean(0, dtype=float), 5e-7)
    assert_close(three, one, 0)


@pytest.mark.parametrize(
    "op, dtype, identity",
    [
        ("ReduceSum", np.float32, 0),
        ("ReduceProd", np.int32, 1),
        ("ReduceMean", np.float32, np.nan),
        ("ReduceLogSumExp", np.float32, -np.inf),
        ("ReduceMax", np.float16, -np.inf),
        ("ReduceMax", np.int8, -128),
        ("ReduceMin", np.uint32, 2**32 - 1),
        ("ReduceMin", np.bool_, True),
        ("ReduceMax", np.bool_, False),
    ],
)
def test_reducing_nothing(op, dtype, identity):
    Op(op, np.zeros((2, 0), dtype), [1]).check_values(np.full((2, 1), identity, dtype))


def test_integers():
    Op("ReduceSum", [2**62, 1], keepdims=0).check(2**62 + 1)
    Op("ReduceMean", np.int32([2**31 - 1, 2**31 - 3]), keepdims=0).check(np.int32(2**31 - 2))
    Op("ReduceMax", np.uint64([1, 2**63]), keepdims=0).check(np.uint64(2**63))
    Op("ReduceL2", [3, -4], keepdims=0).check(5)


@pytest.mark.parametrize("position", [0, 17, 40, 76])
def test_extremes_keep_nan(position):
    x = random(77, 2)
    x[position, 0] = np.nan
    Op("ReduceMax", x, [0], keepdims=0).check_values(x.max(0))
    Op("ReduceMin", x.T.copy(), [1], keepdims=0).check_values(x.min(0))


def test_log_sum_exp_of_extreme_values():
    x = np.float32([[1000, 1000], [-1000, -1001], [-np.inf, -np.inf], [np.inf, 0], [-np.inf, 3]])
    Op("ReduceLogSumExp", x, [1], keepdims=0).check_values(np.logaddexp(*x.T))


def test_gradients_at_ties_and_zeros():
    one = np.float32([1])
    assert_close(Op("ReduceMax", [2.0, 1.0, 2.0]).gradients(one)[0], [0.5, 0, 0.5])
    assert_close(Op("ReduceL2", [0.0, 0.0]).gradients(one)[0], [0, 0])
    Op("ReduceProd", [[2.0, 0.0, 3.0], [0.0, 0.0, 3.0]], [1], keepdims=0).check([0, 0])


def test_sum_like():
    x = random(2, 3, 4)
    Op("ai.tenon.SumLike", x, random(3, 1)).check(x.sum((0, 2))[:, None])
    Op("ai.tenon.SumLike", x, random(2, 3, 4)).check(x)
    Op("ai.tenon.SumLike", x, random(2)).refuses("[2, 3, 4]", "[2]")


def test_axis_out_of_range():
    Op("ReduceSum", random(2, 3), [2]).refuses("axis 2", "rank 2")


def test_a_flag_is_0_or_1():
    Op("ReduceSum", random(2, 3), keepdims=2).refuses("keepdims", "0 or 1")
