"""Are the pages of a large sweep and of a large trace small, and quick to open? Needs no GPU.

Run it as `python -m benchmarks.report [--sweep RUN]`. It needs Chromium and Playwright, and exits
with 1 if a target is missed. Without --sweep, it makes a stand-in for depthwise's whole grid.
"""

import argparse
import gzip
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

from msgspec.structs import replace
from playwright.sync_api import Browser, sync_playwright

import profiler
from benchmarks.reading import SEED, grow
from profiler.explain.evidence import Evidence
from profiler.explain.findings import find_causes
from profiler.runs.folder import load_run, save_run, trace_name
from profiler.runs.records import Case
from profiler.trace.reader import read_trace
from profiler.workload.grids import parameter_sets
from profiler.workload.sources.scenario_file import find_scenario, load_scenario

SAMPLE = Path(__file__).parents[1] / "traces/samples/conv_add_relu/run.json"
LARGEST_PAGE, SLOWEST_OPENING = 10e6, 3


def stand_in(folder: Path) -> Path:
    """Recorded GPU traces in turn, with random times, so that no two cases pack as one."""
    folder.mkdir()
    sets = parameter_sets(load_scenario(find_scenario("depthwise")), {}, sweep=True, on_cpu=False)
    seeds = [gzip.decompress(f.read_bytes()) for f in SEED.parent.glob("*_depthwise_train_*")]
    chance, cases = random.Random(0), []
    for index, (params, seed) in enumerate(zip(sets, cycle(seeds))):
        name = trace_name(index, "eager", len(sets))
        text = re.sub(
            rb'("(?:ts|dur)": \d+)\.\d+', lambda m: m[1] + b".%03d" % chance.randrange(1000), seed
        )
        (folder / name).write_bytes(gzip.compress(text, 1))
        found = Evidence(read_trace(folder / name))
        case = Case(params=params, variant="eager", status="ok", trace=name)
        case.kernels, case.convs, case.findings = found.kernels, found.convs, find_causes(found)
        case.device_time_us = found.device_time_us
        case.median_us = found.device_time_us * chance.uniform(1, 3)
        cases.append(case)
    save_run(folder, replace(load_run(SAMPLE), scenario="stand_in", cases=cases))
    return folder


def opening(browser: Browser, file: Path) -> float:
    """Until every chart in view of the chosen case has been drawn and painted."""
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        start = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector("body[aria-busy=false]")
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - start


def main() -> bool:
    """Writes and opens each page, and returns whether the targets are met."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, help="a run to use in place of the stand-in")
    given, met = parser.parse_args().sweep, True
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        sweep, trace = given or stand_in(Path(scratch, "sweep")), Path(scratch, "large.json")
        grow(trace, 200)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        count = len(profiler.load_run(sweep).cases)
        sources = {
            f"{'a' if given else 'a stand-in'} sweep of {count} cases": sweep,
            f"a trace of {trace.stat().st_size / 1e6:.0f} MB": trace,
        }
        for title, source in sources.items():
            file, start = Path(scratch, "page.html"), time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "profiler", "report", source, "-o", file], check=True
            )
            written, size = time.perf_counter() - start, file.stat().st_size
            times = [opening(browser, file) for _ in range(5)]
            print(
                f"{title}: written in {written:.1f} s, {size / 1e6:.1f} MB, opens in "
                f"{median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"
            )
            met &= size < LARGEST_PAGE and median(times) < SLOWEST_OPENING
    print("Every target is met." if met else "A target is missed.")
    return met


if __name__ == "__main__":
    sys.exit(not main())
