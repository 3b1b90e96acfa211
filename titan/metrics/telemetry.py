"""Reads an NVIDIA GPU's clocks, temperature, power, energy and ECC errors through NVML."""

from collections.abc import Callable
from typing import Any

import torch

from titan.metrics.pcie_link import TRANSFER_RATES, PcieLink


class NoTelemetry(Exception):
    """NVML cannot be read. The message says why."""


class Telemetry:
    """Reads one GPU. A figure that it does not support is None. Any other driver error raises `NoTelemetry`."""

    def __init__(self, uuid: str) -> None:
        try:
            import pynvml
        except ImportError as error:
            raise NoTelemetry("nvidia-ml-py is not installed; run `pip install nvidia-ml-py`") from error
        self._nvml, self._uuid = pynvml, uuid
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise NoTelemetry(
                f"NVML does not start ({error}); it comes with NVIDIA's driver, and a container needs `utility` in "
                "NVIDIA_DRIVER_CAPABILITIES"
            ) from error
        try:
            self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError as error:
            raise NoTelemetry(f"NVML does not show {uuid} ({error}); use a whole card, not a MIG slice") from error

    def read(self) -> dict[str, Any]:
        """`energy_j` and the ECC errors count from when the driver was loaded. `clock_events` is NVML's bit mask."""
        nvml, gpu = self._nvml, self._nvml.NVML_TEMPERATURE_GPU
        corrected, uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return {
            "sm_clock_mhz": self._ask(["ClockInfo"], nvml.NVML_CLOCK_SM),
            "temperature_c": self._ask(["TemperatureV", "Temperature"], gpu),
            "power_w": _from_milli(self._ask(["PowerUsage"])),
            "energy_j": self.energy_j(),
            "clock_events": self._ask(["CurrentClocksEventReasons", "CurrentClocksThrottleReasons"]),
            "ecc_corrected": self._ask(["TotalEccErrors"], corrected, nvml.NVML_VOLATILE_ECC),
            "ecc_uncorrected": self._ask(["TotalEccErrors"], uncorrected, nvml.NVML_VOLATILE_ECC),
        }

    def energy_j(self) -> float | None:
        return _from_milli(self._ask(["TotalEnergyConsumption"]))

    def identity(self) -> dict[str, Any]:
        pci = self._ask(["PciInfo"])
        return {
            "uuid": self._uuid,
            "serial": self._ask(["Serial"]),
            "pci_bus_id": None if pci is None else pci.busId,
            "power_limit_w": _from_milli(self._ask(["EnforcedPowerLimit"])),
            "max_sm_clock_mhz": self._ask(["MaxClockInfo"], self._nvml.NVML_CLOCK_SM),
        }

    def pcie_link(self) -> PcieLink | None:
        """Returns the GPU's own link, at its current speed."""
        generation, width = self._ask(["CurrPcieLinkGeneration"]), self._ask(["CurrPcieLinkWidth"])
        return PcieLink(generation, width) if generation in TRANSFER_RATES and width else None

    def _ask(self, names: list[str], *args: int) -> Any:
        """Runs a query.

        `names` are its names, newest first: old drivers lack the new ones, and NVIDIA retires the old.
        """
        nvml = self._nvml
        absent = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND, nvml.NVML_ERROR_NO_PERMISSION)
        for name in names:
            query: Callable[..., Any] | None = getattr(nvml, f"nvmlDeviceGet{name}", None)
            try:
                if query is not None:
                    return query(self._card, *args)
            except nvml.NVMLError as error:
                if error.value not in absent:
                    raise NoTelemetry(
                        f"{self._uuid} answers nvmlDeviceGet{name} with '{error}'; look for Xid errors in `dmesg`"
                    ) from error
        return None


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000


def open_telemetry(device: torch.device) -> Telemetry:
    """Finds the card by its UUID, since NVML's numbers follow neither CUDA's order nor CUDA_VISIBLE_DEVICES."""
    if device.type != "cuda":
        raise NoTelemetry("the device is a CPU, and only NVIDIA GPUs are read")
    if torch.version.hip:
        raise NoTelemetry("this is a ROCm build of torch, and only NVIDIA GPUs are read")
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return Telemetry(f"GPU-{uuid.removeprefix('GPU-')}")
