"""Asks NVML whether the card is shared or throttled. It never changes a setting."""

from contextlib import suppress

import pynvml
import torch

from profiler.measure.environment import device_uuid

_THROTTLES = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "its power limit",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "its power supply",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwSlowdown: "a hardware slowdown",
    pynvml.nvmlClocksEventReasonApplicationsClocksSetting: "a clock setting",
}
_BUSY_PERCENT = 10


class GpuHealth:
    """Watches one card. If this process has not used it so far, any load on it is another's."""

    def __init__(self, device: torch.device, unused_so_far: bool = True) -> None:
        self.driver: str | None = None
        self._handle = None
        self._busy_before = 0
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self.driver = pynvml.nvmlSystemGetDriverVersion()
            # CUDA_VISIBLE_DEVICES renumbers the cards for torch but not for NVML, hence the UUID.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(device_uuid(device))
            # A container hides other containers' processes, but not the load that they cause.
            if unused_so_far:
                self._busy_before = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu

    def warnings(self) -> list[str]:
        """Lists reasons to doubt a timing. Call it straight after timing, before clocks recover."""
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                return [*self._throttled(), *self._shared()]
        return ["Whether the GPU is shared or throttled is unknown: NVML did not answer."]

    def had_busy_neighbour(self, since: float) -> bool | None:
        """Returns whether another process has used the card since this Unix time, if NVML knows.

        A process that only holds memory, such as an idle notebook, does not count.
        """
        if self._handle is None:
            return None
        if self._busy_before >= _BUSY_PERCENT:
            return True
        with suppress(pynvml.NVMLError):
            if len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) < 2:
                return False
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, int(since * 1e6))
            return len({sample.pid for sample in samples if sample.smUtil}) > 1
        return None

    def _throttled(self) -> list[str]:
        reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        clock = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        top = pynvml.nvmlDeviceGetMaxClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        causes = dict.fromkeys(cause for bit, cause in _THROTTLES.items() if reasons & bit)
        if not causes or clock >= top:
            return []
        return [
            f"The GPU's clock was held to {clock} of {top} MHz by {' and '.join(causes)}. "
            "Compare only with runs at a similar clock."
        ]

    def _shared(self) -> list[str]:
        # Processes are counted, since their ids are different numbers inside a container.
        if len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) > 1:
            cause = "Another process is using the GPU"
        elif self._busy_before >= _BUSY_PERCENT:
            cause = f"Another process kept the GPU {self._busy_before}% busy as this run began"
        else:
            return []
        return [f"{cause}, so times may be too high. See nvidia-smi, and run on an idle card."]
