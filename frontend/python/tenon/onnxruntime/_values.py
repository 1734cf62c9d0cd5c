"""OrtValue and IOBinding. Every value lies in the host's memory, whichever device it is said to be on."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tenon import _native
from tenon.onnxruntime import _errors

if TYPE_CHECKING:
    from tenon.onnxruntime._session import InferenceSession

ElementType = DTypeLike | int


def _dtype(element_type: ElementType) -> np.dtype[Any]:
    """Of a NumPy type, or of ONNX's number for one."""
    return _native.numpy_type(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def type_name(dtype: np.dtype[Any]) -> str:
    """As in NodeArg.type."""
    name = "string" if dtype.kind in "OUST" else {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    return f"tensor({name.replace('_', '')})"


def _array_at(device_type: str, element_type: ElementType, shape: Sequence[int], address: int) -> NDArray[Any]:
    """The caller's memory, which it keeps alive."""
    if device_type != "cpu":
        raise _errors.NotImplemented(f"a pointer into the memory of {device_type!r} cannot be bound; bind an array")
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or min(shape, default=0) < 0 or (size > 0 and not address):
        raise _errors.InvalidArgument(f"{dtype}{list(shape)} at the address {address} cannot be bound")
    if size == 0:
        return np.empty(shape, dtype)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


class OrtValue:
    """An array, whose memory it shares, or a sequence that a run gave."""

    def __init__(self, value: Any, device_type: str = "cpu") -> None:
        self._value = value
        self._device_type = device_type

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        return cls(
            np.asarray(numpy_obj, order="C") if device_type == "cpu" else np.array(numpy_obj, order="C"), device_type
        )

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> "OrtValue":
        return cls.ortvalue_from_numpy(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        return cls(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> NDArray[Any]:
        if not isinstance(self._value, np.ndarray):
            raise _errors.Fail("the value is not a tensor")
        return self._value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        """With it, a session takes the value as an array of exactly this type."""
        return self.numpy().dtype

    def update_inplace(self, np_arr: NDArray[Any]) -> None:
        array = self.numpy()
        if np_arr.dtype != array.dtype or np_arr.size != array.size:
            given, held = f"{np_arr.dtype}{list(np_arr.shape)}", f"{array.dtype}{list(array.shape)}"
            raise _errors.InvalidArgument(f"{given} does not fit into a value of {held}")
        array[...] = np_arr.reshape(array.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_name(self.dtype)

    def element_type(self) -> int:
        return _native.element_type(self.dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return self._device_type

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False


class IOBinding:
    """The inputs of a run, and the places for its outputs."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | str] = {}  # a place to fill, or the device of a new value
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = OrtValue(np.asarray(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = OrtValue(_array_at(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._targets[name] = device_type
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer of the output {name!r} needs an element_type and a shape")
        else:
            self._targets[name] = OrtValue(_array_at(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [output.numpy().copy() if output.is_tensor() else output._value for output in self._outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Nothing is ever in flight."""

    def synchronize_outputs(self) -> None:
        """Nothing is ever in flight."""

    def _store(self, results: Sequence[Any]) -> None:
        outputs = []
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if isinstance(target, str):
                outputs.append(OrtValue(result, target))
                continue
            if (target.dtype, target.shape()) != (result.dtype, list(result.shape)):
                raise _errors.InvalidArgument(
                    f"the output {name!r} is {result.dtype}{list(result.shape)}, "
                    f"but is bound to {target.dtype}{target.shape()}"
                )
            target.update_inplace(result)
            outputs.append(target)
        self._outputs = outputs
