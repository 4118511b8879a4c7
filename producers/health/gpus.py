"""Reads NVIDIA GPUs through NVML, where its library is present."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from laterank.model.frames import HealthSample

# NVML's bits. Idleness and display clocks are left out: neither slows a busy GPU.
_THROTTLE_REASONS = {
    0x02: "application_clocks",
    0x04: "sw_power_cap",
    0x08: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal",
    0x40: "hw_thermal",
    0x80: "hw_power_brake",
}
_Reading = TypeVar("_Reading")


class Utilisation(NamedTuple):
    """Of one GPU over NVML's last sample period, which is a second at most."""

    pids: frozenset[int]
    # The shares of that time in which any kernel ran, and in which the memory was read or written.
    kernel_percent: int
    memory_percent: int


def read_gpus(nvml: Any) -> list[HealthSample]:
    return _read(nvml, _readings)


def read_utilisation(nvml: Any) -> list[Utilisation]:
    return _read(nvml, _utilisation)


def _read(nvml: Any, readings: Callable[[Any], Iterator[_Reading]]) -> list[_Reading]:
    """Holds NVML only while reading: an open client would keep the operator from resetting a GPU."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:  # No driver, or not yet.
        return []
    try:
        return list(readings(nvml))
    finally:
        _query(nvml, nvml.nvmlShutdown)


def _utilisation(nvml: Any) -> Iterator[Utilisation]:
    for index in range(_query(nvml, nvml.nvmlDeviceGetCount) or 0):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            running = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            rates = nvml.nvmlDeviceGetUtilizationRates(gpu)
        except nvml.NVMLError:  # It has fallen off the bus, or is split by MIG.
            continue
        yield Utilisation(frozenset(process.pid for process in running), rates.gpu, rates.memory)


def _readings(nvml: Any) -> Iterator[HealthSample]:
    for index in range(_query(nvml, nvml.nvmlDeviceGetCount) or 0):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            pci = nvml.nvmlDeviceGetPciInfo(gpu)
        except nvml.NVMLError:  # It has fallen off the bus, or a cgroup hides it.
            continue
        device = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        yield HealthSample(device=device, metric="index", value=index)
        for metric, query in _queries(nvml, gpu).items():
            value = _query(nvml, query)
            if isinstance(value, str):
                yield HealthSample(device=device, metric=metric, text=value)
            elif value is not None:
                yield HealthSample(device=device, metric=metric, value=float(value))


def _query(nvml: Any, query: Callable[[], Any]) -> Any:
    try:
        return query()
    except (nvml.NVMLError, AttributeError):  # Each model, driver and pynvml has a different subset.
        return None


def _queries(nvml: Any, gpu: Any) -> dict[str, Callable[[], Any]]:
    def ecc_errors(kind: int) -> Any:
        return nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC)

    def throttle() -> str:
        # Drivers from 535 on have the first name, and older ones only the second.
        bits = _query(nvml, lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu))
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) if bits is None else bits
        return ",".join(name for bit, name in _THROTTLE_REASONS.items() if bits & bit) or "none"

    def temperature_c() -> Any:
        # Older drivers have only the second call, which NVIDIA will remove in CUDA 14.
        degrees = _query(nvml, lambda: nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU))
        return nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU) if degrees is None else degrees

    def pids() -> str:
        running = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        return ",".join(map(str, sorted(process.pid for process in running)))

    return {
        "name": lambda: nvml.nvmlDeviceGetName(gpu),
        "uuid": lambda: nvml.nvmlDeviceGetUUID(gpu),
        "serial": lambda: nvml.nvmlDeviceGetSerial(gpu),
        "driver": nvml.nvmlSystemGetDriverVersion,
        "sm_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "sm_clock_max_mhz": lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "memory_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
        "temperature_c": temperature_c,
        "power_w": lambda: round(nvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
        "power_limit_w": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
        "power_default_limit_w": lambda: nvml.nvmlDeviceGetPowerManagementDefaultLimit(gpu) / 1000,
        "pcie_width": lambda: nvml.nvmlDeviceGetCurrPcieLinkWidth(gpu),
        "pcie_max_width": lambda: nvml.nvmlDeviceGetMaxPcieLinkWidth(gpu),
        "ecc_corrected": lambda: ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "ecc_uncorrected": lambda: ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        "throttle": throttle,
        "pids": pids,
    }
