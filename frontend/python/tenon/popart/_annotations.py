"""The Builder's methods for the attributes of nodes that exist, and for annotations."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tenon
from tenon._native import Error
from tenon.popart._enums import RecomputeType
from tenon.popart._options import TensorLocation

Node = str | Collection[str]  # one of its outputs, or all of them
Scope = AbstractContextManager[None]


def _output(node: Node) -> str:
    if not node:
        raise Error("a node is named by its outputs, but none is given")
    return node if isinstance(node, str) else next(iter(node))


class Annotating:
    _graph: tenon.Builder

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Node) -> None:
        self._graph.add_attribute(_output(nodeOutputNames), attributeName, attributeValue)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Node) -> None:
        self._graph.remove_attribute(_output(nodeOutputNames), attributeName)

    def getAllNodeAttributeNames(self, nodeOutputNames: Node) -> list[str]:
        return self._graph.attribute_names(_output(nodeOutputNames))

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Node) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def _attribute(self, name: str, node: Node, kind: type, is_list: bool = False) -> Any:
        value = self._graph.attribute(_output(node), name)
        if isinstance(value, list) != is_list or not all(isinstance(x, kind) for x in (value if is_list else [value])):
            raise Error(f"the attribute {name!r} is {value!r}, which is no {'list of ' * is_list}{kind.__name__}")
        return value

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Node) -> int:
        return int(self._attribute(attributeName, nodeOutputNames, int))

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Node) -> float:
        return float(self._attribute(attributeName, nodeOutputNames, float))

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Node) -> str:
        return str(self._attribute(attributeName, nodeOutputNames, str))

    def getInt64VectorNodeAttribute(self, attributeName: str, nodeOutputNames: Node) -> list[int]:
        return list(self._attribute(attributeName, nodeOutputNames, int, True))

    def getFloatVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Node) -> list[float]:
        return list(self._attribute(attributeName, nodeOutputNames, float, True))

    def getStringVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Node) -> list[str]:
        return list(self._attribute(attributeName, nodeOutputNames, str, True))

    def _annotate(self, node: Node, **annotations: Any) -> None:
        self._graph.annotate(_output(node), **annotations)

    def _on_node_or_scope(self, annotation: str, first: Any, value: Any) -> Any:
        """(node, value) annotates a node, and (value) gives a scope for `with`."""
        if isinstance(first, Collection):
            return self._annotate(first, **{annotation: value})
        return self._graph.annotations(**{annotation: value if first is None else first})

    def virtualGraph(self, nodeOutputNames: Node | int | None = None, value: int = 0) -> Any:
        return self._on_node_or_scope("virtual_graph", nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Node | int | None = None, value: int = 0) -> Any:
        return self._on_node_or_scope("pipeline_stage", nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Node | int | None = None, value: int = 0) -> Any:
        return self._on_node_or_scope("execution_phase", nodeOutputNames, value)

    def recomputeOutput(
        self, nodeOutputNames: Node | RecomputeType | None = None, value: RecomputeType = RecomputeType.Undefined
    ) -> Any:
        return self._on_node_or_scope("recompute", nodeOutputNames, value)

    def outputTensorLocation(
        self, nodeOutputNames: Node | TensorLocation | None = None, value: TensorLocation | None = None
    ) -> Any:
        if isinstance(nodeOutputNames, TensorLocation):
            nodeOutputNames, value = None, nodeOutputNames
        place = value or TensorLocation()
        fields = [place.storage, place.loadTileSet, place.storageTileSet, place.replicatedTensorSharding]
        numbers = [field if isinstance(field, int) else 0 for field in fields]
        return self._on_node_or_scope("output_tensor_location", nodeOutputNames, numbers)

    def schedulePriority(self, value: float) -> Scope:
        return self._graph.annotations(schedule_priority=float(value))

    def commGroup(self, type: int = 0, groupSize: int = 0) -> Scope:
        return self._graph.annotations(comm_group=[int(type), groupSize])

    def outlineAttributes(self, attributes: Mapping[str, str]) -> Scope:
        return self._graph.annotations(outline=[word for pair in attributes.items() for word in pair])

    def _is_scoped(self, attribute: str) -> bool:
        return attribute in self._graph.scoped_annotations()

    def _scoped(self, attribute: str) -> int:
        if not self._is_scoped(attribute):
            raise Error(f"no open scope sets {attribute}")
        return int(self._graph.scoped_annotations()[attribute])

    def hasVirtualGraph(self) -> bool:
        return self._is_scoped("__ipu_number")

    def hasPipelineStage(self) -> bool:
        return self._is_scoped("__pipeline_stage")

    def hasExecutionPhase(self) -> bool:
        return self._is_scoped("__execution_phase")

    def getVirtualGraph(self, nodeOutputNames: Node | None = None) -> int:
        if nodeOutputNames is None:
            return self._scoped("__ipu_number")
        return self.getInt64NodeAttribute("__ipu_number", nodeOutputNames)

    def getPipelineStage(self) -> int:
        return self._scoped("__pipeline_stage")

    def getExecutionPhase(self) -> int:
        return self._scoped("__execution_phase")

    def recomputeOutputInBackwardPass(
        self, nodeOutputName: Node, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        self._annotate(nodeOutputName, recompute=value)

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Node) -> bool:
        return bool(self.getInt64NodeAttribute("__recompute_output_in_backward_pass", nodeOutputName))

    def excludePatterns(self, nodeOutputName: Node, patternNames: Sequence[str]) -> None:
        self._annotate(nodeOutputName, exclude_patterns=list(patternNames))

    def setPartialsType(self, nodeOutputName: Node, partialsType: str) -> None:
        self._annotate(nodeOutputName, partials_type=partialsType)

    def getPartialsType(self, nodeOutputName: Node) -> str:
        is_set = self.nodeHasAttribute("__partials_type", nodeOutputName)
        return self.getStringNodeAttribute("__partials_type", nodeOutputName) if is_set else "FLOAT"

    def setAvailableMemoryProportion(self, nodeOutputName: Node, availableMemoryProportion: float) -> None:
        self._annotate(nodeOutputName, available_memory=float(availableMemoryProportion))

    def setEnableConvDithering(self, nodeOutputName: Node, enableConvDithering: int) -> None:
        self._annotate(nodeOutputName, conv_dithering=enableConvDithering)

    def setSerializeMatMul(
        self, nodeOutputName: Node, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        self._annotate(
            nodeOutputName,
            serialize_matmul_mode=mode,
            serialize_matmul_factor=factor,
            serialize_matmul_precision=keep_precision,
        )

    def setInplacePreferences(self, nodeOutputName: Node, prefs: Mapping[str, float]) -> None:
        priorities = [float(priority) for priority in prefs.values()]
        self._annotate(nodeOutputName, inplace_op_names=list(prefs), inplace_op_priorities=priorities)
