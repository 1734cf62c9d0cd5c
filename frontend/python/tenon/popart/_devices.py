"""Whichever device a program asks for, it gets this machine's CPU."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tenon.popart._enums import DeviceConnectionType, DeviceType

__all__ = ["DeviceInfo", "DeviceManager"]


@dataclasses.dataclass
class DeviceInfo:
    """Reports what was asked for."""

    type: DeviceType
    numIpus: int = 1
    tilesPerIpu: int = 0
    id: int = 0
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    isAttached: bool = True
    version: str = "Tenon"

    @property
    def tilesPerIPU(self) -> int:
        return self.tilesPerIpu

    def attach(self) -> bool:
        self.isAttached = True
        return True

    def tryAttachUntilTimeout(self) -> bool:
        return self.attach()

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> "DeviceInfo":
        return self

    def __exit__(self, *details: object) -> None:
        self.detach()


def _described(type: DeviceType, options: Mapping[str, Any]) -> DeviceInfo:
    return DeviceInfo(type, int(options.get("numIPUs") or 1), int(options.get("tilesPerIPU") or 0))


class DeviceManager:
    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu)

    def createIpuModelDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        return _described(DeviceType.IpuModel, options)

    def createSimDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        return _described(DeviceType.Sim, options)

    def createOfflineIPUDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        return _described(DeviceType.OfflineIpu, options)

    def tryAcquireAvailableDevice(
        self, numIpus: int = 1, tilesPerIpu: int = 0, *more: Any, **others: Any
    ) -> DeviceInfo:
        return DeviceInfo(DeviceType.Ipu, numIpus, tilesPerIpu)

    def tryAcquireDeviceById(self, id: int, *more: Any, **others: Any) -> DeviceInfo:
        return DeviceInfo(DeviceType.Ipu, id=id)

    acquireAvailableDevice = tryAcquireAvailableDevice
    acquireDeviceById = tryAcquireDeviceById

    def enumerateDevices(self, pattern: Any = None, numIpus: int = 1, *more: Any, **others: Any) -> list[DeviceInfo]:
        return [DeviceInfo(DeviceType.Ipu, numIpus, isAttached=False)]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Nothing is ever waited for."""
