"""What PopART's two sessions share: a run of many batches, and the host's copy of the weights.

A run has `batchesPerStep` batches, each of `accumulationFactor` micro-batches for each replica, nested in that order.
The replicas take turns in this process.
"""

import copy
import math
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import tenon
from tenon import _native
from tenon._native import Error
from tenon.popart import _options
from tenon.popart._enums import AnchorReturnTypeId, SyntheticDataMode
from tenon.popart._io import Array, DataFlow, IStepIO, PyWeightsIO, checked, writable
from tenon.popart._options import SessionOptions
from tenon.popart._tensors import InputShapeInfo, TensorInfo

Arrays = dict[str, Array]
Model = bytes | str | os.PathLike[str]

GRADIENT_PREFIX = "Gradient___"
_OPS_WITH_EFFECTS = ("Abort", "CopyVarUpdate", "PrintTensor")


def _sources(nodes: Sequence[_native.NodeOutline], ids: Iterable[str]) -> set[str]:
    """These tensors, and all that they or a side effect depend on."""
    needed = set(ids)
    for node in reversed(nodes):
        if node.op in _OPS_WITH_EFFECTS or not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
    return needed


class Session:
    def __init__(
        self,
        model: Model,
        dataFlow: DataFlow,
        shapes: InputShapeInfo | None,
        options: SessionOptions | None,
        loss: str | None,
    ) -> None:
        self.dataFlow = copy.copy(dataFlow)
        self._options = copy.deepcopy(options) if options else SessionOptions()
        self.replicationFactor = _options.replica_count(self._options)
        self.accumulationFactor = _options.accumulation_factor(self._options)
        self._host = tenon.Builder(model)
        self._nodes = _native.nodes_of(self._host.model())
        self._ops = _native.ModelOutline(self._host.model()).ops
        _options.refuse_unsupported(self._options, self._ops)
        self._read_metadata()

        self._shapes = shapes or InputShapeInfo()
        self._inputs = {id: self._input_info(id) for id in self._host.inputs()}
        self._weights = set(self._host.weights())
        self._ids = {*self._inputs, *self._weights, *self._host.values()}
        self._trains = loss is not None
        wanted = [self._source_of(id) for id in [*dataFlow.anchors(), *([loss] if loss else [])]]
        self._needed = _sources(self._nodes, wanted)
        self._anchors = {id: self.getInfo(id) for id in dataFlow.anchors()}
        self._is_prepared = False
        self._is_written = False  # the host's weights, since the last weightsFromHost()
        self._seed = random.getrandbits(63)
        self._random = random.Random(self._seed)

    def _read_metadata(self) -> None:
        metadata = self._host.metadata()
        self._broadcast = {id for id in self._host.inputs() if metadata.get(f"__replicated_stream_mode/{id}") == "0"}
        for id in self._host.weights() if self.replicationFactor > 1 else ():
            if {metadata.get(f"{key}/{id}", "0") for key in ("__comm_group_type", "__variable_settings")} != {"0"}:
                raise Error(f"the VariableSettings of {id!r} are not supported: all replicas share each weight")

    def _inferred(self, id: str) -> TensorInfo | None:
        dtype, shape = self._host.dtype(id), self._host.shape(id)
        sizes = [size for size in shape or () if isinstance(size, int)]
        return TensorInfo(dtype, sizes) if dtype is not None and sizes == shape else None

    def _input_info(self, id: str) -> TensorInfo:
        info = self._shapes.get(id) if self._shapes.has(id) else self._inferred(id)
        if info is None:
            raise Error(f"the input {id!r} has the shape {self._host.shape(id)}; give its sizes in inputShapeInfo")
        return info

    def _source_of(self, id: str) -> str:
        """The model's tensor that `id` is, or is the gradient of."""
        source = id.removeprefix(GRADIENT_PREFIX) if self._trains and id not in self._ids else id
        if source not in self._ids:
            raise Error(f"there is no tensor {id!r}: an anchor is a tensor of the model, or in training its gradient")
        return source

    def _zeros(self, ids: Iterable[str]) -> Arrays:
        return {id: np.zeros(self._inputs[id].shape(), self._inputs[id].dtype) for id in ids}

    def _model_for(self, ids: Sequence[str]) -> tenon.Builder:
        """A copy of the host's model, with these outputs."""
        model = tenon.Builder(self._host)
        for output in model.outputs():
            model.remove_output(output)
        for id in ids:
            model.output(id)
        return model

    def _updated_by_ops(self) -> dict[str, str]:
        """The weights that CopyVarUpdate and BatchNormalization replace, each with the tensor of its next value."""
        aliases = {id: id for id in self._weights}
        updated = {}
        for node in self._nodes:
            if node.op == "Detach" and node.inputs[0] in aliases:
                aliases[node.outputs[0]] = aliases[node.inputs[0]]
            elif node.op == "CopyVarUpdate":
                updated[node.inputs[0]] = node.outputs[0]
            elif node.op == "BatchNormalization" and self._trains:
                updated.update(zip(node.inputs[3:], node.outputs[1:], strict=False))
        return {aliases[id]: next_id for id, next_id in updated.items() if id in aliases}

    def getInfo(self, id: str) -> TensorInfo:
        source = self._source_of(id)
        if info := self._inputs.get(source) or self._inferred(source):
            return info
        return TensorInfo(tenon.InferenceSession(self._model_for([source])).run(None, self._zeros(self._inputs))[0])

    def getAllTensorIds(self) -> set[str]:
        return set(self._ids)

    getTensorIds = getAllTensorIds

    def _outer_sizes(self, id: str) -> list[int]:
        kind = self.dataFlow.art(id)
        if kind.id() in (AnchorReturnTypeId.Final, AnchorReturnTypeId.Sum):
            return [self.replicationFactor]
        return [self.dataFlow.batchesPerStep() // kind.rp(), self.accumulationFactor, self.replicationFactor]

    def initAnchorArrays(self) -> Arrays:
        """Each has the axes [batches, accumulation, replicas] before the tensor's own, but for those of size 1."""
        outer = {id: [size for size in self._outer_sizes(id) if size != 1] for id in self._anchors}
        return {id: np.zeros(outer[id] + info.shape(), info.dtype) for id, info in self._anchors.items()}

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if not self._is_prepared:
            self._prepare()
            self._is_written = False
        self._is_prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._require_prepared("loadEngineAndConnectStreams")

    def _require_prepared(self, method: str) -> None:
        if not self._is_prepared:
            raise Error(f"prepareDevice() must come before {method}()")

    def setRandomSeed(self, seedValue: int) -> None:
        self._seed = int(seedValue)
        self._random.seed(self._seed)

    def getRandomSeed(self) -> int:
        return self._seed

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        self._require_prepared("run")
        batches, replicas = self.dataFlow.batchesPerStep(), self.replicationFactor
        readers = {id: self._reader(stepio, id) for id in self._inputs if id in self._needed}
        unused = self._zeros(self._inputs.keys() - readers.keys())
        anchors = self._anchors if self._options.syntheticDataMode == SyntheticDataMode.Off else {}
        writers = {id: stepio._writer(id, info, math.prod(self._outer_sizes(id))) for id, info in anchors.items()}
        sums: dict[str, list[Any]] = {id: [0] * replicas for id in writers}
        for batch in range(batches):
            results = self._run_batch(self._feeds(readers, unused))
            for id, write in writers.items():
                kind = self.dataFlow.art(id)
                values = [result[id] for result in results]
                if kind.id() == AnchorReturnTypeId.Sum:
                    sums[id] = [sum(values[r::replicas], start) for r, start in enumerate(sums[id])]
                if kind.id() in (AnchorReturnTypeId.Sum, AnchorReturnTypeId.Final):
                    last = sums[id] if kind.id() == AnchorReturnTypeId.Sum else values[-replicas:]
                    values = last if batch == batches - 1 else []
                for value in values if (batch + 1) % kind.rp() == 0 else ():
                    write(value)

    def _reader(self, stepio: IStepIO, id: str) -> Callable[[], Array]:
        info, mode = self._inputs[id], self._options.syntheticDataMode
        if mode != SyntheticDataMode.Off:
            generator = np.random.default_rng(self._seed)
            draw = generator.normal if mode == SyntheticDataMode.RandomNormal else generator.uniform
            is_random = mode != SyntheticDataMode.Zeros and info.dtype.kind == "f"  # an index must stay in range
            data = draw(size=info.shape()).astype(info.dtype) if is_random else self._zeros([id])[id]
            return lambda: data
        if not stepio._offers(id):
            raise Error(f"the PyStepIO has no array for the input {id!r}")
        copies = 1 if id in self._broadcast else self.replicationFactor
        return stepio._reader(id, info, self.dataFlow.batchesPerStep() * self.accumulationFactor * copies)

    def _feeds(self, readers: Mapping[str, Callable[[], Array]], unused: Arrays) -> list[Arrays]:
        """The micro-batches of one batch."""
        feeds = []
        for _ in range(self.accumulationFactor):
            shared = {**unused, **{id: read() for id, read in readers.items() if id in self._broadcast}}
            for _ in range(self.replicationFactor):
                feeds.append({**shared, **{id: read() for id, read in readers.items() if id not in self._broadcast}})
        return feeds

    def writeWeights(self, weights: PyWeightsIO) -> None:
        """Changes the host's copy, which weightsFromHost() puts to use."""
        self._write({id: checked(id, array, self._weight_info(id))[0, ...] for id, array in weights._weights.items()})

    def readWeights(self, weights: PyWeightsIO) -> None:
        """Reads the host's copy, which weightsToHost() brings up to date."""
        for id, array in weights._weights.items():
            writable(id, array, self._weight_info(id))[0] = self._host.data(id)

    def resetHostWeights(
        self, modelProtoOrFilename: Model, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        other = tenon.Builder(modelProtoOrFilename)
        ids = [
            id
            for id in other.weights()
            if id in self._weights or not ignoreWeightsInModelWithoutCorrespondingHostWeight
        ]
        self._write({id: other.data(id) for id in ids})

    def _weight_info(self, id: str) -> TensorInfo:
        if id not in self._weights:
            raise Error(f"the model has no weight {id!r}")
        return self.getInfo(id)

    def _write(self, weights: Arrays) -> None:
        if self._options.constantWeights and not self._trains:
            raise Error("the weights of an InferenceSession can change only if constantWeights is False")
        self._host.set_weights(weights)
        self._is_written = True

    def weightsFromHost(self) -> None:
        self._require_prepared("weightsFromHost")
        self._load_weights()
        self._is_written = False

    def weightsToHost(self) -> None:
        self._require_prepared("weightsToHost")
        self._host.set_weights(self._changed_weights())

    def modelToHost(self, fn: str | os.PathLike[str]) -> None:
        """Saves the model as it was given, with the current weights."""
        if self._is_prepared:
            self.weightsToHost()
        self._host.save(fn)

    def _prepare(self) -> None:
        raise NotImplementedError

    def _run_batch(self, feeds: Sequence[Arrays]) -> list[Arrays]:
        """The anchors of each micro-batch."""
        raise NotImplementedError

    def _load_weights(self) -> None:
        raise NotImplementedError

    def _changed_weights(self) -> Arrays:
        """The current values of those that a run can change."""
        raise NotImplementedError
