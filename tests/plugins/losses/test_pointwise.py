"""Losses that compare element by element, against NumPy."""

import numpy as np
import pytest

from support import Op, assert_close, random


@pytest.mark.parametrize("op, formula", [("MseLoss", np.square), ("L1Loss", np.abs)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_differences(op, formula, dtype):
    x, target = random(3, 4), (4 * random(3, 4)).astype(dtype)
    Op(f"ai.tenon.{op}", x, target).check(formula(x - target.astype(float)).sum(), 12.0, wrt=[0])


def test_a_sum_has_no_weight():
    x = random(3)
    Op("ai.tenon.MseLoss", x, x + 2, reduction="sum").check_values(12.0, 0.0)


@pytest.mark.parametrize("output, target", [((4, 1), (4,)), ((4,), (4, 1))])
def test_unit_axes_do_not_broadcast(output, target):
    x, y = random(*output), random(*target)
    Op("ai.tenon.MseLoss", x, y).check(np.square(x.ravel() - y.ravel()).sum(), 4.0)


@pytest.mark.parametrize("target", [(4, 1), (3,), (3, 4)])
def test_other_shapes_are_refused(target):
    Op("ai.tenon.L1Loss", random(4, 3), random(*target)).refuses(str(list(target)), "[4, 3]")


def test_bce_with_logits():
    x, y = random(5, 3, dtype=np.float64), random(5, 3, low=0, high=1)
    weight, pos_weight = [1.0, 2.0, 0.5], [3.0, 1.0, 0.25]
    p = 1 / (1 + np.exp(-x))
    expected = -(weight * (pos_weight * y * np.log(p) + (1 - y.astype(float)) * np.log(1 - p))).sum()
    Op("ai.tenon.BceWithLogitsLoss", x, y, weight=weight, pos_weight=pos_weight).check(expected, 15.0, wrt=[0])


def test_bce_at_extreme_logits():
    case = Op("ai.tenon.BceWithLogitsLoss", [1e4, -1e4, 200.0, 0.0], [True, True, False, True])
    case.check_values(1e4 + 200 + np.log(2), 4.0)
    assert_close(case.gradients(np.float32(1))[0], [0, -1, 1, -0.5])


def test_binary_accuracy():
    Op("ai.tenon.BinaryAccuracy", [[2.0], [-1.0], [0.5]], [1, 0, 0]).check_values(2.0, 3.0)


@pytest.mark.parametrize("reduction, reduce", [("Sum", np.sum), ("Mean", np.mean), ("None", np.asarray)])
@pytest.mark.parametrize("shape", [(), (3, 4)])
def test_graphcore_losses(reduction, reduce, shape):
    x = random(*shape)
    Op("ai.graphcore.L1", x, reduction=reduction, **{"lambda": 0.25}).check(reduce(0.25 * abs(x)))
    Op("ai.graphcore.IdentityLoss", x, reduction=reduction).check(reduce(x))


def test_huber():
    x, target = 2 * random(5, 4), random(5, 4)
    size = np.abs(x - target.astype(float))
    expected = np.where(size < 0.7, size**2 / 2, 0.7 * (size - 0.35)).sum()
    Op("ai.tenon.HuberLoss", x, target, delta=0.7).check(expected, 20.0, wrt=[0])


@pytest.mark.parametrize("alpha", [0.25, -1.0])
def test_sigmoid_focal(alpha):
    x, y = random(5, 3), random(5, 3) > 0
    right = np.where(y, 1, 0) + np.where(y, -1, 1) / (1 + np.exp(x.astype(float)))
    weights = np.where(y, alpha, 1 - alpha) if alpha >= 0 else 1
    expected = -(weights * (1 - right) ** 1.5 * np.log(right)).sum()
    Op("ai.tenon.SigmoidFocalLoss", x, y, alpha=alpha, gamma=1.5).check(expected, 15.0, wrt=[0])


def softmax(x):
    return np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(axis=-1, keepdims=True)


def test_kl_divergence_skips_absent_classes():
    p, q = softmax(random(2, 3)), np.float32([[0.5, 0.5, 0], [0, 0, 1]])
    expected = 0.5 * np.log(0.25 / p[0, 0] / p[0, 1]) - np.log(p[1, 2])
    Op("ai.tenon.KlDivLoss", np.log(p), q, reduction="batchmean").check(expected, 2.0, wrt=[0])


def test_kl_divergence_between_logits():
    x, y = random(4, 5), random(4, 5)
    p, q = softmax(x / 2), softmax(y / 2)
    case = Op("ai.tenon.KlDivLoss", x, y, from_logits=1, log_target=1, temperature=2.0)
    case.check((q * np.log(q / p)).sum(), 20.0, wrt=[0])
