"""PopART's InferenceSession."""

from collections.abc import Sequence

import tenon
from tenon.popart import _options
from tenon.popart._devices import DeviceInfo
from tenon.popart._io import DataFlow
from tenon.popart._options import Patterns, SessionOptions
from tenon.popart._session import Arrays, Model, Session
from tenon.popart._tensors import InputShapeInfo


class InferenceSession(Session):
    def __init__(
        self,
        fnModel: Model,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo | None,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, inputShapeInfo, userOptions, None)
        self._updates = self._updated_by_ops()
        self._outputs = list(dict.fromkeys([*self._anchors, *self._updates.values()]))
        if not self._outputs and not self._needed and "ai.graphcore.Abort" not in self._ops:
            raise tenon.Error("the session computes nothing, since its DataFlow has no anchors")
        if self._updates and self.replicationFactor > 1:
            raise tenon.Error("replicatedGraphCount is not supported with CopyVarUpdate in an InferenceSession")
        self._compile(self._model_for(self._outputs))

    def _compile(self, model: tenon.Builder) -> None:
        seed = self._random.getrandbits(63)
        self._engine = tenon.InferenceSession(model, seed=seed, **_options.engine_keywords(self._options))
        self._model = model
        self._updated: Arrays = {}

    def setRandomSeed(self, seedValue: int) -> None:
        super().setRandomSeed(seedValue)
        if any(op.startswith(("Random", "Multinomial", "Bernoulli", "Dropout")) for op in self._ops):
            self._model.set_weights(self._updated)
            self._compile(self._model)

    def _prepare(self) -> None:
        self._load_weights()

    def _run_batch(self, feeds: Sequence[Arrays]) -> list[Arrays]:
        results = [dict(zip(self._outputs, self._engine.run(None, feed), strict=True)) for feed in feeds]
        for result in results:
            self._updated = {id: result[next_id] for id, next_id in self._updates.items()}
            result.update(self._updated)
        return results

    def _load_weights(self) -> None:
        if self._is_written or self._updated:
            self._compile(self._model_for(self._outputs))

    def _changed_weights(self) -> Arrays:
        return {
            id: self._model.data(id) for id in (self._weights if self._is_written else self._updates)
        } | self._updated
