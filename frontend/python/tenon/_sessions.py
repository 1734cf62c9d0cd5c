"""Turns Python's ways to give a model and its settings into the native module's."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from tenon import _native


class Serializable(Protocol):
    """An onnx.ModelProto."""

    def SerializeToString(self) -> bytes: ...


@runtime_checkable
class Buildable(Protocol):
    """A tenon.Builder."""

    def model(self) -> _native.Model: ...


ModelSource = str | os.PathLike[str] | bytes | Serializable | Buildable | _native.Model
Provider = str | tuple[str, Mapping[str, Any]]
FilePath = str | os.PathLike[str]
Arrays = Mapping[str, ArrayLike]
Data = Arrays | Iterable[Arrays | Sequence[ArrayLike]] | FilePath | Sequence[FilePath]
Callback = Callable[[dict[str, float]], object]

_LOOP_KEYS = {
    *("data", "batch_size", "shuffle", "drop_last", "batch_axis", "output"),
    *("arrays", "delimiter", "decimal", "bucket", "tensorboard"),
    *("schedule", "epochs", "steps", "accumulate", "validate_every", "checkpoint", "best", "early_stopping"),
}


def _as_text(value: Any) -> Any:
    """A setting as a session file would have it: text, in lists and dicts."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_as_text(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return None if value is None else str(value)


def _is_setting(data: object) -> bool:
    """Whether data is given as in a session file: by its files, or as a share."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike | float)


def _calling(callbacks: Sequence[Callback]) -> Callable[[str], bool]:
    def on_record(line: str) -> bool:
        answers = [callback(json.loads(line)) for callback in callbacks]
        return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)

    return on_record


def _read(model: ModelSource, settings: _native.Settings) -> _native.Model:
    if isinstance(model, str | os.PathLike):
        return settings.load(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return _native.Model.from_bytes(bytes(model))
    if isinstance(model, _native.Model):
        return model
    if isinstance(model, Buildable):
        return model.model()
    if hasattr(model, "SerializeToString"):
        return _native.Model.from_bytes(model.SerializeToString())
    raise _native.Error(f"the model is a {type(model).__name__}; expected a path, bytes or a ModelProto")


def _load(model: ModelSource, keywords: Mapping[str, Any]) -> tuple[_native.Model, _native.Settings]:
    if isinstance(model, str | os.PathLike) and _native.is_session_file(model):
        settings = _native.Settings.read(model, _as_text(keywords))
        return settings.load_model(), settings
    settings = _native.Settings().with_keywords(_as_text(keywords))
    return settings.adapted(_read(model, settings)), settings


def _with_provider(settings: _native.Settings, providers: Sequence[Provider]) -> _native.Settings:
    """Takes the first provider whose device is present; as in onnxruntime, the CPU comes last if it is not listed."""
    for provider in providers:
        name, options = (provider, {}) if isinstance(provider, str) else provider
        device = name.removesuffix("ExecutionProvider").lower()
        chosen = settings.with_keywords(
            {"device": f"{device}:{options['device_id']}" if "device_id" in options and device != "cpu" else device}
        )
        try:
            chosen.check_device()
        except _native.Error as error:
            warnings.warn(f"{name} is not available: {error}", stacklevel=3)
            continue
        if unknown := sorted(set(options) - {"device_id"}):
            warnings.warn(f"the options {unknown} of {name} have no effect", stacklevel=3)
        return chosen
    return settings.with_keywords({"device": "cpu"})


class InferenceSession(_native.InferenceSession):
    """Runs a model: a path, bytes, a ModelProto or a session file.

    Keyword arguments are the session file's keys. `fetch` names inner values, which follow the model's outputs, and
    `providers` chooses the device by onnxruntime's names.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        providers: Sequence[Provider] | None = None,
        fetch: Sequence[str] = (),
        **keywords: Any,
    ) -> None:
        loaded, settings = _load(model, keywords)
        if providers and "device" not in keywords:
            settings = _with_provider(settings, providers)
        super().__init__(loaded, settings, _names(fetch))
        self._device = settings.device

    def with_state(self, pairs: Mapping[str, str] | None = None) -> _native.StatefulSession:
        """A series of calls in which each input of `pairs` takes what its output gave in the call before.

        A `*` in both names stands for the same text. The default is the key `state`. Any number share the weights.
        """
        return self._with_state(_as_text(pairs))

    def get_providers(self) -> list[str]:
        """The devices in use, by onnxruntime's names."""
        devices = dict.fromkeys([self._device.partition(":")[0], "cpu"])
        return [f"{device.upper()}ExecutionProvider" for device in devices]


class TrainingSession(_native.TrainingSession):
    """Trains a model: a path, bytes, a ModelProto or a session file.

    Keyword arguments are the session file's keys, of the top level and under `train` and `data`.
    """

    def __init__(self, model: ModelSource, **keywords: Any) -> None:
        loaded, self._settings = _load(model, keywords)
        super().__init__(loaded, self._settings)

    def fit(
        self,
        train: Data | None = None,
        validation: Data | float | None = None,
        *,
        resume: bool = False,
        progress: bool = True,
        callbacks: Callback | Iterable[Callback] = (),
        **keywords: Any,
    ) -> list[dict[str, float]]:
        """Runs the loop of `tenon train`, and returns what it logged.

        The data is a mapping of arrays, an iterable of batches such as a DataLoader, or files; by default those that
        `data` names. `validation` may also be a share. Each callback is given each record, and ends the run by
        returning True. Keyword arguments are the keys that drive the loop, such as `batch_size`, `epochs` and `output`.
        """
        settings = self._loop_settings(keywords)
        if _is_setting(train):
            settings, train = settings.with_keywords({"data.train": _as_text(train)}), None
        if _is_setting(validation):
            settings, validation = settings.with_keywords({"validation": _as_text(validation)}), None
        listeners = [callbacks] if callable(callbacks) else list(callbacks)
        records = self._fit(settings, train, validation, resume, progress, _calling(listeners) if listeners else None)
        return [json.loads(record) for record in records]

    def evaluate(self, arrays: Data | None = None, **keywords: Any) -> dict[str, float]:
        """`val_loss` and each metric over data such as `fit` takes; by default over the validation files."""
        settings = self._loop_settings(keywords)
        if _is_setting(arrays):
            settings, arrays = settings.with_keywords({"validation": _as_text(arrays)}), None
        return self._evaluate(settings, arrays)

    def set_optimizer(self, optimizer: str | Mapping[str, Any]) -> None:
        """Replaces the key `optimizer` for the coming steps, and keeps the optimizer's state."""
        self._set_optimizer(_native.Settings().with_keywords({"optimizer": _as_text(optimizer)}))

    def _loop_settings(self, keywords: Mapping[str, Any]) -> _native.Settings:
        settings = self._settings.with_keywords(_as_text(keywords))
        if fixed := sorted(keywords.keys() - _LOOP_KEYS):
            raise _native.Error(f"{', '.join(fixed)} can only be set when the session is made")
        return settings


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def grad(model: ModelSource, of: Sequence[str], wrt: Sequence[str], **keywords: Any) -> bytes:
    """The forward and backward graph, with an input `Y.grad` for each of `of` and an output `X.grad` for each `wrt`."""
    loaded, settings = _load(model, keywords)
    return _native.grad(loaded, _names(of), _names(wrt), settings).to_bytes()
