"""A case's outputs according to other implementations."""

import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator


def reference_outputs(case):
    """By ONNX's own evaluator, which knows the newest ops first."""
    return ReferenceEvaluator(case.model).run(None, case.feed)


def onnxruntime_outputs(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = min(model.ir_version, 13)  # it refuses one that is newer than itself
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, case.feed)
