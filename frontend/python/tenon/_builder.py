"""Makes and edits models with the ops of whatever packs are loaded. docs/builder.md is the manual."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tenon import _native
from tenon._sessions import ModelSource, _load, _names

Group = Literal["all", "consecutive", "orthogonal", "none"]
Retrieval = Literal["one_per_group", "all_reduce_replicas", "all_replicas"]
Operand = str | ArrayLike | None


def _position(argument: str, word: str, choices: Any) -> int:
    words = get_args(choices)
    if word not in words:
        raise _native.Error(f"{argument} is {word!r}, but one of {', '.join(words)} is expected")
    return words.index(word)


def _native_value(value: Any) -> Any:
    if isinstance(value, Builder):
        return value._graph
    if isinstance(value, np.dtype | type):
        return _native.element_type(value)
    if isinstance(value, list | tuple | range):
        return [_native_value(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, bool) else value


def _native_values(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out None. A trailing underscore spells a name that is a keyword, as in `lambda_`."""
    return {name.removesuffix("_"): _native_value(value) for name, value in attributes.items() if value is not None}


class Domain:
    """The ops of one domain, as methods."""

    def __init__(self, builder: "Builder", name: str) -> None:
        self._builder = builder
        self._prefix = f"{name}." if name else ""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(f"there is no method {op_type!r}, and an op's name starts with a capital")
        return functools.partial(self._builder.op, self._prefix + op_type)


class Builder:
    """Adds to one graph of a model: a new one, or a copy of `model`. A session takes it in place of a file.

    Every op is a method, as in `b.Conv(x, w, pads=[1, 1, 1, 1])`. Tensors are named by strings. `opsets` gives the
    version of a domain, "" being ONNX's; the default is the newest. A call that fails leaves the model as it was.
    """

    def __init__(
        self,
        model: ModelSource | None = None,
        *,
        name: str = "",
        opsets: Mapping[str, int] | None = None,
        plugins: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        loaded = None if model is None else _load(model, {})[0]
        folders = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
        self._graph = _native.Builder(loaded, name, dict(opsets or {}), folders)

    def input(
        self,
        name: str = "",
        dtype: DTypeLike | None = None,
        shape: Sequence[int | str | None] | None = None,
        *,
        broadcast: bool = False,
    ) -> str:
        """A free size is a name or None. A subgraph's input may leave out both the type and the shape."""
        if dtype is None and shape is None:
            return self._graph.untyped_input(name)
        if dtype is None or shape is None:
            raise _native.Error(f"the input {name!r} needs both a dtype and a shape")
        return self._graph.input(name, dtype, _native_value(list(shape)), broadcast)

    def weight(
        self,
        name: str,
        data: ArrayLike,
        *,
        feedable: bool = False,
        group: Group = "all",
        group_size: int = 0,
        retrieval: Retrieval = "one_per_group",
    ) -> str:
        """An initializer of the main graph, with a copy of `data`. If `feedable`, a run may override it."""
        group_type, mode = _position("group", group, Group), _position("retrieval", retrieval, Retrieval)
        return self._graph.weight(name, data, feedable, group_type, group_size, mode)

    def constant(self, data: ArrayLike) -> str:
        """A Constant node, which never trains."""
        return self._graph.constant(np.asarray(data))

    def op(
        self,
        type: str,
        /,
        *inputs: Operand,
        name: str = "",
        outputs: int | str | Sequence[str] | None = None,
        **attributes: Any,
    ) -> Any:
        """Checks a node, infers its outputs and adds it. Returns its one output, or else a tuple of them.

        An input is a tensor's name, None for one that is left out, or a constant. `outputs` is their number or their
        names; by default the node has those that the op requires.
        """
        wanted = [outputs] if isinstance(outputs, str) else outputs
        names = self._graph.op(type, inputs, _native_values(attributes), name, wanted, 0)
        return names[0] if len(names) == 1 else tuple(names)

    def custom_op(
        self,
        type: str,
        opset: int,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        *,
        name: str = "",
        outputs: int | Sequence[str] = 1,
    ) -> list[str]:
        """Adds the op "domain.type" at that version of its domain. It is checked only if a pack offers it."""
        values = {key: _native_value(value) for key, value in (attributes or {}).items() if value is not None}
        return self._graph.op(type, tuple(inputs), values, name, outputs, opset)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return Domain(self, "").__getattr__(op_type)

    def domain(self, name: str) -> Domain:
        """For an op whose name ONNX or another domain has too, as in `b.domain("ai.graphcore").LSTM(x, w)`."""
        return Domain(self, name)

    def checkpoint(self, tensor: str) -> str:
        """A copy of a tensor that recomputation keeps."""
        return self._graph.checkpoint(tensor)

    def output(self, tensor: str) -> None:
        self._graph.output(tensor)

    def remove_output(self, tensor: str) -> None:
        self._graph.remove_output(tensor)

    def subgraph(self, name: str = "") -> "Builder":
        """A builder whose graph may read this one's tensors. As an attribute, it stands for the graph as it is then."""
        child = copy.copy(self)
        child._graph = self._graph.subgraph(name)
        return child

    def name_scope(self, name: str) -> AbstractContextManager[None]:
        """Inside the `with` block, new names start with `name/`."""
        return self._graph.name_scope(name)

    def scope_name(self) -> str:
        return self._graph.scope_name()

    def annotations(self, **annotations: Any) -> AbstractContextManager[None]:
        """Inside the `with` block, every new node gets these annotations."""
        return self._graph.annotations(_native_values(annotations))

    def scoped_annotations(self) -> dict[str, Any]:
        return self._graph.scoped_annotations()

    def annotate(self, tensor: str, /, **annotations: Any) -> None:
        """Puts annotations on the node that makes `tensor`."""
        self._graph.annotate(tensor, _native_values(annotations))

    def add_attribute(self, tensor: str, name: str, value: Any) -> None:
        """Gives the node that makes `tensor` an attribute that it lacks."""
        self._graph.set_attribute(tensor, name, _native_value(value), False)

    def set_attribute(self, tensor: str, name: str, value: Any) -> None:
        """Adds or replaces an attribute, and infers the model again."""
        self._graph.set_attribute(tensor, name, _native_value(value), True)

    def remove_attribute(self, tensor: str, name: str) -> None:
        self._graph.remove_attribute(tensor, name)

    def attribute_names(self, tensor: str) -> list[str]:
        return self._graph.attribute_names(tensor)

    def attribute(self, tensor: str, name: str) -> Any:
        return self._graph.attribute(tensor, name)

    def inputs(self) -> list[str]:
        """Those without an initializer."""
        return self._graph.inputs()

    def outputs(self) -> list[str]:
        return self._graph.outputs()

    def weights(self) -> list[str]:
        """All initializers."""
        return self._graph.weights()

    def values(self) -> list[str]:
        """What this graph's nodes compute."""
        return self._graph.values()

    def dtype(self, tensor: str) -> np.dtype[Any] | None:
        """None if the tensor depends on an untyped input or a missing op."""
        return self._graph.dtype(tensor)

    def shape(self, tensor: str) -> list[int | str | None] | None:
        """A free size is its name or None, and the whole is None if the rank is unknown."""
        return self._graph.info(tensor).shape if self._graph.has_rank(tensor) else None

    def data(self, weight: str) -> NDArray[Any]:
        """A copy of an initializer."""
        return self._graph.data(weight)

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Gives initializers other data of the same type and shape."""
        self._graph.set_weights(weights)

    def opsets(self) -> dict[str, int]:
        """The versions of the domains that the model uses."""
        return self._graph.opsets()

    def set_opset(self, domain: str, version: int) -> None:
        """Chooses the version of a domain, until a node uses it."""
        self._graph.set_opset(domain, version)

    def set_name(self, name: str) -> None:
        """Names this graph."""
        self._graph.set_name(name)

    def set_metadata(self, key: str, value: str) -> None:
        self._graph.set_metadata(key, value)

    def metadata(self) -> dict[str, str]:
        return self._graph.metadata()

    def store_externally(self, weights: Sequence[str], location: str | os.PathLike[str]) -> None:
        """Has `save` put these weights in a file, back to back. `location` is relative to the model's folder."""
        self._graph.store_externally(_names(weights), os.fspath(location))

    def model(self) -> _native.Model:
        """The whole model as it is now, as sessions take it."""
        return self._graph.model()

    def to_bytes(self) -> bytes:
        """The binary form, with all weights inside."""
        return self.model().to_bytes()

    def to_text(self) -> str:
        """Protobuf's text format."""
        return self._graph.to_text()

    def save(self, path: str | os.PathLike[str]) -> None:
        """A name that ends in .textproto gets text, and any other the binary form."""
        self._graph.save(path)
