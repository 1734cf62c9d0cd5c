"""onnxruntime's InferenceSession, over Tenon's."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenon import _builder, _native, _sessions
from tenon._sessions import Provider
from tenon.onnxruntime import _errors, _process
from tenon.onnxruntime._options import RunOptions, SessionOptions
from tenon.onnxruntime._values import IOBinding, OrtValue, type_name

Names = Sequence[str] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None


def _read(source: str | os.PathLike[str] | bytes) -> _native.Model:
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"the model is a {type(source).__name__}; expected a path or bytes")
    try:
        return _native.Model.from_bytes(source) if isinstance(source, bytes) else _native.Model.load(source)
    except _native.Error as error:
        exists = isinstance(source, bytes) or os.path.exists(source)
        raise (_errors.InvalidProtobuf if exists else _errors.NoSuchFile)(str(error)) from None


def _paired(providers: Sequence[Provider] | None, options: ProviderOptions) -> dict[str, dict[str, Any]]:
    """Each provider's options. The default is the CPU."""
    listed = [providers] if isinstance(providers, str) else providers or []
    if options is None:
        pairs = [(each, {}) if isinstance(each, str) else each for each in listed]
    elif len(options) == len(listed) and all(isinstance(each, str) for each in listed):
        pairs = list(zip(map(str, listed), options, strict=True))
    else:
        raise ValueError("provider_options needs an entry for each of providers, which must then be names")
    return {name: dict(given) for name, given in pairs}


def _fits(value: Any, wanted: _native.NodeArg) -> bool:
    if not wanted.type.startswith("tensor"):
        return True
    try:
        array = np.asarray(value)
    except ValueError:
        return False
    if hasattr(value, "dtype") and type_name(array.dtype) != wanted.type:
        return False
    sizes = zip(array.shape, wanted.shape, strict=False)
    has_rank = not wanted.shape or array.ndim == len(wanted.shape)
    return has_rank and all(size == fixed for size, fixed in sizes if isinstance(fixed, int))


class InferenceSession:
    """Runs a model, given as a path or as bytes. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        """`kwargs`, such as `disabled_optimizers`, concern ONNX Runtime's own optimizer."""
        self._source = path_or_bytes
        self._model_path = None if isinstance(path_or_bytes, bytes) else path_or_bytes
        self._sess_options = sess_options or SessionOptions()
        if self._sess_options.enable_profiling:
            warnings.warn("enable_profiling has no effect; `tenon bench --profile` gives a profile", stacklevel=2)
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: ProviderOptions = None
    ) -> None:
        """Compiles the model for the first of these whose device is present."""
        options, paired = self._sess_options, _paired(providers, provider_options)
        devices = [(name, {key: given[key] for key in given.keys() & {"device_id"}}) for name, given in paired.items()]
        model = _read(self._source)
        try:
            if options._initializers:
                builder = _builder.Builder(model)
                builder.set_weights({name: value.numpy() for name, value in options._initializers.items()})
                model = builder.model()
            threads = {"threads": options.intra_op_num_threads} if options.intra_op_num_threads > 0 else {}
            self._session = _sessions.InferenceSession(
                model, providers=devices, fetch=(), seed=_process.session_seed(), **threads
            )
            if options.optimized_model_filepath:
                model.save(options.optimized_model_filepath)
        except _native.Error as error:
            raise _errors.Fail(str(error)) from None
        self._metadata = _native.ModelOutline(model)
        self._provider_options = paired

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or for None all of them."""
        try:
            return self._session.run(output_names, input_feed, run_options)
        except _native.Error as error:
            raise self._kind_of_failure(output_names, input_feed)(str(error)) from None

    def _kind_of_failure(self, output_names: Names, feed: Mapping[str, Any]) -> type[Exception]:
        if not isinstance(feed, Mapping) or isinstance(output_names, str):
            return TypeError
        if any(each.name not in feed and not each.type.startswith("optional") for each in self.get_inputs()):
            return ValueError
        inputs = {each.name: each for each in self.get_inputs() + self.get_overridable_initializers()}
        has_outputs = {each.name for each in self.get_outputs()}.issuperset(output_names or ())
        has_inputs = all(name in inputs and _fits(value, inputs[name]) for name, value in feed.items())
        return _errors.Fail if has_outputs and has_inputs else _errors.InvalidArgument

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        feed = {name: value._value for name, value in input_dict_ort_values.items()}
        return [OrtValue(result) for result in self.run(output_names, feed, run_options)]

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`. No error is ""."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except (_native.Error, TypeError, ValueError) as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._targets:
            raise _errors.InvalidArgument("no output is bound")
        feed = {name: value._value for name, value in iobinding._inputs.items()}
        iobinding._store(self.run(list(iobinding._targets), feed, run_options))

    def get_inputs(self) -> list[_native.NodeArg]:
        return self._session.get_inputs()

    def get_outputs(self) -> list[_native.NodeArg]:
        return self._session.get_outputs()

    def get_overridable_initializers(self) -> list[_native.NodeArg]:
        return self._session.get_overridable_initializers()

    def get_modelmeta(self) -> _native.ModelOutline:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._session.get_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        options: dict[str, dict[str, str]] = {"CPUExecutionProvider": {}}
        for name in self.get_providers()[:-1]:
            given = {"device_id": 0, **self._provider_options.get(name, {})}
            options[name] = {key: str(value) for key, value in given.items()}
        return options

    def end_profiling(self) -> str:
        """The name of the profile's file, which is "" since none is written."""
        return ""

    def enable_fallback(self) -> None:
        """Has no effect: an op that a device lacks always runs on the CPU."""

    def disable_fallback(self) -> None:
        """Has no effect either."""
