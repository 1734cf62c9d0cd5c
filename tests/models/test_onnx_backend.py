"""ONNX's own backend tests, but for those that download models."""

import fnmatch
import unittest
import warnings

import onnx.backend.test
import pytest

import tenon.backend

SUITES = ("Node", "Simple", "PyTorchConverted", "PyTorchOperator")

# Tenon must refuse these, with tenon.Error.
REFUSED = {
    "strings are not supported": ["*string*", "strnorm*", "regex_*", "tfidfvectorizer_*"],
    "ai.onnx.ml is not supported": ["ai_onnx_ml_*"],
    "ImageDecoder is not supported": ["image_decoder_*"],
    "ai.onnx.preview.training is not supported": ["adagrad*", "adam*", "*momentum", "momentum_*", "gradient_of_*"],
}

# These run, and the comparison fails.
DIFFERENT = {
    "expects NumPy's random numbers": [
        "bernoulli*",
        "training_dropout",
        "training_dropout_mask",
        "training_dropout_default*",
    ],
    "expects float32's rounding error where the result is 0": ["dft_inverse", "dft_inverse_opset19"],
    "reads the indices in another shape than output_shape": ["maxunpool_export_with_output_shape"],
    "aligns the corners to a fractional length": ["resize_downsample_scales_*_align_corners"],
    "expects int8 to wrap around, where the specification saturates": ["qlinearmatmul_?D_int8_*"],
    "ONNX's runner cannot compare a sequence that holds a scalar": ["loop16_seq_none"],
}


def collect():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        classes = onnx.backend.test.BackendTest(tenon.backend, __name__).test_cases
    for tests in (classes[f"OnnxBackend{suite}ModelTest"] for suite in SUITES):
        for method in unittest.defaultTestLoader.getTestCaseNames(tests):
            if method.endswith("_cpu"):
                yield method.removeprefix("test_").removesuffix("_cpu"), getattr(tests(method), method)


CASES = dict(collect())


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    for failures, kind in ((REFUSED, tenon.Error), (DIFFERENT, (AssertionError, TypeError))):
        for reason, patterns in failures.items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                with pytest.raises(kind):
                    CASES[name]()
                pytest.xfail(reason)
    CASES[name]()
