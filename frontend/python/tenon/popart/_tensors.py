"""What a program says about a tensor: its type, and how replicas share it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon._native import Error
from tenon.popart._enums import CommGroupType, DataType, ReplicatedStreamMode, VariableRetrievalMode

__all__ = ["CommGroup", "InputSettings", "InputShapeInfo", "TensorInfo", "VariableSettings", "getTensorInfo"]

_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64"}


def to_dtype(given: Any) -> np.dtype[Any]:
    """Of a DataType, its name, or a NumPy type."""
    name = given.name if isinstance(given, DataType) else given
    try:
        return np.dtype(_RENAMED.get(name, name.lower()) if isinstance(name, str) else name)
    except TypeError:
        raise Error(f"the data type {name!r} is not supported") from None


class TensorInfo:
    """An element type and a shape, given as two arguments or as an array."""

    def __init__(self, dataType: Any, shape: Sequence[int] | None = None) -> None:
        if shape is None and not isinstance(dataType, np.ndarray | np.generic):
            raise TypeError("a TensorInfo is made of a type and a shape, or of an array")
        self.dtype = dataType.dtype if shape is None else to_dtype(dataType)
        self._shape = [int(size) for size in (dataType.shape if shape is None else shape)]

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        return {ours: theirs for theirs, ours in _RENAMED.items()}.get(self.dtype.name, self.dtype.name.upper())

    def data_type_lcase(self) -> str:
        return str(self.dtype.name)

    def dataType(self) -> DataType:
        return DataType[self.data_type()]

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * int(self.dtype.itemsize)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and (self.dtype, self._shape) == (other.dtype, other._shape)

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self._shape})"


def getTensorInfo(array: NDArray[Any]) -> TensorInfo:
    return TensorInfo(array)


class InputShapeInfo:
    """The shapes of inputs whose sizes the model leaves free."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        self._infos[id] = info

    def has(self, id: str) -> bool:
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        if not self.has(id):
            raise Error(f"the InputShapeInfo has no tensor {id!r}")
        return self._infos[id]


class InputSettings:
    """Of its arguments, only a ReplicatedStreamMode matters."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        modes = [each for each in (*arguments, *keywords.values()) if isinstance(each, ReplicatedStreamMode)]
        self._mode = modes[0] if modes else ReplicatedStreamMode.Replicate

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._mode


class CommGroup:
    def __init__(self, type: CommGroupType = CommGroupType.All, replicaGroupSize: int = 0) -> None:
        self.type = type
        self.replicaGroupSize = replicaGroupSize


class VariableSettings:
    """Takes a CommGroup, a VariableRetrievalMode, or both."""

    def __init__(self, *arguments: CommGroup | VariableRetrievalMode) -> None:
        self._group = CommGroup()
        self._mode = VariableRetrievalMode.OnePerGroup
        for argument in arguments:
            if isinstance(argument, CommGroup):
                self._group = argument
            elif isinstance(argument, VariableRetrievalMode):
                self._mode = argument
            else:
                raise Error(f"VariableSettings takes a CommGroup and a VariableRetrievalMode, but not {argument!r}")

    def getSharedVariableDomain(self) -> CommGroup:
        return self._group

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self._mode
