"""ONNX's own backend tests, but for those that download models. docs/onnx.md lists the known differences."""

import fnmatch
import unittest
import warnings
from types import SimpleNamespace

import numpy as np
import onnx.backend.test
import pytest

import tenon.backend
from support import ROOT, assert_close
from support.peers import onnxruntime_outputs


def draws_zeros_and_ones(run):
    (y,), (expected,) = run.outputs, run.expected
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape) and set(y.flat) == {0, 1}


def drops_some_and_scales_the_rest(run):
    x, ratio, _ = run.feed.values()
    y, *masks = run.outputs
    kept = y != 0
    assert 0 < kept.mean() < 1 and all((mask == kept).all() for mask in masks)
    assert_close(y, kept * x / (1 - ratio))


def is_within_rounding_of_one(run):
    """Tenon gives 0 where the test expects less than a rounding error of the terms."""
    for y, expected in zip(run.outputs, run.expected, strict=True):
        assert_close(y, expected, 2 * np.finfo(y.dtype).eps)


def is_the_exact_inverse(run):
    x = next(iter(run.feed.values())).astype(float)
    z = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    assert_close(run.outputs[0], np.stack([z.real, z.imag], -1), np.finfo(np.float32).eps)


def is_as_in_onnxruntime(run):
    assert_close(list(run.outputs), onnxruntime_outputs(run))


def is_as_expected(run):
    assert_close(list(run.outputs), run.expected)


# ONNX's comparison fails for these, and the function says what Tenon gives instead.
DIFFERENT = {
    "bernoulli*": draws_zeros_and_ones,
    "training_dropout": drops_some_and_scales_the_rest,
    "training_dropout_mask": drops_some_and_scales_the_rest,
    "training_dropout_default*": drops_some_and_scales_the_rest,
    "dft_inverse": is_the_exact_inverse,
    "dft_inverse_opset19": is_the_exact_inverse,
    "logsoftmax_small_log_probability_float[36]*": is_within_rounding_of_one,
    "sce_small_loss_float[36]*": is_within_rounding_of_one,
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": is_as_in_onnxruntime,
    "loop16_seq_none": is_as_expected,
}
REFUSED = {
    "gradient_of_*": "an op is missing; no pack offers:\n"
    "  Gradient (ai.onnx.preview.training, opset 1; first at node 'my_gradient')",
}


def collect():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        suites = onnx.backend.test.BackendTest(tenon.backend, __name__).test_cases
    del suites["OnnxBackendRealModelTest"]
    for tests in suites.values():
        for method in unittest.defaultTestLoader.getTestCaseNames(tests):
            if method.endswith("_cpu"):
                yield method.removeprefix("test_").removesuffix("_cpu"), getattr(tests(method), method)


CASES = dict(collect())


def listed(table, name):
    return next((entry for pattern, entry in table.items() if fnmatch.fnmatch(name, pattern)), None)


def watch(case, monkeypatch):
    """Runs a test without its comparison, and returns its model, feed, outputs and expected outputs."""
    run = SimpleNamespace()
    prepare = tenon.backend.prepare

    def prepare_watched(model, *arguments, **keywords):
        def run_watched(inputs):
            run.model, run.feed = model, {value.name: x for value, x in zip(model.graph.input, inputs, strict=True)}
            return prepare(model, *arguments, **keywords).run(inputs)

        return SimpleNamespace(run=run_watched)

    def keep(ref_outputs, outputs, **tolerances):
        run.expected, run.outputs = list(ref_outputs), outputs

    monkeypatch.setattr(tenon.backend, "prepare", prepare_watched)
    monkeypatch.setattr(onnx.backend.test.BackendTest, "assert_similar_outputs", staticmethod(keep))
    case()
    return run


@pytest.mark.parametrize("name", CASES)
def test_case(name, monkeypatch):
    if message := listed(REFUSED, name):
        with pytest.raises(tenon.Error) as caught:
            CASES[name]()
        assert str(caught.value) == message
        return
    try:
        CASES[name]()
    except (AssertionError, TypeError):
        check = listed(DIFFERENT, name)
        if check is None:
            raise
        check(watch(CASES[name], monkeypatch))


@pytest.mark.parametrize("pattern", DIFFERENT | REFUSED)
def test_a_known_difference_is_documented_and_still_there(pattern):
    assert f"`{pattern}`" in (ROOT / "docs/onnx.md").read_text()
    with pytest.raises((AssertionError, TypeError, tenon.Error)):
        for name in fnmatch.filter(CASES, pattern):
            CASES[name]()
