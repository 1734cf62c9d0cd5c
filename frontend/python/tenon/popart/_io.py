"""What a run returns, and the arrays that it reads and fills."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon._native import Error
from tenon.popart._enums import AnchorReturnTypeId
from tenon.popart._tensors import TensorInfo

__all__ = ["AnchorReturnType", "DataFlow", "IStepIO", "PyStepIO", "PyStepIOCallback", "PyWeightsIO"]

Array = NDArray[Any]


class AnchorReturnType:
    """Which batches' values come back: "All", "Final", "Sum", or "EveryN" with a period."""

    def __init__(self, anchorReturnTypeString: str, returnPeriod: Any = None, *more: Any, **others: Any) -> None:
        kinds = {kind.name.lower(): kind for kind in AnchorReturnTypeId}
        if anchorReturnTypeString.lower() not in kinds:
            raise Error(f"there is no anchor return type {anchorReturnTypeString!r}; use All, Final, Sum or EveryN")
        self._id = kinds[anchorReturnTypeString.lower()]
        has_period = returnPeriod is not None and not hasattr(returnPeriod, "name")  # or else it is a TileSet
        if has_period != (self._id == AnchorReturnTypeId.EveryN) or (has_period and returnPeriod < 1):
            raise Error("EveryN needs a positive return period, and the other anchor return types take none")
        self._period = int(returnPeriod) if has_period else 1

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        return self._period


class DataFlow:
    """The number of batches in a run, and the anchors: a list, or a dict with the return type of each."""

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType | str] | Sequence[str] = (),
        anchorReturnType: AnchorReturnType | str = "All",
        *,
        anchorIds: Sequence[str] = (),
    ) -> None:
        given = anchorTensors or anchorIds
        kinds = given if isinstance(given, Mapping) else dict.fromkeys(given, anchorReturnType)
        self._anchors = {id: AnchorReturnType(kind) if isinstance(kind, str) else kind for id, kind in kinds.items()}
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        if batchesPerStep < 1:
            raise Error(f"batchesPerStep is {batchesPerStep}, but must be at least 1")
        for id, kind in self._anchors.items():
            if batchesPerStep % kind.rp() != 0:
                raise Error(f"the return period {kind.rp()} of {id!r} does not divide batchesPerStep, {batchesPerStep}")
        self._batches = int(batchesPerStep)

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return sorted(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        if not self.isAnchored(id):
            raise Error(f"{id!r} is not an anchor")
        return self._anchors[id]


def checked(id: str, array: Array, info: TensorInfo, count: int = 1) -> Array:
    """The array as `count` tensors. Its own shape does not matter, and int64 may stand for int32 as on an IPU."""
    if array.dtype == np.int64 and info.dtype == np.int32:
        if not np.array_equal(narrow := array.astype(np.int32), array):
            raise Error(f"{id!r} is int32, but is given larger numbers")
        array = narrow
    if array.dtype != info.dtype or array.size != count * info.nelms():
        expected = f"{info.dtype}{info.shape()}" if count == 1 else f"{count} times {info.dtype}{info.shape()}"
        raise Error(f"the array for {id!r} is {array.dtype}{list(array.shape)}, but {expected} is expected")
    return array.reshape([count, *info.shape()])


def writable(id: str, array: Array, info: TensorInfo, count: int = 1) -> Array:
    """The same for an array to fill, whose memory the result must share."""
    if array.dtype != info.dtype or not (array.flags.c_contiguous and array.flags.writeable):
        raise Error(f"the array for {id!r} must be contiguous, writable and of the type {info.dtype}")
    return checked(id, array, info, count)


class IStepIO:
    """A run asks for a reader of each input and a writer of each anchor, and calls each `count` times."""

    def _offers(self, id: str) -> bool:
        raise NotImplementedError

    def _reader(self, id: str, info: TensorInfo, count: int) -> Callable[[], Array]:
        raise NotImplementedError

    def _writer(self, id: str, info: TensorInfo, count: int) -> Callable[[Array], None]:
        raise NotImplementedError


class PyStepIO(IStepIO):
    def __init__(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self._inputs = dict(inputs)
        self._outputs = dict(outputs)
        self._checks_sizes = True

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Without them an input may have any number of batches, which are read in a cycle."""
        self._checks_sizes = enable

    def _offers(self, id: str) -> bool:
        return id in self._inputs

    def _reader(self, id: str, info: TensorInfo, count: int) -> Callable[[], Array]:
        array = np.asarray(self._inputs[id])
        held = count if self._checks_sizes else max(math.ceil(array.size / max(info.nelms(), 1)), 1)
        batches = checked(id, array, info, held)
        return (batches[i % held, ...] for i in range(count)).__next__

    def _writer(self, id: str, info: TensorInfo, count: int) -> Callable[[Array], None]:
        if id not in self._outputs:
            raise Error(f"the PyStepIO has no array for the anchor {id!r}")
        places, positions = writable(id, self._outputs[id], info, count), iter(range(count))
        return lambda value: places.__setitem__(next(positions), value)


class PyStepIOCallback(IStepIO):
    """Gets each micro-batch of an input, and each place for an anchor, from a function."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], Array],
        input_complete_callback: Callable[[str], None],
        output_callback: Callable[[str], Array],
        output_complete_callback: Callable[[str], None],
    ) -> None:
        self._input, self._input_done = input_callback, input_complete_callback
        self._output, self._output_done = output_callback, output_complete_callback

    def _offers(self, id: str) -> bool:
        return True

    def _reader(self, id: str, info: TensorInfo, count: int) -> Callable[[], Array]:
        def read() -> Array:
            batch = checked(id, np.array(self._input(id, False)), info)[0, ...]
            self._input_done(id)
            return batch

        return read

    def _writer(self, id: str, info: TensorInfo, count: int) -> Callable[[Array], None]:
        def write(value: Array) -> None:
            writable(id, self._output(id), info)[0] = value
            self._output_done(id)

        return write


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = dict(weights)
