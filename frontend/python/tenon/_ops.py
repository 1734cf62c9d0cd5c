"""Ops that are written in NumPy. docs/python-ops.md is the manual."""

import functools
import inspect
import os
import traceback
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tenon import _native
from tenon._native import Error
from tenon._sizes import NotYet, Sizes, fits, from_sizes, to_sizes
from tenon._values import Attribute, Value, emit, number_in

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)
_Numbers = list[int | None]
_ZEROS = object()  # a result, in whatever shape is expected


def describe_exception(error: BaseException) -> str:
    """For the message of the tenon.Error that it causes."""
    here = os.path.dirname(__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.dirname(frame.filename) != here]
    words = str(error) if isinstance(error, Error) else traceback.format_exception_only(error)[-1].strip()
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return (words + place).replace("\0", " ").encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class _Operand:
    name: str
    dtype: np.dtype[Any] | None  # None is the float type of the node
    is_optional: bool = False
    is_read: bool = True

    @property
    def is_float(self) -> bool:
        return self.dtype is None or "float" in self.dtype.name


def _one_for_each(operands: Sequence[_Operand], results: Any, who: str) -> Sequence[Any]:
    if len(operands) == 1:
        if results is None:
            raise Error(f"{who} returns None")
        return [results]
    if not isinstance(results, tuple | list) or len(results) != len(operands):
        found = f"{len(results)} results" if isinstance(results, tuple | list) else f"a {type(results).__name__}"
        raise Error(f"{who} returns {found}; expected one for each of {', '.join(each.name for each in operands)}")
    return results


def _padded(items: Sequence[Any], operands: Sequence[_Operand]) -> list[Any]:
    """A node may end before its op's last operands."""
    return [*items, *[None] * (len(operands) - len(items))]


def _as_output(name: str, result: Any, dtype: np.dtype[Any], sizes: Sizes | None) -> NDArray[Any]:
    array = np.zeros(sizes or (), dtype) if result is _ZEROS else np.asarray(result)
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise Error(f"{name} is {'None' if result is None else array.dtype}; expected {dtype}")
    if not fits(array.shape, sizes):
        raise Error(f"{name} has the shape {array.shape}; expected {from_sizes(sizes)}")
    converted = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise Error(f"{name} has a number that does not fit {dtype}")
    return converted


@dataclass(frozen=True)
class _Definition:
    """One op. The native module reads its fields and calls its methods."""

    domain: str
    op_type: str
    doc: str
    inputs: Sequence[_Operand]
    outputs: Sequence[_Operand]
    attributes: Sequence[Attribute]
    function: Function
    shape: Function
    rule: Function | None = None  # takes all operands, gradients and attributes by name

    def _by_name(self, operands: Sequence[Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
        named = zip(self.inputs, _padded(operands, self.inputs), strict=True)
        return {operand.name: given for operand, given in named} | self._all_attributes(attributes)

    def _all_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {attribute.name: given.get(attribute.name) for attribute in self.attributes}

    def infer(self, shapes: Sequence[Sizes | None], attributes: Mapping[str, Any]) -> list[Sizes | None]:
        try:
            found = self.shape(self._by_name([from_sizes(sizes) for sizes in shapes], attributes))
        except NotYet:
            return []
        named = zip(self.outputs, _one_for_each(self.outputs, found, "the shape function"), strict=True)
        return [None if shape is None else to_sizes(output.name, shape) for output, shape in named]

    def run(
        self, arrays: Sequence[Any], attributes: Mapping[str, Any], types: Sequence[tuple[Any, Sizes | None] | None]
    ) -> list[NDArray[Any] | None]:
        results = _one_for_each(self.outputs, self.function(self._by_name(arrays, attributes)), "the function")
        return [
            None if wanted is None else _as_output(output.name, result, *wanted)
            for output, result, wanted in zip(self.outputs, results, types, strict=False)
        ]

    def differentiate(
        self, editor: _native.Editor, xs: _Numbers, ys: _Numbers, dys: _Numbers, attributes: Mapping[str, Any]
    ) -> _Numbers:
        def values(numbers: _Numbers, operands: Sequence[_Operand]) -> list[Any]:
            return [None if number is None else Value(editor, number) for number in _padded(numbers, operands)]

        assert self.rule is not None
        named = self._by_name(values(xs, self.inputs), attributes)
        for output, y, dy in zip(self.outputs, values(ys, self.outputs), values(dys, self.outputs), strict=True):
            is_zero = dy is None and y is not None and output.is_float
            named[output.name] = y
            named["d" + output.name] = emit("Expand", np.zeros((), y.dtype), emit("Shape", y)) if is_zero else dy
        found = _one_for_each(self.inputs, self.rule(named), "the gradient rule")
        for operand, gradient in zip(self.inputs, found, strict=True):
            if gradient is not None and not isinstance(gradient, Value):
                raise Error(f"the gradient of {operand.name} is a {type(gradient).__name__}; expected a tenon.Value")
        return [None if gradient is None else number_in(editor, gradient) for gradient in found]


def _picking(function: Function, offered: Sequence[str]) -> Callable[[Mapping[str, Any]], Any]:
    """Calls the function with those of the offered values that its parameters name."""
    names = list(inspect.signature(function).parameters)
    for name in names:
        if name not in offered:
            raise Error(f"{function.__name__} has the parameter '{name}'; expected any of {', '.join(offered)}")
    return lambda named: function(**{name: named[name] for name in names})


def _read_attribute(function: Function, parameter: inspect.Parameter) -> Attribute:
    """Its annotation gives its type, or else its default does."""
    is_required = parameter.default is parameter.empty
    given = None if is_required or parameter.default is None else Attribute.of(parameter.name, parameter.default)
    annotation = parameter.annotation
    if isinstance(annotation, str):
        annotation = typing.get_type_hints(function)[parameter.name]
    if type(None) in typing.get_args(annotation):
        annotation = next(member for member in typing.get_args(annotation) if member is not type(None))
    is_list = typing.get_origin(annotation) in (list, tuple, Sequence)
    item = typing.get_args(annotation)[0] if is_list else annotation
    if item in (bool, int, float, str):
        spelling = Attribute.of(parameter.name, [item()] if is_list else item()).type
        return Attribute(parameter.name, spelling, given and given.value, is_required)
    if given is None:
        raise Error(f"the attribute '{parameter.name}' needs a default, or an annotation such as float or list[int]")
    return given


def _read_signature(
    name: str, function: Function, outputs: Sequence[str], types: Mapping[str, DTypeLike]
) -> tuple[list[_Operand], list[_Operand], list[Attribute]]:
    def operand(name: str, is_optional: bool) -> _Operand:
        return _Operand(name, np.dtype(types[name]) if name in types else None, is_optional)

    inputs, attributes = [], []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY:
            attributes.append(_read_attribute(function, parameter))
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and any(
            parameter.default is x for x in (None, parameter.empty)
        ):
            inputs.append(operand(parameter.name, parameter.default is None))
        else:
            raise Error(
                f"{name} has the parameter '{parameter}'; expected inputs such as x or b=None, then *, then attributes"
            )
    results = [operand(output, i > 0) for i, output in enumerate(outputs)]

    operands = [each.name for each in (*inputs, *results)]
    names = operands + [attribute.name for attribute in attributes] + ["d" + output for output in outputs]
    if repeated := [each for each in names if names.count(each) > 1]:
        raise Error(f"{name} has two meanings for '{repeated[0]}'; its outputs are {', '.join(outputs)}")
    if unknown := [each for each in types if each not in operands]:
        raise Error(f"`types` names '{unknown[0]}'; the operands of {name} are {', '.join(operands)}")
    if strings := [each.name for each in (*inputs, *results) if each.dtype is not None and each.dtype.kind in "OUSTc"]:
        raise Error(f"the operand '{strings[0]}' of {name} must have real numbers or bools")
    if not inputs or inputs[0].is_optional or not results:
        raise Error(f"{name} needs an input without a default, and an output")
    untyped = [each.name for each in (*inputs, *results) if each.dtype is None]
    if untyped and all(each.dtype is not None or each.is_optional for each in inputs):
        raise Error(f"no input of {name} says which float type '{untyped[0]}' has; name it in `types`")
    return inputs, results, attributes


class Op:
    """What `tenon.op` makes of a function. Called on arrays it is that function, and on Values it adds a node."""

    def __init__(self, definition: _Definition, function: Function) -> None:
        functools.update_wrapper(self, function)
        self.name = f"{definition.domain}.{definition.op_type}"
        self._definition = definition
        self._function = function
        self._register(definition)

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        if any(isinstance(operand, Value) for operand in inputs):
            return emit(self.name, *inputs, outputs=len(self._definition.outputs), **attributes)
        return self._function(*inputs, **attributes)

    def gradient_rule(self, rule: _F) -> _F:
        """Gives the op a gradient in other ops. The rule's parameters are as for `gradient`, but get Values."""
        self._register(replace(self._definition, rule=_picking(rule, self._offered())))
        return rule

    def gradient(self, function: _F) -> _F:
        """Gives the op a gradient in NumPy, which returns one for each input; None stands for zeros.

        Its parameters name what it needs of the op's inputs, outputs and attributes, and `dy` for an output `y`.
        """
        forward = self._definition
        call = _picking(function, self._offered())
        wanted = inspect.signature(function).parameters
        seeds = [replace(output, name="d" + output.name) for output in forward.outputs if output.is_float]
        saved = [replace(each, is_optional=True) for each in (*forward.outputs, *seeds) if each.name in wanted]
        operands = [replace(each, is_read=each.name in wanted) for each in forward.inputs] + saved
        floats = [each for each in forward.inputs if each.is_float]

        def compute(named: Mapping[str, Any]) -> Any:
            found = dict(zip(forward.inputs, _one_for_each(forward.inputs, call(named), "the gradient"), strict=True))
            return _unpacked([_ZEROS if found[each] is None else found[each] for each in floats])

        def rule(named: Mapping[str, Any]) -> Any:
            attributes = {attribute.name: named[attribute.name] for attribute in forward.attributes}
            made = emit(self.name + "Grad", *(named[each.name] for each in operands), outputs=len(floats), **attributes)
            found = dict(zip(floats, made if len(floats) > 1 else [made], strict=True))
            return _unpacked([found.get(each) for each in forward.inputs])

        backward = replace(
            forward,
            op_type=forward.op_type + "Grad",
            doc=f"The gradient of {self.name}",
            inputs=operands,
            outputs=[replace(each, name="the gradient of " + each.name, is_optional=True) for each in floats],
            function=compute,
            shape=lambda named: _unpacked([named[each.name] or () for each in floats]),
        )
        self._register(replace(forward, rule=rule), backward)
        return function

    def _offered(self) -> list[str]:
        op = self._definition
        names = [each.name for each in (*op.inputs, *op.outputs)] + [attribute.name for attribute in op.attributes]
        return names + ["d" + output.name for output in op.outputs if output.is_float]

    def _register(self, *definitions: _Definition) -> None:
        """A pack hides an earlier one of its name."""
        _native.register_ops(f"python:{self.name}", list(definitions))


def _unpacked(results: Sequence[Any]) -> Any:
    """As a function returns them."""
    return results[0] if len(results) == 1 else results


def op(
    name: str,
    *,
    outputs: Sequence[str] = ("y",),
    shape: Function | None = None,
    types: Mapping[str, DTypeLike] | None = None,
) -> Callable[[Function], Op]:
    """Makes a NumPy function an op, such as "com.acme.Cube", for the sessions that are made afterwards.

    Its positional parameters are the inputs, and its keyword-only ones the attributes. Operands share one float type,
    but for those in `types`. `shape` gives the outputs' shapes from those of the inputs that its parameters name; by
    default all have the first input's.
    """
    domain, _, op_type = name.rpartition(".") if isinstance(name, str) else ("", "", "")
    if not domain or not op_type:
        raise Error(f"{name!r} is no name for an op; expected a domain and a type, such as 'com.acme.Cube'")

    def define(function: Function) -> Op:
        names = [outputs] if isinstance(outputs, str) else outputs
        inputs, results, attributes = _read_signature(name, function, names, types or {})
        offered = [each.name for each in inputs] + [attribute.name for attribute in attributes]

        def like_first(named: Mapping[str, Any]) -> Any:
            return _unpacked([named[inputs[0].name]] * len(results))

        infer = _picking(shape, offered) if shape else like_first
        doc = inspect.getdoc(function) or ""
        return Op(
            _Definition(domain, op_type, doc, inputs, results, attributes, _picking(function, offered), infer), function
        )

    return define
