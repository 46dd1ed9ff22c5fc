"""Runs a program under Nsight Compute, and reads the hardware counters of some of its launches."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from profiler.explain.attribution.counted_launches import Work, pair_counters
from profiler.explain.kernels.counters import Counters, metric_names, parse_counters
from profiler.explain.kernels.names import function_name
from profiler.trace.events import DeviceEvent


class NoCounters(Exception):
    """The counters cannot be read. The message says why, and what to do."""


def collect_counters(
    program: Sequence[str],
    job: bytes,
    launches: Sequence[DeviceEvent],
    compute_major: int,
    timeout_s: float,
    card_name: str = "",
) -> dict[Work, Counters]:
    """Counts these launches. `program` takes a file that holds `job`, and makes one call."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (ncu := shutil.which("ncu") or shutil.which("ncu", path=toolkit)):
        raise NoCounters("Nsight Compute is not installed. Install it, and put `ncu` on the path.")
    functions = "|".join(sorted({re.escape(function_name(event.name)) for event in launches}))
    with tempfile.TemporaryDirectory() as scratch:
        log, job_file = Path(scratch, "counters.csv"), Path(scratch, "job.json")
        log.touch()
        job_file.write_bytes(job)
        options = {
            "--log-file": log,
            "--profile-from-start": "off",
            "--clock-control": "none",  # By default, it would change the card's clocks.
            "--metrics": ",".join(metric_names(compute_major)),
            "--kernel-name": f"regex:(^|[^A-Za-z0-9_])({functions})$",
            "--launch-count": len(launches),
        }
        words = [str(word) for option in options.items() for word in option]
        try:
            done = subprocess.run(
                [ncu, "--csv", *words, *program, job_file],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"LC_NUMERIC": "C"},
                timeout=timeout_s,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            reason = getattr(error, "strerror", f"it took over {timeout_s:.0f} s")
            raise NoCounters(f"Nsight Compute failed: {reason}.") from None
        text = (done.stdout + b"\n" + log.read_bytes()).decode(errors="replace")
    return read_log(text, launches, card_name)


def read_log(
    text: str, launches: Sequence[DeviceEvent], card_name: str = ""
) -> dict[Work, Counters]:
    """Returns the counters in Nsight Compute's output, or raises the reason why it has none."""
    if "ERR_NVGPUCTRPERM" in text:
        raise NoCounters(
            "This user may not read the GPU's counters. Run as root, or in a container with "
            "--cap-add SYS_ADMIN, or load the driver with NVreg_RestrictProfilingToAdminUsers=0."
        )
    counted = parse_counters(text[max(text.find('"ID",'), 0) :], card_name)
    if not counted:
        said = re.search(r"^==ERROR== (.*)", text, re.M)
        raise NoCounters(f"Nsight Compute gave none. {said[1][:300] if said else ''}".strip())
    if not (paired := pair_counters(launches, counted)):
        raise NoCounters(
            "Under Nsight Compute, the call launched other kernels. An autotuner can cause that, "
            "such as --cudnn-benchmark."
        )
    return paired
