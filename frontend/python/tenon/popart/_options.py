"""SessionOptions and Patterns. Most options tune an IPU or its compiler, and are only kept."""

import copy
from collections.abc import Sequence, Set
from typing import Any, ClassVar

from tenon._native import Error
from tenon.popart import _enums as enums

__all__ = [
    "AccumulateOuterFragmentSettings",
    "AutodiffSettings",
    "AutomaticLossScalingSettings",
    "BatchSerializationSettings",
    "ExecutionPhaseSettings",
    "ExperimentalSettings",
    "Patterns",
    "ReplicatedCollectivesSettings",
    "SessionOptions",
    "TensorLocation",
    "TensorLocationSettings",
]


class _Settings:
    """A record with the fields and defaults of `_FIELDS`, and no others."""

    _FIELDS: ClassVar[dict[str, Any]] = {}

    def __init__(self, *values: Any, **named: Any) -> None:
        given = dict(zip(self._FIELDS, values, strict=False))
        for name, value in {**copy.deepcopy(self._FIELDS), **given, **named}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name if name in self._FIELDS else self.__getattr__(name), value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no option {name!r}")


def _each(names: str, default: Any) -> dict[str, Any]:
    return {name: copy.copy(default) for name in names.split()}


class TensorLocation(_Settings):
    _FIELDS = {
        "storage": enums.TensorStorage.OnChip,
        **_each("loadTileSet storageTileSet", enums.TileSet.Compute),
        "replicatedTensorSharding": enums.ReplicatedTensorSharding.Off,
        "shardingDomain": None,
    }


class TensorLocationSettings(_Settings):
    _FIELDS = {"location": TensorLocation(), "minElementsForOffChip": 2, "minElementsForReplicatedTensorSharding": 8192}


class AccumulateOuterFragmentSettings(_Settings):
    _FIELDS = {"schedule": enums.AccumulateOuterFragmentSchedule.Serial, "excludedVirtualGraphs": []}


class AutodiffSettings(_Settings):
    _FIELDS = {"stitchStrategy": enums.AutodiffStitchStrategy.RecomputeAllNonInputs}


class AutomaticLossScalingSettings(_Settings):
    _FIELDS = {
        "enabled": False,
        "toTrackTensors": None,
        "binEdgeLocation": 0.125,
        "thresholdUpperCountProportion": 1e-7,
        "updatePeriod": 1,
        "gradientTensorTrackingMethod": enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors,
    }


class BatchSerializationSettings(_Settings):
    _FIELDS = {
        "factor": 0,
        **_each("concatOnVirtualGraphChange concatOnExecutionPhaseChange concatOnPipelineStageChange", True),
        "transformContext": enums.BatchSerializationTransformContext.Fwd,
        "method": enums.BatchSerializationMethod.UnrollDynamic,
        "batchSchedule": enums.BatchSerializationBatchSchedule.Isomorphic,
    }


class ExecutionPhaseSettings(_Settings):
    _FIELDS = {
        "phases": 1,
        "stages": 2,
        **_each("weightIOSchedule activationIOSchedule", enums.ExecutionPhaseIOSchedule.Preload),
        "optimizerStateIOSchedule": enums.ExecutionPhaseIOSchedule.OnDemand,
        "accumulatorIOSchedule": enums.ExecutionPhaseIOSchedule.Preload,
        **_each("schedule optimizerSchedule", enums.ExecutionPhaseSchedule.Interleaving),
    }


class ExperimentalSettings(_Settings):
    _FIELDS = {"customTransformApplierSettings": {}, "createHostTransferableTensorWithOffset": False}


class ReplicatedCollectivesSettings(_Settings):
    _FIELDS = _each(
        """prepareScheduleForMergingCollectives mergeAllReduceCollectives mergeReduceScatterCollectives
        mergeAllGatherCollectives""",
        False,
    )


# A session reads these: it acts on them, or refuses them.
_READ = {
    "enableGradientAccumulation": False,
    "accumulationFactor": 1,
    "enableReplicatedGraphs": False,
    "replicatedGraphCount": 1,
    "accumulationAndReplicationReductionType": enums.ReductionType.Sum,
    "autoRecomputation": enums.RecomputationType.NoRecompute,
    "constantWeights": True,
    "syntheticDataMode": enums.SyntheticDataMode.Off,
    "lstmOptions": {},
    "enableDistributedReplicatedGraphs": False,
    "groupNormStridedChannelGrouping": False,
    "automaticLossScalingSettings": AutomaticLossScalingSettings(),
    "batchSerializationSettings": BatchSerializationSettings(),
}

_KEPT = {
    **_each(
        """aliasZeroCopy createImplicitPipeliningFwdOnlyProgram decomposeGradSum disableGradAccumulationTensorStreams
        disableOptimizerStateTensorStreams dotOpNames enableEfficientOverlapIOTopoCons enableEngineCaching
        enableExplicitMainLoops enableFloatingPointChecks enableInplaceAmbiguityChecking enableLoadAndOffloadRNGState
        enableNonStableSoftmax enablePipelining enableStableNorm enableStochasticRounding ensureFp32LossScaleTensor
        explicitRecomputation exportPoplarComputationGraph exportPoplarVertexGraph groupHostSync
        instrumentWithHardwareCycleCounter opxAliasChecking opxModifyChecking rearrangeStreamsOnHost
        scheduleNonWeightUpdateGradientConsumersEarly stashAllTensorsInferencePipeline useHostCopyOps
        useLoopCandidateCreator""",
        False,
    ),
    **_each(
        """compileEngine delayVarUpdates enableConstantFoldingOfMultipleConsumers enableFullyConnectedPass
        enableMergeExchange enableOutlining enableOutliningCopyCostPruning enablePrefetchDatastreams
        enableSupportedDataTypeCasting enableVariablesCaching rearrangeAnchorsOnHost separateCallOpPdfs
        strictOpVersions throwIfLog2ScaleTensorNotInRange""",
        True,
    ),
    **_each(
        """bufferingDepthMap convolutionOptions engineOptions gclOptions matmulOptions prefetchBufferingDepthMap
        reportOptions tensorLocationSettingsOverride""",
        {},
    ),
    **_each(
        """customCodeletCompileFlags logDir partialsTypeMatMuls serializedPoprithmsAnnealGraphsDir
        serializedPoprithmsShiftGraphsDir""",
        "",
    ),
    **_each(
        """accumulatorTensorLocationSettings activationTensorLocationSettings optimizerStateTensorLocationSettings
        weightTensorLocationSettings""",
        TensorLocationSettings(),
    ),
    **_each("customCodelets updatableBuffers updatableNamedBuffers virtualGraphSplitRatios", []),
    **_each("dotChecks hardwareInstrumentations", set()),
    **_each("firstDotOp globalReplicaOffset numIOTiles", 0),
    **_each("defaultBufferingDepth defaultPrefetchBufferingDepth globalReplicationFactor outlineThreshold", 1),
    **_each("finalDotOp outlineSequenceBreakCost", 10_000),
    **_each("swapLimitScheduler timeLimitScheduler", 10**9),
    "accumulateOuterFragmentSettings": AccumulateOuterFragmentSettings(),
    "autodiffSettings": AutodiffSettings(),
    "cachePath": "session_cache",
    "executionPhaseSettings": ExecutionPhaseSettings(),
    "experimentalSettings": ExperimentalSettings(),
    "kahnTieBreaker": "greedy",
    "meanAccumulationAndReplicationReductionStrategy": enums.MeanReductionStrategy.Post,
    "mergeVarUpdate": enums.MergeVarUpdateType.Off,
    "mergeVarUpdateMemThreshold": 1_000_000,
    "replicatedCollectivesSettings": ReplicatedCollectivesSettings(),
    "subgraphCopyingStrategy": enums.SubgraphCopyingStrategy.OnEnterAndExit,
    "transitiveClosureOptimizationThreshold": 100_000,
    "virtualGraphMode": enums.VirtualGraphMode.Off,
}


class SessionOptions(_Settings):
    _FIELDS = {**_READ, **_KEPT}

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def getGlobalReplicationFactor(self) -> int:
        return replica_count(self)


def replica_count(options: SessionOptions) -> int:
    return int(options.replicatedGraphCount) if options.enableReplicatedGraphs else 1


def accumulation_factor(options: SessionOptions) -> int:
    if options.accumulationFactor != 1 and not options.enableGradientAccumulation:
        raise Error(f"accumulationFactor is {options.accumulationFactor}, but enableGradientAccumulation is off")
    return int(options.accumulationFactor)


def refuse_unsupported(options: SessionOptions, ops: Set[str]) -> None:
    """Names an option that would change the results of a model with these ops, and that has no counterpart here."""
    op_types = {op.rpartition(".")[2] for op in ops}
    collectives = sorted(op for op in op_types if op.startswith("Replicated"))
    if min(replica_count(options), accumulation_factor(options)) < 1:
        raise Error("replicatedGraphCount and accumulationFactor must be at least 1")
    if options.accumulationAndReplicationReductionType == enums.ReductionType.NoReduction:
        raise Error("accumulationAndReplicationReductionType must be Sum or Mean")
    if options.enableDistributedReplicatedGraphs:
        raise Error("enableDistributedReplicatedGraphs is not supported; tenon.TrainingSession trains across processes")
    if collectives and replica_count(options) > 1:
        raise Error(f"replicatedGraphCount is not supported with {collectives[0]}, since the replicas run in turn")
    if options.groupNormStridedChannelGrouping and "GroupNormalization" in op_types:
        raise Error("groupNormStridedChannelGrouping is not supported: a group is a run of consecutive channels")
    if options.batchSerializationSettings.factor > 1 and "BatchNormalization" in op_types:
        raise Error("batchSerializationSettings.factor is not supported with BatchNormalization")


def engine_keywords(options: SessionOptions) -> dict[str, Any]:
    modes = {"none": "none", "cellAndTanh": "cell_and_tanh", "full": "full"}
    mode = options.lstmOptions.get("recomputationMode")
    return {"options": {"rnn": {"recompute": modes.get(mode, mode)}}} if mode else {}


class Patterns:
    """Remembers which of PopART's rewrites are wanted. Tenon applies its own, which keep the results."""

    def __init__(self, patterns: enums.PatternsLevel | Sequence[str] = enums.PatternsLevel.Default) -> None:
        is_level = isinstance(patterns, enums.PatternsLevel)
        self._others = is_level and patterns in (enums.PatternsLevel.Default, enums.PatternsLevel.All)
        if not isinstance(patterns, enums.PatternsLevel):
            vars(self).update(dict.fromkeys(patterns, True))

    def __getattr__(self, name: str) -> bool:
        if not name[:1].isupper():
            raise AttributeError(f"Patterns has no attribute {name!r}")
        return self._others

    def isPatternEnabled(self, name: str) -> bool:
        return bool(getattr(self, name))

    def enablePattern(self, name: str, enable: bool) -> "Patterns":
        setattr(self, name, enable)
        return self

    def enableRuntimeAsserts(self, enable: bool) -> "Patterns":
        return self
