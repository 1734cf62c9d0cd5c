"""CTC against the sum over every path, and against PyTorch where the paths are too many."""

import itertools
from collections import defaultdict

import numpy as np
import onnx
import pytest

from support import Op, Text, assert_close, cli, random


def log_softmax(x):
    return x - np.logaddexp.reduce(x.astype(float), axis=-1, keepdims=True)


def labellings(log_probs, blank=0):
    """The log probability of each label sequence, for one sample."""
    found = defaultdict(lambda: -np.inf)
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        found[labels] = np.logaddexp(found[labels], sum(log_probs[t, label] for t, label in enumerate(path)))
    return found


def graphcore_ctc(logits, targets, input_lengths, target_lengths, attributes=""):
    model = f"""g (float[T, N, C] x, int32[N, S] targets, uint32[N] a, uint32[N] b) => (y) {{
        log_probs = LogSoftmax(x)
        y = ai.graphcore.Ctc {attributes} (log_probs, targets, a, b)
    }}"""
    return Text(model, x=logits, targets=np.int32(targets), a=np.uint32(input_lengths), b=np.uint32(target_lengths))


@pytest.mark.parametrize("reduction", ["None", "Sum", "Mean"])
@pytest.mark.parametrize("blank", [0, 3])
def test_every_path(reduction, blank):
    x = random(5, 5, 4)
    # Repeats, an empty target, no steps at all, and padding that is no label.
    targets, steps, lengths = [[1, 2, 1], [2, 2, 2], [9, 9, 9], [1, -1, 0], [0, 0, 0]], [5, 5, 4, 1, 0], [3, 3, 0, 1, 0]
    losses = np.array(
        [-labellings(log_softmax(x[: steps[n], n]), blank)[tuple(targets[n][: lengths[n]])] for n in range(5)]
    )
    expected = {"None": losses, "Sum": losses.sum(), "Mean": (losses / np.maximum(lengths, 1)).mean()}[reduction]
    graphcore_ctc(x, targets, steps, lengths, f'<reduction = "{reduction}", blank = {blank}>').check(expected)


@pytest.mark.parametrize("steps, length, scale", [(20, 6, 1), (40, 14, 3), (40, 15, 300), (1500, 200, 5)])
def test_vector_kernel_against_torch(steps, length, scale):
    torch = pytest.importorskip("torch")
    x, targets = scale * random(3, steps, 11), random(3, length, dtype=np.int64, low=1, high=11)
    sizes = np.array([steps, steps - 3, steps]), np.array([length, length // 2, length - 1])
    logits = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    loss = torch.nn.functional.ctc_loss(
        logits.log_softmax(2).transpose(0, 1), *map(torch.tensor, (targets, *sizes)), reduction="sum"
    )
    loss.backward()
    case = Op("ai.tenon.CtcLoss", x, targets, *sizes, reduction="sum")
    case.check_values(loss.item(), 0.0)
    assert_close(case.gradients(np.float32(1))[0], logits.grad.numpy(), 1e-4)


@pytest.mark.parametrize("masked", [-np.inf, -1e30])
def test_vector_kernel_with_masked_classes(masked):
    x = random(4, 1, 4)
    x[1:3, 0, 0] = x[0, 0, 2] = x[:, 0, 3] = masked
    case = graphcore_ctc(x, [[1, 2]], [4], [2], '<reduction = "Sum">')
    case.check_values(-labellings(log_softmax(x[:, 0]))[1, 2])
    gradient = case.gradients(np.float32(1))[0]
    assert_close(gradient[x == masked], np.zeros(7))
    assert_close(gradient.sum(2), np.zeros((4, 1)))


@pytest.mark.parametrize("zero_infinity", [0, 1])
def test_vector_kernel_without_an_alignment(zero_infinity):
    case = graphcore_ctc(
        random(2, 2, 3), [[1, 1], [1, 2]], [2, 0], [2, 1], f'<reduction = "None", zeroInfinity = {zero_infinity}>'
    )
    case.check_values([0.0 if zero_infinity else np.inf] * 2)
    assert not case.gradients(np.ones(2, np.float32))[0].any()


def test_vector_kernel_keeps_nan():
    x = random(1, 6, 4)
    x[0, 2, 3] = np.nan
    assert np.isnan(Op("ai.tenon.CtcLoss", x, [[1]], [6], [1], zero_infinity=1).run()[0])


def test_second_output_and_its_type():
    log_probs = np.log(np.full((3, 1, 2), 0.5, np.float16))
    # Of the paths 01, 10 and 11, two emit the label at each step.
    expected = np.float32([[[0.5 - 1 / 3, 0.5 - 2 / 3]]] * 2 + [[[0, 0]]])
    case = Op("ai.graphcore.Ctc", log_probs, [[1]], [2], [1], outDataType=1)
    case.check_values(np.float32(-np.log(0.75)), expected, tolerance=1e-3)


def test_session_loss_divides_by_the_lengths():
    x = random(2, 4, 3)
    losses = [-labellings(log_softmax(x[0]))[1, 2] / 2, -labellings(log_softmax(x[1, :3]))[()]]
    Op("ai.tenon.CtcLoss", x, [[1, 2], [0, 0]], [4, 3], [2, 0]).check(sum(losses), 2.0)
    Op("ai.tenon.CtcLoss", x, [[1, 2], [np.nan] * 2], [4, 3], [2, 0]).check_values(sum(losses), 2.0)
    Op("ai.tenon.CtcLoss", x, [[1, 1.5], [0, 0]], [4, 3], [2, 0]).refuses("1.5", "whole number")


@pytest.mark.parametrize(
    "target, steps, length, attributes, words",
    [
        ([1, 2], 5, 2, {}, ["input_lengths[0] is 5", "4"]),
        ([1, 2], 4, 3, {}, ["target_lengths[0] is 3", "2"]),
        ([1, 3], 4, 2, {}, ["label 3", "3 classes"]),
        ([1, 0], 4, 2, {}, ["blank"]),
        ([1, 2], 4, 2, {"blank": 3}, ["blank is 3"]),
        ([1, 2], 4, 2, {"outDataType": 7}, ["outDataType", "int64"]),
    ],
)
def test_refusals(target, steps, length, attributes, words):
    Op("ai.graphcore.Ctc", random(4, 1, 3), [target], [steps], [length], **attributes).refuses("Ctc", *words)


def beam_search(log_probs, width, blank):
    """The beam after the last step, from a dictionary of prefixes."""
    beam = {(): np.array([1.0, 0.0])}
    for row in np.exp(log_probs.astype(float)):
        extended = defaultdict(lambda: np.zeros(2))
        for (prefix, (in_blank, in_label)), (label, p) in itertools.product(beam.items(), enumerate(row)):
            if label == blank:
                extended[prefix][0] += (in_blank + in_label) * p
            elif prefix[-1:] == (label,):
                extended[prefix][1] += in_label * p
                extended[(*prefix, label)][1] += in_blank * p
            else:
                extended[(*prefix, label)][1] += (in_blank + in_label) * p
        beam = dict(sorted(extended.items(), key=lambda entry: -entry[1].sum())[:width])
    return {prefix: np.log(both.sum()) for prefix, both in beam.items() if both.any()}


def check_decoder(log_probs, lengths, found, paths, **attributes):
    steps, batch, _ = log_probs.shape
    scores, sizes = np.full((batch, paths), -np.inf), np.zeros((batch, paths), np.uint32)
    labels = np.zeros((batch, paths, steps), np.uint32)
    for n in range(batch):
        for rank, (prefix, score) in enumerate(sorted(found[n].items(), key=lambda entry: -entry[1])[:paths]):
            scores[n, rank], sizes[n, rank], labels[n, rank, : len(prefix)] = score, len(prefix), prefix
    case = Op("ai.graphcore.CtcBeamSearchDecoder", log_probs, lengths, top_paths=paths, **attributes)
    case.check_values(scores, sizes, labels)


def test_a_wide_beam_is_exhaustive():
    log_probs, lengths = log_softmax(random(5, 4, 3)).astype(np.float32), [5, 3, 1, 0]
    check_decoder(log_probs, lengths, [labellings(log_probs[: lengths[n], n]) for n in range(4)], 6)


@pytest.mark.parametrize("width", [1, 3, 8])
def test_a_narrow_beam_prunes(width):
    log_probs = log_softmax(random(30, 8, 3))
    found = [beam_search(log_probs[:, n], width, 2) for n in range(8)]
    check_decoder(log_probs, [30] * 8, found, width, beam_width=width, blank=2)


def test_decoder_refusals():
    decoder = "ai.graphcore.CtcBeamSearchDecoder"
    Op(decoder, random(3, 1, 2), [3], outputs=3, beam_width=2, top_paths=3).refuses("top_paths is 3", "2")
    Op(decoder, random(3, 1, 2), [4], outputs=3).refuses("data_lengths[0] is 4")
    Op(decoder, np.full((3, 1, 2), np.nan), [3], outputs=3).refuses("nan", "step 0")


def test_label_error_rate():
    logits = 20 * np.eye(4, dtype=np.float32)[[[1, 1, 0, 1, 2], [3, 0, 2, 2, 1], [0, 0, 0, 0, 0]]]
    # 1 1 2 is right, 3 2 lacks a label and has a wrong one, and the empty path lacks one.
    Op("ai.tenon.LabelErrorRate", logits, [[1, 1, 2], [3, 1, 3], [2, 0, 0]], [5, 4, 5], [3, 3, 1]).check_values(
        3.0, 7.0
    )


@pytest.mark.parametrize("attributes", [{"blank": 3}, {"zero_infinity": 1, "batch_first": 1, "softmax": 1, "blank": 3}])
def test_standard_form_runs_in_onnxruntime(attributes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    targets = [[1, 2, 1], [2, 2, 0], [9, 9, 9], [1, 1, 1], [0, -1, 0]]
    scores = log_softmax(random(5, 5, 4)).astype(np.float32)
    case = Op("ai.tenon.CtcLosses", scores, targets, [5, 4, 3, 4, 0], [3, 3, 0, 3, 1], outputs=2, **attributes)
    onnx.save(case.model, tmp_path / "ctc.onnx")
    cli("convert", tmp_path / "ctc.onnx", "--standard", "-o", tmp_path / "standard.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "standard.onnx").run(None, case.feed), case.run())
