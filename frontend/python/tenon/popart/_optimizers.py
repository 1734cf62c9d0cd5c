"""PopART's optimizers, as settings of the graphcore pack's popart_sgd, popart_adam and popart_adaptive."""

import dataclasses
import glob
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from tenon._native import Error
from tenon.popart._enums import AdamMode, AdaptiveMode, WeightDecayMode

__all__ = ["SGD", "Adam", "Adaptive", "ClipNormSettings", "ConstSGD", "Optimizer", "OptimizerValue"]


class OptimizerValue:
    def __init__(self, val: float = 0.0, isConst: bool = True) -> None:
        self._pair = (float(val), bool(isConst))

    def val(self) -> float:
        return self._pair[0]

    def isConst(self) -> bool:
        return self._pair[1]


Values = Mapping[str, OptimizerValue | tuple[float, bool]]


@dataclasses.dataclass
class OptimizerValueMap:
    """One hyperparameter: its default, and the values of particular weights."""

    default: OptimizerValue
    specific: dict[str, OptimizerValue] = dataclasses.field(default_factory=dict)

    def getDefault(self) -> OptimizerValue:
        return self.default

    def get(self, id: str) -> OptimizerValue:
        return self.specific.get(id, self.default)


@dataclasses.dataclass
class ClipNormSettings:
    """None stands for all weights."""

    weightIds: Sequence[str] | None
    maxNorm: float

    @classmethod
    def clipWeights(cls, weightIds: Sequence[str], maxNorm: float) -> "ClipNormSettings":
        return cls(weightIds, maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> "ClipNormSettings":
        return cls(None, maxNorm)


def _read(values: Values, known: Sequence[str]) -> Iterator[tuple[str, OptimizerValue]]:
    for key, value in values.items():
        if key not in known:
            raise Error(f"the optimizer has no value {key!r}; it has {', '.join(known)}")
        if not isinstance(value, OptimizerValue | tuple | list):
            raise Error(f"{key} is {value!r}, but a pair (value, is constant) is expected")
        yield key, value if isinstance(value, OptimizerValue) else OptimizerValue(*value)


class Optimizer:
    """Each value is a pair: the number, and whether it stays the same for the whole session."""

    # Each hyperparameter's key in Tenon and its default. One with no key only rescales what an IPU stores.
    _PARAMETERS: ClassVar[dict[str, tuple[str, float]]] = {}

    def __init__(self, values: Values, clipping: Sequence[ClipNormSettings], **fixed: Any) -> None:
        self._fixed = fixed
        self._clipping = list(clipping)
        self._loss_scaling = OptimizerValue(1.0)
        self._maps = {name: OptimizerValueMap(OptimizerValue(each[1])) for name, each in self._PARAMETERS.items()}
        names = {name if name == "nesterov" else f"default{name[0].upper()}{name[1:]}": name for name in self._maps}
        for key, value in _read(values, [*names, "lossScaling"]):
            if key == "lossScaling":
                self._loss_scaling = value
            else:
                self._maps[names[key]].default = value
        if not self.getLossScalingVal() > 0:
            raise Error(f"lossScaling is {self.getLossScalingVal()}, but must be positive")

    def insertSpecific(self, id: str, values: Values) -> None:
        """Gives one weight values of its own."""
        given = dict(_read(values, list(self._maps)))
        for name, each in self._maps.items():
            each.specific[id] = given.get(name, each.default)

    def getLossScalingVal(self) -> float:
        return self._loss_scaling.val()

    def learningRates(self) -> OptimizerValueMap:
        return self._maps["learningRate"]

    def weightDecays(self) -> OptimizerValueMap:
        return self._maps["weightDecay"]

    def _group(self, weight: str) -> dict[str, float]:
        keys = {name: key for name, (key, _) in self._PARAMETERS.items() if key}
        group = {key: self._maps[name].get(weight).val() for name, key in keys.items()}
        if "momentum" in group:
            group["keeps_velocity"] = int(not self._maps["momentum"].get(weight).isConst())
        if "nesterov" in group:
            group["nesterov"] = int(group["nesterov"] != 0)
        return group

    def _settings(self, gradient_scale: float) -> dict[str, Any]:
        """The key `optimizer` of a TrainingSession."""
        groups = {glob.escape(weight): self._group(weight) for weight in self.learningRates().specific}
        return {**self._fixed, **self._group(""), "gradient_scale": gradient_scale, "groups": groups or None}

    def _clip_norm(self, weights: Sequence[str]) -> float | None:
        if not self._clipping:
            return None
        first = self._clipping[0]
        if len(self._clipping) > 1 or not (first.weightIds is None or set(first.weightIds) >= set(weights)):
            raise Error("clip_norm_settings is supported only with one group that has all the weights")
        return first.maxNorm

    def _check_replaces(self, earlier: "Optimizer") -> None:
        if (self._fixed, self._clipping) != (earlier._fixed, earlier._clipping):
            raise Error("the new optimizer must have the kind, the modes and the clipping of the session's")
        pairs = [("lossScaling", earlier._loss_scaling, self._loss_scaling)]
        for name, old in earlier._maps.items():
            new = self._maps[name]
            pairs += [(name, old.get(weight), new.get(weight)) for weight in {"", *old.specific, *new.specific}]
        for name, before, after in pairs:
            if before.isConst() and before.val() != after.val():
                raise Error(f"{name} cannot change from {before.val()} to {after.val()}: it was declared constant")


class SGD(Optimizer):
    _PARAMETERS = {
        "learningRate": ("lr", 0.1),
        "weightDecay": ("weight_decay", 0.0),
        "momentum": ("momentum", 0.0),
        "dampening": ("dampening", 0.0),
        "velocityScaling": ("", 1.0),
        "nesterov": ("nesterov", 0.0),
    }

    def __init__(
        self,
        pyd: Values,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: Any = None,
        accumType: Any = None,
        accl1Type: Any = None,
        debugContext: Any = "",
    ) -> None:
        super().__init__(pyd, clip_norm_settings, type="popart_sgd")

    def momentums(self) -> OptimizerValueMap:
        return self._maps["momentum"]

    def dampenings(self) -> OptimizerValueMap:
        return self._maps["dampening"]

    def velocityScalings(self) -> OptimizerValueMap:
        return self._maps["velocityScaling"]

    def nesterov(self) -> OptimizerValueMap:
        return self._maps["nesterov"]


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    _PARAMETERS = {
        "learningRate": ("lr", 0.1),
        "weightDecay": ("weight_decay", 0.0),
        "beta1": ("beta1", 0.9),
        "beta2": ("beta2", 0.999),
        "eps": ("eps", 1e-6),
        "maxWeightNorm": ("max_weight_norm", 10.0),
    }

    def __init__(
        self,
        values: Values,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: Any = None,
        accl1_type: Any = None,
        accl2_type: Any = None,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: Any = "",
    ) -> None:
        decoupled = int(weight_decay_mode == WeightDecayMode.Decay)
        super().__init__(
            values, clip_norm_settings, type="popart_adam", mode=mode.name, decoupled_weight_decay=decoupled
        )

    def beta1s(self) -> OptimizerValueMap:
        return self._maps["beta1"]

    def beta2s(self) -> OptimizerValueMap:
        return self._maps["beta2"]

    def epss(self) -> OptimizerValueMap:
        return self._maps["eps"]

    def maxWeightNorms(self) -> OptimizerValueMap:
        return self._maps["maxWeightNorm"]


class Adaptive(Optimizer):
    _PARAMETERS = {
        "learningRate": ("lr", 0.01),
        "weightDecay": ("weight_decay", 0.0),
        "alpha": ("alpha", 0.99),
        "momentum": ("momentum", 0.0),
        "eps": ("eps", 1e-6),
    }

    def __init__(
        self,
        values: Values,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: Any = None,
        accl1_type: Any = None,
        accl2_type: Any = None,
        accl3_type: Any = None,
        rmsprop_tf_variant: bool = False,
        debugContext: Any = "",
    ) -> None:
        if rmsprop_tf_variant and "RMSProp" not in mode.name:
            raise Error(f"rmsprop_tf_variant is for RMSProp, but the mode is {mode.name}")
        super().__init__(
            values,
            (),
            type="popart_adaptive",
            mode=mode.name,
            decoupled_weight_decay=int(weight_decay_mode == WeightDecayMode.Decay),
            tf_variant=int(rmsprop_tf_variant),
        )

    def alphas(self) -> OptimizerValueMap:
        return self._maps["alpha"]

    def momentums(self) -> OptimizerValueMap:
        return self._maps["momentum"]

    def epss(self) -> OptimizerValueMap:
        return self._maps["eps"]
