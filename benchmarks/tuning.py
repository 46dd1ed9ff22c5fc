"""What does --tune gain, beside what a user would try first? Needs a GPU.

Run it as `python -m benchmarks.tuning [PART…] [--keep DIR]`. With the same DIR, it goes on where
it stopped. It exits with 1 if a target is missed. --rehearse runs small cases on the CPU, to try
the script itself.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import profiler
from benchmarks.against_rewrites import (
    GRID,
    OTHER_SIZES,
    compare_case,
    compare_cases,
    max_autotune_gain,
)
from benchmarks.against_rewrites import SAMPLE as CHAINS
from benchmarks.models import REPORTED
from profiler.runs.folder import RUN_FILE, load_run
from profiler.runs.records import Case
from profiler.views import units

CHAIN = ["scenario", "conv_add_relu"]
SAMPLE = [
    ["--set=kernel=3", "--set=channels=8", "--set=layout=contiguous"],
    ["--set=kernel=7", "--set=channels=7", "--set=layout=channels_last"],
]
# These are for the patch layer and the 31×31 layer.
LEAST_GAINS = dict(zip(REPORTED, [15, 7], strict=False))
ODD_SIZES, LEAST_ODD_SHARE = (227, 251), 0.7
UNCOMPILED = ["--tune", "--budget=20"]  # A chain of 100 layers cannot be compiled in this time.
LEAST_MEAN, LONGEST_LAYER_SEARCH = 6, 30


@dataclass
class Runs:
    """Makes runs in one folder, and reuses or resumes those that are already there."""

    folder: Path
    rehearse: bool

    def measure(self, name: str, *arguments: str) -> Sequence[Case]:
        """Each run has its own worker, so no cuDNN plan is left from another."""
        out = self.folder / name
        begun = (out / RUN_FILE).exists()
        if not (begun and load_run(out / RUN_FILE).complete):
            device = "--device=cpu" if self.rehearse else "--device=cuda"
            given = [*arguments, device, "--max-time=0.3", f"--out={out}"]
            command = ["scenario", f"--resume={out}"] if begun else given
            done = subprocess.run(
                [sys.executable, "-m", "profiler", *command],
                stdout=subprocess.DEVNULL,
            )
            if done.returncode > 1:
                sys.exit(done.returncode)
        return profiler.load_run(out).cases

    def chain(self, size: str = "244", small_size: str = "24") -> list[str]:
        """Returns the arguments for a chain of depth 100, or for a tiny one in a rehearsal."""
        small = ["--set=batch=2", f"--set=size={small_size}", "--set=depth=3"]
        return CHAIN + (small if self.rehearse else [f"--set=size={size}", "--set=depth=100"])

    def shape(self, *sizes: int) -> str:
        """Formats an input's shape, which a rehearsal makes small."""
        return "x".join(
            map(
                str,
                [1, sizes[1], *(min(size, 32) for size in sizes[2:])] if self.rehearse else sizes,
            )
        )


def gain(base: Case, case: Case) -> float:
    """0 for a case that did not run, which then misses every target."""
    return base.median_us / case.median_us if base.median_us and case.median_us else 0


def slower(base: Case, case: Case) -> bool:
    """Where the original was kept, both ran the same code, and any gap is noise."""
    return gain(base, case) < 1 and not (case.tuning and case.tuning.kept_original)


def tuned_text(base: Case, case: Case) -> str:
    """Describes a tuned case beside its baseline."""
    if not case.tuning:
        return f"{case.status}: {case.reason}"
    floors = [row.total_us * (row.roofline_share or 0) for row in base.convs]
    share = sum(floors) / case.median_us if floors and all(floors) and case.median_us else None
    return (
        f"{units.duration(base.median_us)} → {units.duration(case.median_us)}, "
        f"{gain(base, case):.2f}×, {units.percent(share)} of the roofline, "
        f"tuned in {case.tuning.seconds:.0f} s: {', '.join(case.tuning.used) or 'the original'}"
    )


def grid(runs: Runs, name: str = "grid", sizes: str = "244") -> bool:
    """Tunes conv_add_relu's grid, and returns whether the mean gain meets its target."""
    cases = runs.measure(name, *runs.chain(sizes), "--sweep", "--variants=script", "--tune")
    scripts = [case for case in cases if case.variant == "script"]
    pairs = list(zip(scripts, [case for case in cases if case.variant == "tuned"], strict=True))
    for base, case in pairs:
        values = {key: case.params[key] for key in ("size", "kernel", "channels", "layout")}
        print(f"{units.assignments(values)}: {tuned_text(base, case)}")
    gains = [gain(*pair) for pair in pairs]
    mean = geometric_mean(gains) if all(gains) else 0
    print(f"{len(gains)} cases: geometric mean {mean:.2f}× over script, least {min(gains):.2f}×")
    return mean >= LEAST_MEAN and not any(slower(*pair) for pair in pairs)


def kernels(runs: Runs) -> bool:
    """Returns whether the generated kernels pay on conv_add_relu's grid."""
    return compare_cases(GRID[:: 15 if runs.rehearse else 1], runs.rehearse)


def others(runs: Runs) -> bool:
    """Prints a sample's gains at other sizes and in float16, and what max-autotune gains."""
    gains = [min(compare_case(p, runs.rehearse)) for p in OTHER_SIZES]
    for p in CHAINS:
        max_autotune_gain(p, runs.rehearse)
    return min(gains) >= 1


def layers(runs: Runs) -> bool:
    """Tunes the reported layers, and returns whether each meets its target."""
    met = True
    for index, arguments in enumerate(REPORTED):
        text, _, shape, *flags = shlex.split(arguments)
        shape = runs.shape(*map(int, shape.split("x")))
        base, case = runs.measure(
            f"layer-{index}",
            "layer",
            text,
            f"--input={shape}",
            *flags,
            "--variants=eager",
            "--tune",
        )
        print(f"{text} on {shape}: {tuned_text(base, case)}")
        met &= gain(base, case) >= LEAST_GAINS.get(arguments, 0) and not slower(base, case)
        met &= bool(case.tuning and case.tuning.seconds < LONGEST_LAYER_SEARCH)
    return met


def odd(runs: Runs) -> bool:
    """Returns whether odd sizes gain nearly as much as the even ones just above them."""
    met = True
    for index, values in enumerate(SAMPLE):
        sizes = ",".join(str(size + step) for size in ODD_SIZES for step in (0, 1))
        chain = runs.chain(sizes, small_size="23,24")
        cases = runs.measure(f"odd-{index}", *chain, *values, "--variants=script", *UNCOMPILED)
        gains = [gain(*pair) for pair in zip(cases[::2], cases[1::2], strict=True)]
        for case, at_odd, at_even in zip(cases[::4], gains[::2], gains[1::2], strict=True):
            print(
                f"{' '.join(values).replace('--set=', '')}, size {case.params['size']}: "
                f"{at_odd:.2f}×, and {at_even:.2f}× at the next size"
            )
            met &= at_odd >= LEAST_ODD_SHARE * at_even
    return met


if __name__ == "__main__":
    usual: dict[str, Callable[[Runs], bool]] = {
        part.__name__: part for part in (kernels, others, layers, odd)
    }
    parts = usual | {
        "whole-grid": lambda runs: grid(runs, "whole-grid", "100,244,512"),
        "grid": grid,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all but the last two")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(options.keep or Path(scratch), options.rehearse)
        results = [parts[name](runs) for name in options.parts or usual]
    if options.rehearse:
        print("A rehearsal on the CPU. Its figures say nothing about the targets.")
    else:
        print("Every target is met." if all(results) else "A target is missed.")
        sys.exit(not all(results))
