"""The Builder's `aiOnnx` and `aiGraphcore`: a method for each op, which takes a list of inputs and then attributes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tenon import _native
from tenon._native import Error
from tenon.popart._enums import DataType, ReductionType, ScatterReduction
from tenon.popart._tensors import CommGroup, to_dtype

if TYPE_CHECKING:
    from tenon.popart._builder import Builder

_DEBUG_NAMES = ("debugContext", "debugName", "debugPrefix", "debug_context", "name")


@dataclasses.dataclass(frozen=True)
class Signature:
    op: str
    parameters: Sequence[str]  # after `args`. Each is an attribute, "parameter=attribute", or num_outputs
    outputs: int | None = None  # with None, the method returns a single name instead of a list

    def bind(self, values: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """By attribute. PopART leaves an empty list out."""
        attributes = {each.partition("=")[0]: each.rpartition("=")[2] for each in self.parameters}
        attributes.setdefault("debugContext", "debugContext")
        if len(values) > len(attributes):
            raise TypeError(f"{self.op} takes args, {', '.join(attributes)}, but has {len(values) + 1} arguments")
        bound = dict(zip(attributes.values(), values, strict=False))
        for key, value in keywords.items():
            attribute = "debugContext" if key in _DEBUG_NAMES else attributes.get(key)
            if attribute is None or attribute in bound:
                raise TypeError(f"{self.op} takes args, {', '.join(attributes)}; {key} is unknown or given twice")
            bound[attribute] = value
        return {attribute: value for attribute, value in bound.items() if value is not None}


class Opset:
    def __init__(self, builder: "Builder", version: int) -> None:
        self._builder = builder
        self.version = version

    def _signature(self, method: str) -> Signature | None:
        raise NotImplementedError

    def __getattr__(self, method: str) -> Callable[..., Any]:
        signature = None if method.startswith("_") else self._signature(method)
        if signature is None:
            raise AttributeError(f"{type(self).__name__} has no op {method!r} at version {self.version}")
        return functools.partial(self._call, signature)

    def _call(self, signature: Signature, /, *values: Any, **keywords: Any) -> Any:
        if signature.op in _WITHOUT_INPUTS:
            values = ([], *values)
        elif not values:
            values = (keywords.pop("args", []),)
        attributes = {key: _attribute(value) for key, value in signature.bind(values[1:], keywords).items()}
        attributes = {key: value for key, value in attributes.items() if not _is_unset(signature.op, key, value)}
        name = attributes.pop("debugContext", "")
        count = attributes.pop("num_outputs", signature.outputs)
        if count is None and "num_outputs" in signature.parameters:
            raise TypeError(f"{signature.op} needs num_outputs")
        outputs = self._builder._add(signature.op, values[0], attributes, name, 1 if count is None else count)
        return outputs[0] if count is None else outputs


_WITHOUT_INPUTS = ("RandomNormal", "RandomUniform")


def _is_unset(op: str, attribute: str, value: Any) -> bool:
    """An empty list stands for the default, except where it has a meaning of its own."""
    is_meant = attribute == "shape" or (attribute == "axes" and ("Dynamic" in op or "Reduce" in op))
    return isinstance(value, list) and not value and not is_meant


def _attribute(value: Any) -> Any:
    if isinstance(value, ReductionType | ScatterReduction):
        word = "None" if value.name == "NoReduction" else value.name
        return word if isinstance(value, ReductionType) else word.lower()
    if isinstance(value, tuple | range):
        return list(value)
    return value


_ONNX_METHODS = {
    "And": "logical_and",
    "If": "logical_if",
    "Not": "logical_not",
    "Or": "logical_or",
    "Xor": "logical_xor",
}


# A pack's schema may serve several versions of an op, and then has the attributes of them all. These are the opsets in
# which ONNX has them, where PopART has opsets 6 to 11.
_NEVER_ARGUMENTS = """allowzero antialias auto_pad batch_dims block_size end keep_aspect_ratio_policy layout
    output_dtype precision reduction saturate select_last_index start stash_type AveragePool.dilations
    DequantizeLinear.axis LpPool.ceil_mode LpPool.dilations MeanVarianceNormalization.epsilon QuantizeLinear.axis
    Resize.axes SpaceToDepth.mode"""
_OPSETS_OF = {
    **dict.fromkeys(_NEVER_ARGUMENTS.split(), range(0)),
    "is_test": range(7),
    "spatial": range(9),
    "count_include_pad": range(7, 12),
    **dict.fromkeys(["storage_order", "MaxPool.num_outputs"], range(8, 12)),
    **dict.fromkeys(["ceil_mode", "MaxPool.dilations"], range(10, 12)),
    **dict.fromkeys(["DepthToSpace.mode", "largest", "sorted"], range(11, 12)),
}


def _onnx_signature(op: _native.OpInfo, version: int) -> Signature:
    """The required attributes come first, and each group is in alphabetical order."""
    required = {each.name for each in op.attributes if each.is_required}
    if op.op_type.endswith("Pool"):
        required.add("kernel_shape")
    names = sorted((each.name for each in op.attributes), key=lambda name: (name not in required, name))
    has_choice = any(output.is_optional or output.is_variadic for output in op.outputs)
    names = [
        name
        for name in ["num_outputs"] * has_choice + names
        if version in _OPSETS_OF.get(f"{op.op_type}.{name}", _OPSETS_OF.get(name, [version])) and name[0] != "_"
    ]
    return Signature(op.op_type, names, len(op.outputs) if len(op.outputs) > 1 and not has_choice else None)


@functools.cache
def _onnx_signatures(version: int) -> dict[str, Signature]:
    signatures = {}
    for op_type, versions in _native.list_ops().items():
        earlier = [since for since in versions if since <= version]
        if earlier and "." not in op_type:
            signatures[_ONNX_METHODS.get(op_type, op_type.lower())] = _onnx_signature(versions[max(earlier)], version)
    return signatures


class AiOnnx(Opset):
    def _signature(self, method: str) -> Signature | None:
        return _onnx_signatures(self.version).get(method)

    def constant(self, value: ArrayLike, *more: Any, is_value_sparse: bool = False, debugContext: Any = "") -> str:
        """From opset 11 on, is_value_sparse may come before the name."""
        if is_value_sparse or (more and more[0] is True):
            raise Error("is_value_sparse is not supported")
        name = more[-1] if more and not isinstance(more[-1], bool) else debugContext
        return self._builder._add("Constant", [], {"value": np.asarray(value)}, name)[0]

    def constantofshape(self, args: Sequence[str], value: ArrayLike, debugContext: Any = "") -> str:
        return self._builder._add("ConstantOfShape", args, {"value": np.asarray(value)}, debugContext)[0]

    def cast(self, args: Sequence[str], to: str | DataType, debugContext: Any = "") -> str:
        return self._builder._add("Cast", args, {"to": to_dtype(to)}, debugContext)[0]


def _graphcore(op_type: str, parameters: str = "", outputs: int | None = None) -> Signature:
    return Signature(f"ai.graphcore.{op_type}", parameters.split(), outputs)


_PLAIN_OPS = """Atan2 BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor CopyVarUpdate Detach Expm1 Fmod Gelu
    GeluErf Log1p NearbyInt Nop Remainder Round SplineWeighting Swish"""

_GRAPHCORE_SIGNATURES = {
    **{op_type.lower(): _graphcore(op_type) for op_type in _PLAIN_OPS.split()},
    "abort": _graphcore("Abort", outputs=0),
    "batchnormalization": _graphcore("BatchNormalization", "num_outputs epsilon momentum"),
    "bucketize": _graphcore("Bucketize", "right"),
    "call": _graphcore("Call", "num_outputs callee"),
    "ctcbeamsearchdecoder": _graphcore("CtcBeamSearchDecoder", "blank beam_width top_paths", 3),
    "depthtospace": _graphcore("DepthToSpace", "blocksize mode"),
    "dynamicadd": _graphcore("DynamicAdd", "axes sizes"),
    "dynamicslice": _graphcore("DynamicSlice", "axes sizes noOverlap"),
    "dynamicupdate": _graphcore("DynamicUpdate", "axes sizes noOverlap"),
    "dynamiczero": _graphcore("DynamicZero", "axes sizes"),
    "groupedgather": _graphcore("GroupedGather", "axis group_size"),
    "groupedscatterreduce": _graphcore("ScatterReduce", "axis_size axis reduction group_size enable_index_broadcast"),
    "groupnormalization": _graphcore("GroupNormalization", "num_groups epsilon", 3),
    "identityloss": _graphcore("IdentityLoss", "reduction"),
    "incrementmod": _graphcore("IncrementMod", "increment modulus"),
    "l1loss": _graphcore("L1", "lambda reduction"),
    "lstm": _graphcore("LSTM", "outputFullSequence=output_full_sequence", 2),
    "nllloss": _graphcore("Nll", "reduction ignoreIndex inputIsLogProbability"),
    "normalize_image": _graphcore("NormalizeImage", "scale"),
    "packedDataBlock": _graphcore("PackedDataBlock", "maxSequenceLengths resultSize callbackBatchSize callback"),
    "reducemedian": _graphcore("ReduceMedian", "axes keepdims", 2),
    "reverse": _graphcore("Reverse", "dimensions"),
    "scale": _graphcore("Scale", "scale"),
    "scaledadd": _graphcore("ScaledAdd", "scale0 scale1"),
    "scatterreduce": _graphcore("ScatterReduce", "axis_size axis reduction enable_index_broadcast"),
    "sequenceslice": _graphcore("SequenceSlice", "zeroUnused"),
    "shapeddropout": _graphcore("ShapedDropout", "shape ratio"),
    "slice": _graphcore("Slice", "ends starts axes"),
    "sort": _graphcore("Sort", "axis descending stable", 2),
    "splinebasis": _graphcore("SplineBasis", "degree", 2),
    "subsample": _graphcore("Subsample", "strides"),
    "tensorremap": _graphcore("TensorRemap", "remap_type"),
}

_PRINT = _graphcore(
    "PrintTensor",
    "print_gradient debugContext title summariseThreshold edgeItems maxLineWidth digits floatFormat separator "
    "openBracket closeBracket",
)
_MULTICONV = _graphcore(
    "MultiConv",
    "dilations inDilations pads outPads strides availableMemoryProportions=__available_memory "
    "partialsTypes=__partials_type planType perConvReservedTiles cycleBackOff "
    "enableConvDithering=__enable_conv_dithering",
)


class AiGraphcore(Opset):
    def _signature(self, method: str) -> Signature | None:
        return _GRAPHCORE_SIGNATURES.get(method)

    def _add(self, op_type: str, args: Sequence[str], name: Any, count: int = 1, **attributes: Any) -> list[str]:
        return self._builder._add(f"ai.graphcore.{op_type}", args, attributes, name, count)

    def reshape(self, args: str, shape: Sequence[int], debugContext: Any = "") -> str:
        return self._add("Reshape", [args] if isinstance(args, str) else args, debugContext, shape=list(shape))[0]

    def init(
        self, shape: Sequence[int], data_type: int, init_type: int, batch_axis: Any = None, debugContext: Any = ""
    ) -> str:
        """The name may take the place of batch_axis, which has no effect."""
        name = batch_axis if isinstance(batch_axis, str) else debugContext
        return self._add("Init", [], name, shape=list(shape), data_type=int(data_type), init_type=int(init_type))[0]

    def printtensor(self, args: Sequence[str], *values: Any, **keywords: Any) -> str:
        attributes = _PRINT.bind(values, keywords)
        for key in attributes.keys() & {"separator", "openBracket", "closeBracket"}:
            attributes[key] = ord(attributes[key])
        return self._add("PrintTensor", args, attributes.pop("debugContext", ""), **attributes)[0]

    def _ctcloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: str = "UNDEFINED",
        zeroInfinity: bool = False,
        debugContext: Any = "",
    ) -> list[str]:
        dtype = None if outDataType == "UNDEFINED" else to_dtype(outDataType)
        attributes = {"reduction": _attribute(reduction), "blank": blank, "zeroInfinity": zeroInfinity}
        return self._add("Ctc", args, debugContext, 2, outDataType=dtype, **attributes)

    def ctcloss(self, *values: Any, **keywords: Any) -> str:
        return self._ctcloss(*values, **keywords)[0]

    def multiconv(self, args: Sequence[Sequence[str]], *values: Any, **keywords: Any) -> list[str]:
        """Each list has an entry for each convolution."""
        attributes = _MULTICONV.bind(values, keywords)
        if not args or any(len(inputs) not in (2, 3) for inputs in args):
            raise Error("multiconv needs at least one convolution, each with data, weights and perhaps a bias")
        for key, given in list(attributes.items()):
            if not isinstance(given, list | tuple):
                continue
            if len(given) not in (0, len(args)):
                raise Error(f"multiconv has {len(args)} convolutions, but {len(given)} entries in {key}")
            attributes[key] = [item for entry in given for item in np.ravel(entry).tolist()] or None
        inputs = [id for each in args for id in [*each, ""][:3]]
        name = attributes.pop("debugContext", "")
        return self._add("MultiConv", inputs, name, len(args), numConvs=len(args), **attributes)

    def _collective(self, op_type: str, args: Sequence[str], operator: Any, group: CommGroup | None, name: Any) -> str:
        members = group and [int(group.type), group.replicaGroupSize]
        attributes = {"__collectiveOperator": operator, "__collectiveCommGroup": members}
        return self._add(op_type, args, name, 1, **attributes)[0]

    def replicatedallreduce(
        self,
        args: Sequence[str],
        collectiveOperator: Any = None,
        commGroup: CommGroup | None = None,
        debugContext: Any = "",
    ) -> str:
        return self._collective("ReplicatedAllReduce", args, collectiveOperator, commGroup, debugContext)

    def replicatedreducescatter(
        self,
        args: Sequence[str],
        collectiveOperator: Any = None,
        commGroup: CommGroup | None = None,
        debugContext: Any = "",
    ) -> str:
        return self._collective("ReplicatedReduceScatter", args, collectiveOperator, commGroup, debugContext)
