"""A stand-in for the part of NVML that gives utilisation. No GPU is read."""

from types import SimpleNamespace

import pynvml

WORKING, SPINNING, IDLE, UNSUPPORTED = (100, 40), (100, 0), (0, 0), (None, None)


class Nvml:
    NVMLError = pynvml.NVMLError

    def __init__(self, gpus):
        """Each GPU is its processes' pids, and the percentages for kernels and for memory."""
        self._gpus = gpus

    def nvmlInit(self):
        pass

    nvmlShutdown = nvmlInit

    def nvmlDeviceGetCount(self):
        return len(self._gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self._gpus[index]

    def nvmlDeviceGetComputeRunningProcesses(self, gpu):
        return [SimpleNamespace(pid=pid) for pid in gpu[0]]

    def nvmlDeviceGetUtilizationRates(self, gpu):
        if gpu[1] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.c_nvmlUtilization_t(gpu=gpu[1], memory=gpu[2])
