"""The values of a graph, with which a gradient rule is written. docs/python-ops.md is the manual."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenon import _native


@dataclass(frozen=True)
class Attribute:
    """Of a node, or with its default of a schema."""

    name: str
    type: str
    value: Any
    is_required: bool = False

    @staticmethod
    def of(name: str, value: Any) -> "Attribute":
        """With the type that the value has. A dtype stands for its number in ONNX."""
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            value = _native.element_type(value)
        is_list = isinstance(value, list | tuple)
        items = value if is_list else [value]
        for kind, cast, spelling in (
            (numbers.Integral, int, "int"),
            (numbers.Real, float, "float"),
            (str, str, "string"),
        ):
            if all(isinstance(item, kind) for item in items):
                plain = [cast(item) for item in items]
                return Attribute(name, spelling + "s", plain) if is_list else Attribute(name, spelling, plain[0])
        raise _native.Error(f"the attribute '{name}' is {value!r}; expected a number, a string, or a list of either")


def _operator(op: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        if isinstance(other, numbers.Real) and np.issubdtype(self.dtype, np.integer) and other != int(float(other)):
            raise _native.Error(f"{other} does not fit {self.dtype}, the type of the other operand of {op}")
        operand = np.asarray(other, self.dtype) if isinstance(other, numbers.Real) else other
        result: Value = emit(op, operand, self) if is_reflected else emit(op, self, operand)
        return result

    return apply


class Value:
    """An edge of the graph that a gradient rule adds to. It has no elements: its operators add nodes."""

    __array_ufunc__ = None  # so that `array * value` comes here

    def __init__(self, editor: _native.Editor, number: int) -> None:
        self._editor = editor
        self._number = number

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._editor.dtype(self._number)

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """With None for a size that only the run knows, and None itself if the rank is one."""
        sizes = self._editor.shape(self._number)
        return None if sizes is None else tuple(size if size > _native.UNKNOWN_SIZE else None for size in sizes)

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __neg__(self) -> Any:
        return emit("Neg", self)

    def __eq__(self, other: object) -> Any:
        return _operator("Equal")(self, other)

    def __ne__(self, other: object) -> Any:
        return emit("Not", self == other)

    def __bool__(self) -> bool:
        raise _native.Error("a value of a graph has no elements to test; use tenon.emit('Where', ...)")

    def __array__(self, *_: object, **__: object) -> Any:
        raise _native.Error("a value of a graph is no array; use tenon.emit, or give the gradient with .gradient")


def number_in(editor: _native.Editor, value: Value) -> int:
    if value._editor is not editor:
        raise _native.Error("a value is used outside the gradient rule that it belongs to")
    return value._number


def emit(op: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
    """Inside a gradient rule, adds a node such as "Tanh" or "com.acme.Cube", and returns its output or a tuple of them.

    An input is a Value, None, or a constant. A Python float takes the type of the first float Value.
    """
    values = [operand for operand in inputs if isinstance(operand, Value)]
    if not values:
        raise _native.Error(f"no input of {op} is a value of a gradient rule")
    editor = values[0]._editor
    real = next((value.dtype for value in values if "float" in value.dtype.name), np.dtype(np.float32))

    def number_of(operand: Any) -> int | None:
        if operand is None:
            return None
        if isinstance(operand, Value):
            return number_in(editor, operand)
        array = np.asarray(operand)
        return editor.constant(
            array.astype(real) if array.dtype.kind == "f" and not hasattr(operand, "dtype") else array
        )

    given = [Attribute.of(name, value) for name, value in attributes.items() if value is not None]
    made = [Value(editor, number) for number in editor.emit(op, [number_of(x) for x in inputs], given, outputs)]
    return made[0] if outputs == 1 else tuple(made)
