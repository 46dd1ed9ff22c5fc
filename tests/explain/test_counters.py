"""Nsight Compute's real output, for three layers on an H100."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from profiler.explain.attribution.counted_launches import launches_to_count
from profiler.explain.evidence import Evidence
from profiler.explain.findings.maths import far_from_roofline
from profiler.explain.kernels.counters import metric_names, parse_counters
from profiler.explain.ops.peaks import Peaks
from profiler.jobs.case_runner import _COUNTED_PROGRAM
from profiler.measure.collectors.counters import NoCounters, collect_counters, read_log
from profiler.trace.reader import read_trace
from tests.support import (
    DATA,
    SAMPLE,
    TINY,
    cli,
    cli_json,
    diary,
    diary_scenario,
    environment,
    recorded,
    save,
)

LOG = (DATA / "h100_three_layers.csv").read_text()
# The sample run is of the log's first layer, which has its first six launches.
FIRST_LAYER = LOG[: LOG.index('\n"6",')]
TRACE = read_trace(SAMPLE / "001-eager.pt.trace.json.gz")
LAUNCHES = launches_to_count(TRACE, Evidence(TRACE).kernels, 3)


def test_the_limits_of_the_three_layers():
    counted = [counters for _, counters in parse_counters(LOG)]
    conv, add, wide, depthwise = (counted[index] for index in (2, 4, 6, 7))
    assert (conv.limit, conv.tensor_pipe, conv.memory) == ("idle tensor cores", 0.1895, 0.223)
    assert (add.limit, add.memory) == ("memory", pytest.approx(0.8048))
    assert (wide.limit, wide.tensor_pipe) == ("tensor cores", pytest.approx(0.9374))
    assert (depthwise.limit, depthwise.instructions) == ("instructions", pytest.approx(0.7886))
    assert (counted[1].limit, add.moved_bytes) == ("too few blocks", 60_974_080 + 11_113_472)


def test_a_metric_that_a_card_lacks_leaves_the_limit_unknown():
    [*_, (_, wide), _] = parse_counters(LOG.replace('"93.74"', '"n/a"').replace("\n", "\r\n"))
    assert (wide.limit, wide.tensor_pipe, wide.memory) == (None, None, pytest.approx(0.1878))


def test_a_consumer_blackwell_card_has_other_names_for_its_traffic():
    assert set(metric_names(12)) - set(metric_names(9)) == {
        "dram__bytes_op_read.sum",
        "dram__bytes_op_write.sum",
    }
    assert parse_counters(LOG.replace("dram__bytes_", "dram__bytes_op_")) == parse_counters(LOG)


def test_counters_find_their_kernels_though_the_names_are_spelt_differently():
    assert TRACE.events[:6] == LAUNCHES  # The other nine links repeat these.
    rows = Evidence(TRACE, counters=read_log(FIRST_LAYER, LAUNCHES)).kernels
    limits = {row.label: row.counters.limit for row in rows}
    assert (limits["add"], limits["relu/clamp"]) == ("memory", "L2 cache")
    assert limits["implicit GEMM TF32 128x16x64"] == "idle tensor cores"
    # Its launch on the weight is tiny, and that on the input stands for the row.
    assert next(row for row in rows if row.label == "NCHW → NHWC").counters.waves == 28.2


def test_counted_launches_stop_at_a_number_that_is_quick_to_count():
    trace = read_trace(recorded("resnet50_train_amp_nchw"))
    launches = launches_to_count(trace, Evidence(trace).kernels, 2)
    assert 6 <= len(launches) <= 64


def test_far_from_roofline_names_the_limit():
    faster_card, counters = Peaks(gbps=10_000), read_log(FIRST_LAYER, LAUNCHES)
    assert "idle" not in far_from_roofline(Evidence(TRACE, faster_card)).message
    message = far_from_roofline(Evidence(TRACE, faster_card, counters=counters)).message
    assert "tensor cores are idle but for 19% of the time, with memory at 22%." in message
    heavy = read_log(FIRST_LAYER.replace("30,509,056", "230,509,056"), LAUNCHES)
    message = far_from_roofline(Evidence(TRACE, faster_card, counters=heavy)).message
    assert "moves 4.1 times its tensors' size" in message


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "--cap-add SYS_ADMIN"),
        ("==ERROR== The application returned an error code (1).", "error code"),
        (LOG, "launched other kernels"),
    ],
    ids=["not permitted", "failed", "other kernels"],
)
def test_a_log_without_usable_counters_says_why(log, advice):
    with pytest.raises(NoCounters, match=advice):
        read_log(log, LAUNCHES)


def test_a_missing_ncu_says_what_to_do(monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setenv("CUDA_HOME", str(Path.cwd()))
    with pytest.raises(NoCounters, match="put `ncu` on the path"):
        collect_counters([], b"", LAUNCHES, 9, 1)


@pytest.mark.parametrize("width", [80, 120])
def test_a_run_shows_its_counters(width):
    run = json.loads((SAMPLE / "run.json").read_text())
    rows = Evidence(TRACE, repeats=3, counters=read_log(FIRST_LAYER, LAUNCHES)).kernels
    run["cases"][0]["kernels"] = msgspec.to_builtins(rows)
    page = cli("show", save(run), "--by=kernel", COLUMNS=str(width)).stdout
    assert "128x16x64 idle tensor cores 19% 22% 62%" in " ".join(page.split())
    assert '""limit"":""memory""' in cli("show", save(run), "--by=kernel", "--format=csv").stdout


def test_without_a_gpu_the_run_goes_on():
    options = [*TINY, "--variants=eager", "--device=cpu", "--counters"]
    [case] = cli_json("scenario", "conv_add_relu", *options)["cases"]
    assert case["median_us"]
    assert "No counters: they need an NVIDIA GPU. Leave out --counters." in case["warnings"]


def test_the_counted_program_builds_the_case_that_it_is_given():
    job = {"source": str(Path(diary_scenario(2)).resolve()), "settings": {"device": "cpu"}}
    file = save([job, {"params": {"n": 2}, "variant": "noted"}])
    command = [sys.executable, "-c", _COUNTED_PROGRAM, *sys.path, file]
    subprocess.run(command, env=environment(), check=True)
    assert diary() == [2]


@pytest.mark.gpu
def test_counters_are_read_or_the_run_says_why_not():
    options = ["Conv2d(8, 8, 3, padding=1)", "--input=16x8x244x244", "--variants=eager"]
    [case] = cli_json("layer", *options, "--counters")["cases"]
    if reasons := [text for text in case["warnings"] if "installed" in text or "may not" in text]:
        pytest.skip(reasons[0])
    assert all(row["counters"]["limit"] for row in case["kernels"] if row["role"] == "forward")


def test_a_geforce_at_half_of_its_pipe_is_at_its_limit():
    log = LOG.replace('"93.74"', '"47.10"')
    cards = "NVIDIA GeForce RTX 4090", "NVIDIA H100 80GB HBM3"
    limits = [parse_counters(log, card)[-2][1].limit for card in cards]
    assert limits == ["tensor cores", "idle tensor cores"]
