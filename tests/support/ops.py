"""Checks an op's values and its gradient, with and without the optimizer's rewrites.

    x, w = random(2, 3), random(3, 4)
    Op("Softmax", x, axis=0).check(softmax(x, 0))            # values, and the gradient by finite differences
    Op("MatMul", x, Const(w)).check(x @ w)                   # Const: an initializer; None: an omitted input
    Op("Split", x, axis=0, num_outputs=2).check(x[:1], x[1:])    # an expected value for each output, or None
    Op("Clip", x, opset=6, min=0.0).check(x.clip(0), wrt=[0])    # wrt: positions or names; [] for no gradient
    Op("com.acme.Cube", x, options={"plugins": [folder]}).check(x**3)
    Op("MatMul", x, x).refuses("MatMul", "[2, 3]")           # the error names all of these
    y, dx = Op("Relu", x).run()[0], Op("Relu", x).gradients(dy)[0]
    Text("g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }", x=x).check(x.clip(0))

A list of arrays is a sequence; other lists and Python's numbers become int64, float32 or bool arrays, and strings
arrays of objects. The gradient is checked in float64 against central differences, and then in the inputs' own types
against the float64 one. So is the gradient of that gradient, in float64 and along one direction.
"""

import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tenon

NEWEST_OPSET = 26  # of a model that names none; ONNX Runtime, a reference, trails ONNX
TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
STEP = 1e-6
# A larger input is differenced along random directions instead of element by element. Each weighs every element.
MAX_SINGLE_ELEMENTS = 24
DIRECTIONS = 4
# Second derivatives try the rules, which do not depend on sizes or devices. Larger cases are there for the kernels.
MAX_SECOND_ELEMENTS = 5000

# What every session gets, unless a test says otherwise; pytest's --device goes here.
DEFAULT_OPTIONS = {}

_generator = np.random.default_rng(0)


def reseed(name):
    """Each test draws the same numbers, whichever others run."""
    _generator.bit_generator.state = np.random.PCG64(zlib.crc32(name.encode())).state


def random(*shape, dtype=np.float32, low=None, high=None):
    """Standard normal, or with both bounds uniform in [low, high)."""
    if low is None:
        return np.asarray(_generator.standard_normal(shape)).astype(dtype)
    draw = _generator.integers if np.issubdtype(dtype, np.integer) else _generator.uniform
    return np.asarray(draw(low, high, shape)).astype(dtype)


def in_bf16(array):
    """The nearest numbers that bfloat16 has, as float64."""
    return array.astype(ml_dtypes.bfloat16).astype(float)


@dataclass
class Const:
    """An input that the model holds as an initializer."""

    value: object


def _is_sequence(value):
    return isinstance(value, list) and bool(value) and all(isinstance(item, np.ndarray) for item in value)


def _is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.name in TOLERANCES


def _as_value(value):
    if value is None or _is_sequence(value):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return array.astype(object)
    if hasattr(value, "dtype"):
        return array
    return array.astype(np.int64 if array.size == 0 else np.float32) if array.dtype == np.float64 else array


def _widen(value):
    if isinstance(value, list):
        return [_widen(item) for item in value]
    return value.astype(np.float64) if _is_float(value) else value


def _widen_model(message):
    """Turns every float type in a model, or in any part of one, into float64."""
    if isinstance(message, TensorProto):
        if message.data_type in FLOAT_TYPES:
            message.CopyFrom(numpy_helper.from_array(_widen(numpy_helper.to_array(message)), message.name))
    elif isinstance(message, onnx.TypeProto.Tensor):
        if message.elem_type in FLOAT_TYPES:
            message.elem_type = TensorProto.DOUBLE
    elif isinstance(message, onnx.AttributeProto) and message.name in ("value_float", "value_floats"):
        value = numpy_helper.from_array(np.array(helper.get_attribute_value(message), np.float64))
        message.CopyFrom(helper.make_attribute("value", value))
    elif isinstance(message, onnx.AttributeProto) and message.name in ("to", "dtype", "stash_type"):
        if message.i in FLOAT_TYPES:
            message.i = TensorProto.DOUBLE
    else:
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    _widen_model(part)


def assert_close(got, expected, tolerance=None, name="the result"):
    """Floats agree within `tolerance` times (1 + |expected|), and all else exactly. Either may be a sequence."""
    if isinstance(got, list):
        assert len(got) == len(expected), f"{name} has {len(got)} items, not {len(expected)}"
        for i, (item, expected_item) in enumerate(zip(got, expected, strict=True)):
            assert_close(item, expected_item, tolerance, f"{name}[{i}]")
        return
    got, wanted = np.asarray(got), np.asarray(expected)
    assert got.shape == wanted.shape, f"{name} has the shape {got.shape}, not {wanted.shape}"
    # A reference may be computed in a wider type than the op's.
    is_reference = not hasattr(expected, "dtype") or (_is_float(got) and wanted.dtype == np.float64)
    assert is_reference or got.dtype == wanted.dtype, f"{name} is {got.dtype}, not {wanted.dtype}"
    if got.dtype.kind in "biuO":
        np.testing.assert_array_equal(got, wanted, err_msg=name)
    else:
        tolerance = TOLERANCES.get(got.dtype.name, 0) if tolerance is None else tolerance
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=name)


def _slope(ahead, behind, seeds):
    """Of sum(output * seed), from the outputs one STEP ahead and behind. One that stays infinite has not changed."""
    return sum(
        (np.subtract(a, b, out=np.zeros_like(a), where=a != b) * seed).sum() / (2 * STEP)
        for a, b, seed in zip(ahead, behind, seeds, strict=True)
        if seed is not None
    )


class Case:
    """A model with its inputs. `options` are keyword arguments of the sessions."""

    def __init__(self, model, feed, options=None):
        self.model = model
        self.feed = {name: _as_value(value) for name, value in feed.items()}
        self.options = options or {}

    def _session(self, model, **options):
        return tenon.InferenceSession(model, **DEFAULT_OPTIONS | self.options | options)

    def _operands(self):
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer} | self.feed

    def _names(self, wrt):
        if wrt is None:
            return [name for name, value in self._operands().items() if _is_float(value)]
        return [f"x{name}" if isinstance(name, int) else name for name in wrt]

    def run(self, **options):
        """The outputs."""
        return self._session(self.model, **options).run(None, self.feed)

    def _backward(self, output_grads, names, options):
        """The gradient graph, with its inputs."""
        outputs = [output.name for output in self.model.graph.output]
        seeds = {name: grad for name, grad in zip(outputs, output_grads, strict=False) if grad is not None}
        backward = tenon.grad(self.model, list(seeds), names, **self.options | options)
        return backward, self.feed | {f"{name}.grad": grad for name, grad in seeds.items()}

    def gradients(self, *output_grads, wrt=None, **options):
        """For the gradients of the first outputs (None for one that has none), those of `wrt`, or of all floats."""
        names = self._names(wrt)
        backward, feed = self._backward(output_grads, names, options)
        return self._session(backward, **options).run([f"{name}.grad" for name in names], feed)

    def check(self, *expected, wrt=None, tolerance=None):
        """Checks the outputs, and the gradient for `wrt`, by default every float tensor."""
        self.check_values(*expected, tolerance=tolerance)
        self.check_gradient(wrt, tolerance)

    def check_values(self, *expected, tolerance=None):
        assert any(value is not None for value in expected), "no expected value is given"
        for optimize in (False, True):
            for i, (got, wanted) in enumerate(zip(self.run(optimize=optimize), expected, strict=True)):
                if wanted is not None:
                    assert_close(got, wanted, tolerance, f"output {i} with {optimize=}")

    def check_gradient(self, wrt=None, tolerance=None):
        names = self._names(wrt)
        if not names:
            return
        seeds = [random(*y.shape, dtype=y.dtype) if _is_float(y) else None for y in self.run()]
        if wrt is None and all(seed is None for seed in seeds):
            return
        wide = Case(onnx.ModelProto(), {name: _widen(value) for name, value in self.feed.items()}, self.options)
        wide.model.CopyFrom(self.model)
        _widen_model(wide.model)
        exact = wide.gradients(*map(_widen, seeds), wrt=names, optimize=False)
        wide._check_differences(dict(zip(names, exact, strict=True)), [_widen(seed) for seed in seeds])
        if not DEFAULT_OPTIONS.get("device") and sum(gradient.size for gradient in exact) <= MAX_SECOND_ELEMENTS:
            wide._check_second_derivatives(names, [_widen(seed) for seed in seeds])
        operands = self._operands()
        for optimize in (False, True):
            found = self.gradients(*seeds, wrt=names, optimize=optimize)
            for name, got, wanted in zip(names, found, exact, strict=True):
                assert got.dtype == operands[name].dtype, f"the gradient of {name} is {got.dtype}"
                # Rounding errors grow with the terms of a sum, not with its result.
                scale = max(1.0, np.abs(wanted).max(initial=0))
                allowed = scale * (TOLERANCES[got.dtype.name] if tolerance is None else tolerance)
                assert_close(got, wanted, allowed, f"the gradient of {name} with {optimize=}")

    def _check_differences(self, gradients, seeds):
        """Compares with the slopes of sum(output * seed). It lets the model's initializers be fed."""
        operands = self._operands()
        inputs = self.model.graph.input
        declared = {value.name for value in inputs}
        inputs.extend(_declare(name, operands[name]) for name in gradients if name not in declared)
        session = self._session(self.model, optimize=False)

        def slope(name, direction):
            ahead, behind = (
                session.run(None, self.feed | {name: np.asarray(operands[name] + step * direction)})
                for step in (STEP, -STEP)
            )
            return _slope(ahead, behind, seeds)

        for name, gradient in gradients.items():
            shape, size = operands[name].shape, operands[name].size
            assert gradient.shape == shape, f"the gradient of {name} has the shape {gradient.shape}, not {shape}"
            directions = np.eye(size) if size <= MAX_SINGLE_ELEMENTS else random(DIRECTIONS, size, dtype=np.float64)
            slopes = np.array([slope(name, direction.reshape(shape)) for direction in directions])
            allowed = 1e-6 * max(1.0, np.abs(slopes).max(initial=0))
            assert_close(directions @ gradient.ravel(), slopes, allowed, f"the gradient of {name} against differences")

    def _check_second_derivatives(self, names, seeds):
        """Differentiates the gradient graph by `names`, which can be fed, and by the seeds."""
        backward, feed = self._backward(seeds, names, {})
        varied = {name: self._operands()[name] for name in names} | {
            name: feed[name] for name in feed if name not in self.feed
        }
        found = [f"{name}.grad" for name in names]
        weights = [random(*varied[name].shape, dtype=np.float64) for name in names]
        second = self._session(tenon.grad(backward, found, list(varied), **self.options), optimize=False)
        weighted = feed | {f"{name}.grad": weight for name, weight in zip(found, weights, strict=True)}
        curvatures = second.run(None, weighted)[-len(varied) :]

        first = self._session(backward, optimize=False)
        for (name, value), curvature in zip(varied.items(), curvatures, strict=True):
            direction = random(*value.shape, dtype=np.float64)
            ahead, behind = (
                first.run(found, feed | {name: np.asarray(value + step * direction)}) for step in (STEP, -STEP)
            )
            slope = _slope(ahead, behind, weights)
            allowed = 1e-6 * max(1.0, np.abs(curvature).sum())
            assert_close((curvature * direction).sum(), slope, allowed, f"the second derivative by {name}")

    def refuses(self, *words):
        """Loading or running fails with a message that holds each of `words`."""
        for optimize in (False, True):
            with pytest.raises(tenon.Error) as caught:
                self.run(optimize=optimize)
            assert all(word in str(caught.value) for word in words), f"{words} are not all in: {caught.value}"


def _declare(name, value, fixed=True):
    first = value[0] if _is_sequence(value) else value
    element = helper.np_dtype_to_tensor_dtype(first.dtype)
    if _is_sequence(value):
        return helper.make_tensor_sequence_value_info(name, element, [None] * first.ndim)
    return helper.make_tensor_value_info(name, element, value.shape if fixed else [None] * value.ndim)


def _attribute(name, value):
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    is_empty = isinstance(value, list | tuple) and not value
    return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if is_empty else None)


class Op(Case):
    """One node, with the inputs x0, x1, ... and the outputs y0, y1, ...

    The model knows its inputs' ranks, and with `fixed` their sizes. `outputs` is their number, where `check` does not
    tell it. An attribute that is None is left out.
    """

    def __init__(self, op, *inputs, outputs=1, opset=None, fixed=False, options=None, **attributes):
        domain, _, op_type = op.rpartition(".")
        names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
        node = helper.make_node(op_type, names, [], domain=domain)
        node.attribute.extend(_attribute(name, value) for name, value in attributes.items() if value is not None)
        graph = helper.make_graph([node], op_type, [], [])
        feed = {}
        for name, value in zip(names, inputs, strict=True):
            if isinstance(value, Const):
                graph.initializer.append(numpy_helper.from_array(_as_value(value.value), name))
            elif name:
                feed[name] = _as_value(value)
                graph.input.append(_declare(name, feed[name], fixed))
        opsets = {"": NEWEST_OPSET} | {domain: opset or (1 if domain else NEWEST_OPSET)}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        super().__init__(helper.make_model(graph, opset_imports=imports), feed, options)
        self._add_outputs(outputs)

    def _add_outputs(self, count):
        graph = self.model.graph
        for i in range(len(graph.output), count):
            graph.node[0].output.append(f"y{i}")
            graph.output.append(helper.make_empty_tensor_value_info(f"y{i}"))

    def _operands(self):
        return dict(sorted(super()._operands().items(), key=lambda entry: int(entry[0][1:])))

    def check_values(self, *expected, tolerance=None):
        self._add_outputs(len(expected))
        super().check_values(*expected, tolerance=tolerance)


def parse(text, opset=NEWEST_OPSET):
    """A model from ONNX's text syntax. Without a header, it imports the standard ops, ai.tenon and ai.graphcore."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.tenon": 1, "ai.graphcore": 1]>\n'
    return onnx.parser.parse_model(text if text.lstrip().startswith("<") else header + text)


class Text(Case):
    """A model in ONNX's text syntax, or a ModelProto. The other keyword arguments are its inputs."""

    def __init__(self, model, /, *, opset=NEWEST_OPSET, options=None, **feed):
        super().__init__(parse(model, opset) if isinstance(model, str) else model, feed, options)
