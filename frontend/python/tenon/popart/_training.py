"""PopART's TrainingSession."""

import copy
from collections.abc import Sequence
from typing import Any

import tenon
from tenon._native import Error
from tenon.popart import _options
from tenon.popart._devices import DeviceInfo
from tenon.popart._enums import RecomputationType, ReductionType
from tenon.popart._io import DataFlow
from tenon.popart._optimizers import Optimizer
from tenon.popart._options import Patterns, SessionOptions
from tenon.popart._session import Arrays, Model, Session
from tenon.popart._tensors import InputShapeInfo


class TrainingSession(Session):
    def __init__(
        self,
        fnModel: Model,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo | None,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        super().__init__(fnModel, dataFlow, inputShapeInfo, userOptions, loss)
        if self.getInfo(loss).nelms() != 1:
            raise Error(f"the loss {loss!r} has the shape {self.getInfo(loss).shape()}, but must be a scalar")
        self._gradients = {id: f"{self._source_of(id)}.grad" for id in self._anchors if id not in self._ids}
        if self._gradients and self._options.automaticLossScalingSettings.enabled:
            raise Error("automaticLossScalingSettings is not supported with a gradient as an anchor")
        self._anchored_weights = sorted(self._weights & self._anchors.keys())
        self._fetch = {id: self._gradients.get(id, id) for id in self._anchors if id not in self._weights}
        self._statistics = sorted(self._updated_by_ops())
        floats = [id for id in sorted(self._weights) if "float" in self.getInfo(id).dtype.name]
        self._trained = [id for id in floats if id in self._needed and id not in self._statistics]
        self._changing = sorted({*floats, *self._statistics})
        self._optimizer = copy.deepcopy(optimizer)
        self._loss = loss
        self._compile()

    def _sums(self) -> bool:
        return bool(self._options.accumulationAndReplicationReductionType == ReductionType.Sum)

    def _gradient_scale(self) -> int:
        """Tenon takes the mean of the micro-batches' gradients."""
        return self.accumulationFactor * self.replicationFactor if self._sums() else 1

    def _compile(self) -> None:
        keywords: dict[str, Any] = _options.engine_keywords(self._options)
        if limit := self._optimizer._clip_norm(self._trained):
            keywords["clip_grad_norm"] = limit / self._gradient_scale()
        if self._options.autoRecomputation != RecomputationType.NoRecompute:
            keywords["recompute"] = "auto"
        if self._trained:
            keywords["trainable"] = self._trained
        optimizer = self._optimizer._settings(self._gradient_scale())
        self._engine = tenon.TrainingSession(
            self._model_for([self._loss]),
            loss={"output": self._loss},
            optimizer=optimizer,
            tie_weights=False,
            **keywords,
        )
        self._updates_weights = bool(self._trained or self._statistics)
        self._has_run = False

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Changes the values that were not declared constant, and keeps the optimizer's state."""
        optimizer._check_replaces(self._optimizer)
        self._engine.set_optimizer(optimizer._settings(self._gradient_scale()))
        self._optimizer = copy.deepcopy(optimizer)

    def _prepare(self) -> None:
        self._load_weights()

    def _current(self, ids: Sequence[str]) -> Arrays:
        return dict(zip(ids, self._engine.run(ids, {}), strict=True)) if ids else {}

    def _run_batch(self, feeds: Sequence[Arrays]) -> list[Arrays]:
        self._has_run = True
        results = []
        for i, feed in enumerate(feeds):
            # Each replica has running statistics of its own, and only those of the first are ever read.
            kept = self._current(self._statistics) if i % self.replicationFactor != 0 else {}
            results.append(self._anchors_of(self._pass(feed, is_last=i == len(feeds) - 1)))
            if kept:
                self._engine.set_weights(kept)
        weights = self._current(self._anchored_weights)
        return [result | weights for result in results]

    def _pass(self, feed: Arrays, is_last: bool) -> Arrays:
        self._engine.set_seed(self._random.getrandbits(63))
        fetch = list(self._fetch.values())
        if self._updates_weights:
            try:
                return (self._engine.step if is_last else self._engine.accumulate)(feed, fetch)[1]
            except Error as error:
                if "there is nothing to train" not in str(error):
                    raise
                self._updates_weights = False
        return self._engine.dry_step(feed, fetch)[1]

    def _anchors_of(self, fetched: Arrays) -> Arrays:
        """PopART's backward pass starts from the loss scale, which a mean divides by the number of replicas."""
        scale = self._optimizer.getLossScalingVal() / (1 if self._sums() else self.replicationFactor)
        is_scaled = self._gradients.keys() if scale != 1 else ()
        return {id: fetched[name] * scale if id in is_scaled else fetched[name] for id, name in self._fetch.items()}

    def _load_weights(self) -> None:
        if self._is_written or self._has_run:
            self._engine.set_weights({id: self._host.data(id) for id in self._changing})
        self._has_run = False

    def _changed_weights(self) -> Arrays:
        return {id: array.astype(self.getInfo(id).dtype) for id, array in self._current(self._changing).items()}
