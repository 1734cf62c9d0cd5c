"""Losses and metrics over classes, against NumPy."""

import numpy as np
import pytest

from support import Const, Op, Text, assert_close, random


def log_softmax(x, axis=1):
    shifted = x.astype(float) - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def labels_for(shape, classes, dtype=np.int64):
    return random(*shape, dtype=dtype, low=0, high=classes)


def weighted_losses(log_probs, labels, weights=None, ignore_index=None, smoothing=0.0):
    """The loss and the weight of each position, with classes on axis 1."""
    log_probs = np.moveaxis(log_probs.astype(float), 1, -1)
    classes = log_probs.shape[-1]
    weights = np.ones(classes) if weights is None else np.asarray(weights, float)
    kept = labels != ignore_index
    chosen = labels[..., None] == np.arange(classes)
    target = (1 - smoothing) * chosen + smoothing / classes
    return -(weights * target * np.where(target > 0, log_probs, 0)).sum(-1) * kept, (weights * chosen).sum(-1) * kept


def reduced(losses, weights, reduction):
    return losses if reduction == "none" else losses.sum() / (weights.sum() if reduction == "mean" else 1)


@pytest.mark.parametrize("op", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rest, weighted, ignored", [((), False, None), ((2, 3), True, 1), ((3,), False, -7)])
def test_onnx_losses(op, reduction, rest, weighted, ignored):
    x, labels = random(4, 5, *rest), labels_for((4, *rest), 5)
    weights = random(5, low=0.5, high=2) if weighted else None
    attributes = {}
    if ignored is not None:
        labels[0] = attributes["ignore_index"] = ignored
    log_probs = log_softmax(x) if op == "SoftmaxCrossEntropyLoss" else x
    expected = reduced(*weighted_losses(log_probs, labels, weights, ignored), reduction)
    Op(op, x, labels, weights, reduction=reduction, **attributes).check(expected)


@pytest.mark.parametrize("classes", [1, 7, 8, 33, 5000])
def test_vector_edges(classes):
    x, labels = 3 * random(3, classes), labels_for((3,), classes, np.int32)
    Op("SoftmaxCrossEntropyLoss", x, labels).check(weighted_losses(log_softmax(x), labels)[0].mean(), log_softmax(x))


def test_vector_extreme_logits():
    x = np.array([[1e30, 0, -1e30], [-np.inf, 2, 2], [1e6, 1e6 + 1, 1e6]], np.float32)
    labels = np.array([0, 1, 2])
    case = Op("SoftmaxCrossEntropyLoss", x, labels, reduction="none")
    case.check_values(weighted_losses(log_softmax(x), labels)[0])
    assert_close(case.gradients(np.ones(3, np.float32))[0], np.exp(log_softmax(x)) - np.eye(3))


def test_vector_nan_reaches_the_loss():
    x = random(1, 20)
    x[0, 11] = np.nan
    assert np.isnan(Op("SoftmaxCrossEntropyLoss", x, [0]).run()[0])


def test_float16_sums_do_not_overflow():
    x, labels = np.zeros((40000, 8), np.float16), np.zeros(40000, np.int64)
    Op("SoftmaxCrossEntropyLoss", x, labels).check_values(np.log(8))


def test_gradient_that_depends_on_the_loss():
    x, z, labels = random(3, 4), random(3, 4), labels_for((3,), 4)
    model = """g (float[3, 4] x, float[3, 4] z, int64[3] labels) => (float y) {
        a = SoftmaxCrossEntropyLoss(x, labels)
        b = SoftmaxCrossEntropyLoss(z, labels)
        y = Mul(a, b)
    }"""
    a, b = (weighted_losses(log_softmax(scores), labels)[0].mean() for scores in (x, z))
    Text(model, x=x, z=z, labels=labels).check(a * b)


@pytest.mark.parametrize("label", [-1, 5])
def test_label_out_of_range(label):
    Op("SoftmaxCrossEntropyLoss", random(2, 5), [0, label]).refuses(f"label {label}", "5 classes")


def test_wrong_shapes():
    Op("NegativeLogLikelihoodLoss", random(2, 5), [0, 1, 2]).refuses("[3]", "[2]")
    Op("NegativeLogLikelihoodLoss", random(2, 5), [0, 1], random(4)).refuses("weight", "[4]", "[5]")


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.float32])
@pytest.mark.parametrize("class_axis", [1, -1])
def test_session_cross_entropy(dtype, class_axis):
    x, labels, weight = random(3, 4, 5), labels_for((3, 5), 4), [0.5, 2.0, 1.0, 3.0]
    losses, weights = weighted_losses(log_softmax(x), labels, weight, 2, 0.25)
    attributes = {"weight": weight, "ignore_index": 2, "label_smoothing": 0.25, "class_axis": class_axis}
    case = Op("ai.tenon.CrossEntropyLoss", np.moveaxis(x, 1, class_axis).copy(), labels.astype(dtype), **attributes)
    case.check(losses.sum(), weights.sum(), wrt=[0])


def test_session_cross_entropy_of_probabilities():
    x, target, weight = random(3, 4, 2), random(3, 4, 2, low=0, high=1), np.array([0.5, 2.0, 1.0, 3.0])
    expected = -((0.75 * target + 0.25 / 4) * weight[:, None] * log_softmax(x)).sum()
    Op("ai.tenon.CrossEntropyLoss", x, target, weight=weight.tolist(), label_smoothing=0.25).check(expected, 6.0)


def test_session_nll_takes_a_column_of_labels():
    x, labels = random(3, 4), np.array([1, -100, 3])
    Op("ai.tenon.NllLoss", x, labels[:, None]).check(-x[0, 1] - x[2, 3], 2.0)
    Op("ai.tenon.NllLoss", x, labels, reduction="sum").check_values(-x[0, 1] - x[2, 3], 0.0)


def test_session_refusals():
    x = random(2, 3)
    Op("ai.tenon.CrossEntropyLoss", x, [0.0, 1.5]).refuses("1.5", "whole number")
    Op("ai.tenon.CrossEntropyLoss", x, [0, 1], label_smoothing=2.0).refuses("label_smoothing", "2")
    Op("ai.tenon.CrossEntropyLoss", x, random(2, 4)).refuses("[2, 4]", "[2, 3]")
    Op("ai.tenon.CrossEntropyLoss", x, x, weight=[2.0]).refuses("[1]", "[3]")
    Op("ai.tenon.Accuracy", random(2, 1), [0, 1], fixed=True).refuses("binary_accuracy")


def test_accuracy():
    x = np.eye(3, dtype=np.float32)[[0, 1, 2, 2]]
    Op("ai.tenon.Accuracy", x, [0, 2, 2, -100]).check_values(2.0, 3.0)
    Op("ai.tenon.Accuracy", x.T.copy(), [0, 2, 2, 1], class_axis=0, ignore_index=0).check_values(1.0, 3.0)
    Op("ai.tenon.Accuracy", x, np.eye(3)[[0, 1, 1, 2]]).check_values(3.0, 4.0)


@pytest.mark.parametrize("reduction", ["Mean", "Sum", "None"])
@pytest.mark.parametrize("logarithms", [0, 1])
def test_graphcore_nll(reduction, logarithms):
    probs, labels = random(2, 3, 4, low=0.1, high=1), labels_for((2, 3), 4, np.int32)
    labels[0, 1] = -1
    log_probs = np.moveaxis(probs if logarithms else np.log(probs), -1, 1)
    expected = reduced(*weighted_losses(log_probs, labels, ignore_index=-1), reduction.lower())
    attributes = {"reduction": reduction, "ignoreIndex": -1, "inputIsLogProbability": logarithms}
    Op("ai.graphcore.Nll", probs, Const(labels), **attributes).check(expected)


def test_graphcore_nll_floors():
    case = Op("ai.graphcore.Nll", [[0.0, 1.0], [1e-8, 1.0]], np.zeros(2, np.uint32), reduction="None")
    case.check_values(-np.log([1e-7, 1e-7]))
    assert_close(case.gradients(np.ones(2, np.float32))[0], [[-1e10, 0], [-1e8, 0]])


def test_graphcore_nll_with_nothing_kept():
    Op("ai.graphcore.Nll", random(2, 3, low=0.1, high=1), [9, 9], ignoreIndex=9).check(0.0)


def test_graphcore_nll_ignores_a_negative_index_among_unsigned_labels():
    labels = np.array([-1, 1]).astype(np.uint32)
    Op("ai.graphcore.Nll", [[0.5, 0.5], [0.75, 0.25]], labels, ignoreIndex=-1).check(np.log(4))


def test_graphcore_nll_refuses_a_label_out_of_range():
    Op("ai.graphcore.Nll", random(2, 3), [0, 3]).refuses("Nll", "label 3")
