"""Checks an op of ONNX Runtime's against ONNX Runtime.

Microsoft("BiasGelu", x, bias).agrees()    # values, the gradient by finite differences, and the standard form
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.command import cli
from support.ops import Op, Text, assert_close


def run_in_onnxruntime(model, feed, optimize=False):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # On Arm, those kernels quantize activations by rules of their own.
    options.add_session_config_entry("mlas.disable_kleidiai", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def standard_form(model):
    with tempfile.TemporaryDirectory() as folder:
        given, converted = Path(folder, "given.onnx"), Path(folder, "standard.onnx")
        onnx.save(model, given)
        cli("convert", given, "--standard", "-o", converted)
        standard = onnx.load(converted)
    assert all(node.domain == "" and onnx.defs.has(node.op_type) for node in standard.graph.node)
    return standard


def assert_within_a_step(got, expected):
    """Runtimes round differently what lies very near the middle between two codes."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    steps = np.abs(got.astype(int) - expected)
    assert steps.max(initial=0) <= 1 and np.count_nonzero(steps) <= 1 + steps.size // 50, steps


class Microsoft(Op):
    """`domain` is "" for the ops that ONNX Runtime has in ONNX's."""

    def __init__(self, op, *inputs, domain="com.microsoft", **keywords):
        super().__init__(f"{domain}.{op}" if domain else op, *inputs, **keywords)
        self.model.ir_version = 11
        if domain:
            self.model.opset_import[0].version = 23

    def reference(self):
        return run_in_onnxruntime(self.model, self.feed)

    def agrees(self, wrt=None, tolerance=None):
        """As check(), with ONNX Runtime's outputs. It also runs the standard form there."""
        expected = self.reference()
        self.check(*expected, wrt=wrt, tolerance=tolerance)
        assert_close(run_in_onnxruntime(standard_form(self.model), self.feed), expected, tolerance, "the standard form")

    def agrees_within_a_step(self):
        (expected,) = self.reference()
        for results in (self.run(optimize=False), self.run(), Text(standard_form(self.model), **self.feed).run()):
            assert_within_a_step(results[0], expected)
