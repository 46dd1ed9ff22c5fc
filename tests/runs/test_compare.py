import copy
import csv
import json
import os
import statistics
from pathlib import Path

import pytest

from tests.support import (
    DATA,
    HOSTILE,
    SAMPLE,
    cli,
    cli_json,
    event,
    recorded,
    recorded_run,
    refused,
    save,
)

RUN = json.loads((SAMPLE / "run.json").read_text())


def altered(name, change=lambda case: None, **fields):
    """The sample's first two cases, with the second one changed."""
    run = copy.deepcopy(RUN | {"cases": RUN["cases"][:2], "planned": 2} | fields)
    change(run["cases"][1])
    return save(run, name)


def timed(median, iqr, device=None, host=None):
    figures = {"median_us": median, "iqr_us": iqr, "device_time_us": device, "host_us": host}
    return lambda case: case.update(figures)


@pytest.mark.parametrize(
    ("a", "b", "verdict", "fails"),
    [
        (timed(100, 1), timed(110, 1), "slower", True),
        (timed(100, 1), timed(104, 1), "slower", False),
        (timed(100, 1), timed(101, 0), "same", False),
        (timed(100, 1), timed(80, 1), "faster", False),
        (timed(100, 8), timed(110, 8), "same", False),
        (timed(100, None), timed(106, None), "slower", True),
        (timed(100, None), timed(104, None), "same", False),
        # A slower host explains a launch-bound case, up to a point, and no other.
        (timed(100, 1, 30, 100), timed(120, 1, 30, 120), "same", False),
        (timed(100, 1, 30, 100), timed(200, 1, 30, 200), "slower", True),
        (timed(100, 1, 98, 20), timed(120, 1, 98, 120), "slower", True),
        (timed(100, 1, 95, 100), timed(120, 1, 115, 100), "slower", True),
    ],
)
def test_the_verdict_and_the_gate(a, b, verdict, fails):
    files = altered("a.json", a), altered("b.json", b)
    result = cli_json("compare", *files, "--fail-above=5", status=int(fails))
    same, row = result["rows"]
    assert (same["ratio"], row["verdict"], row["fails"]) == (1, verdict, fails)
    assert result["geomean_ratio"] == pytest.approx((row["b_us"] / row["a_us"]) ** 0.5)


def in_processes(*medians, waited=0.0, **more):
    figures = {
        "median_us": statistics.median(medians),
        "iqr_us": 1,
        "host_us": None,
        "device_time_us": None,
        "process_medians_us": medians,
        "cpu_wait_shares": [waited] * len(medians),
    }
    return lambda case: case.update(figures | more)


STEADY = in_processes(99, 100, 101)


@pytest.mark.parametrize(
    ("a", "b", "verdict", "conclusive", "fails"),
    [
        (STEADY, in_processes(100, 101, 102), "same", True, False),
        (STEADY, in_processes(109, 110, 111), "slower", True, True),
        (STEADY, in_processes(79, 80, 81), "faster", True, False),
        # Either side's spread counts.
        (STEADY, in_processes(100, 120, 150), "same", False, False),
        (in_processes(80, 100, 130), in_processes(119, 120, 121), "same", False, False),
        (timed(100, 1), in_processes(100, 120, 150), "same", False, False),
        (in_processes(80, 100, 130), in_processes(400, 500, 600), "slower", True, True),
        # A neighbour explains a slower B, up to a point, and can hide one if it was beside A.
        (STEADY, in_processes(149, 150, 151, waited=0.3), "slower", False, False),
        (STEADY, in_processes(150, waited=0.3), "slower", False, False),
        (STEADY, in_processes(299, 300, 301, waited=0.3), "slower", True, True),
        (STEADY, in_processes(99, 100, 101, waited=0.3), "same", True, False),
        (in_processes(99, 100, 101, waited=0.3), STEADY, "same", False, False),
        (in_processes(79, 80, 81, waited=0.3), STEADY, "slower", True, True),
        (STEADY, in_processes(199, 200, 201, gpu_shared=True), "slower", False, False),
        # A busy host does not explain a call that waits for the GPU.
        (STEADY, in_processes(149, 150, 151, waited=0.5, host_us=10), "slower", True, True),
    ],
)
def test_the_gate_uses_both_sides_processes_and_neighbours(a, b, verdict, conclusive, fails):
    files = altered("a.json", a), altered("b.json", b)
    done = cli("compare", *files, "--fail-above=5", "--format=json", status=int(fails))
    row = json.loads(done.stdout)["rows"][1]
    assert (row["verdict"], row["conclusive"], row["fails"]) == (verdict, conclusive, fails)
    assert ("Cannot tell for variant=script" in done.stderr) == (not conclusive)
    assert (
        "cannot tell" in cli("compare", *files, "--fail-above=5", status=int(fails)).stdout
    ) == (not conclusive)


def test_both_sides_warnings_are_kept_and_one_process_is_pointed_out():
    a, b = (altered(f"{n}.json", in_processes(9, 9, warnings=[f"Hot {n}."])) for n in "ab")
    stderr = cli("compare", a, b).stderr
    assert "In A, variant=script: Hot a." in stderr
    assert "In B, variant=script: Hot b." in stderr
    assert "A and B have times from one process only" in stderr


def test_traces_without_steps_count_the_ops_that_came_and_went():
    a, b = (recorded(f"chain_{variant}_c8_h244_k3_nhwc") for variant in ("compile", "eager"))
    done = cli("compare", a, b, "--fail-above=3", "--format=json", status=1)
    [whole] = [row for row in json.loads(done.stdout)["rows"] if row["fails"]]
    assert (whole["params"], round(whole["a_us"]), round(whole["b_us"])) == (
        {"whole": "trace"},
        8097,
        8557,
    )
    assert "as many iterations" in done.stderr
    assert "as many iterations" in cli("compare", b, a, "--fail-above=3").stderr


def test_traces_without_steps_count_their_calls():
    a, b = (save([event("kernel", "k", 2 * n, 1) for n in range(c)], f"{c}.json") for c in (5, 20))
    assert "4× the calls" in cli("compare", a, b, "--fail-above=5", status=1).stderr


def test_it_names_the_kernel_and_the_library_that_changed():
    def swap(case):
        case["kernels"][0] |= {"name": "other", "label": HOSTILE[1], "total_us": 3000}
        case |= {"median_us": 4400, "device_time_us": 4300}

    newer = RUN["environment"] | {"cudnn": "9.99.0"}
    files = altered("a.json"), altered("b.json", swap, environment=newer)
    result = cli_json("compare", *files)
    old = RUN["cases"][1]["kernels"][0]
    assert [kernel["name"] for kernel in result["rows"][1]["kernels"]] == ["other", old["name"]]
    assert [difference["key"] for difference in result["environment_differences"]] == ["cudnn"]
    for width in (80, 120):
        page = cli("compare", *files, COLUMNS=str(width)).stdout
        assert max(map(len, page.splitlines())) <= width
        assert f"{old['label']} → {HOSTILE[1]}" in page
        assert "→ 9.99.0" in page


def test_unmatched_cases_are_listed_and_a_new_failure_fails_the_gate():
    a = altered("a.json")
    other = altered("b.json", lambda case: case["params"].update(kernel=5))
    result = cli_json("compare", a, other, "--fail-above=0")
    assert [(c["only_in"], c["params"]["kernel"]) for c in result["unmatched"]] == [
        ("a", 3),
        ("b", 5),
    ]
    rows = csv.DictReader(cli("compare", a, other, "--format=csv").stdout.splitlines())
    assert [(row["verdict"], row["only_in"]) for row in rows] == [
        ("same", ""),
        ("", "a"),
        ("", "b"),
    ]
    broken = altered("c.json", lambda c: c.update(status="failed", reason="crash", median_us=None))
    assert "failed: crash" in cli("compare", a, broken, "--fail-above=5", status=1).stdout


def test_traces_match_by_convolution_across_layouts():
    a, b = (recorded(f"chain_script_c8_h244_k3_{layout}") for layout in ("nchw", "nhwc"))
    conv, *rest = cli_json("compare", a, b, "--fail-above=5", status=1)["rows"]
    [before], [after] = (
        cli_json("trace", path, "--by=conv")["traces"][0]["rows"] for path in (a, b)
    )
    assert conv["ratio"] == pytest.approx(after["total_us"] / before["total_us"], rel=0.01)
    assert (conv["verdict"], {row["verdict"] for row in rest}) == ("slower", {"same"})
    assert "128x16x64 → implicit GEMM TF32 128x128x32" in conv["cause"]


def test_a_run_meets_a_trace_through_one_case():
    trace = SAMPLE / RUN["cases"][1]["trace"]
    assert "Pick it with --variants" in refused("compare", SAMPLE, trace)
    result = cli_json("compare", SAMPLE, trace, "--variants=script")
    assert {row["ratio"] for row in result["rows"]} == {1}
    assert result["rows"][-1]["a_us"] == pytest.approx(RUN["cases"][1]["device_time_us"])


def test_a_classic_table_says_what_it_cannot_hold():
    done = cli("show", SAMPLE, "--format=classic")
    time = RUN["cases"][1]["median_us"] / 1e3
    assert done.stdout == f"N,tdim,wdim,ch,is_channels_last,ms\n16,244,3,8,0,{time}\n"
    assert "means depth 100" in done.stderr
    assert "no column for variant" in refused(
        "show", SAMPLE, "--variants=eager,frozen", "--format=classic"
    )
    Path("table.csv").write_text(done.stdout)
    assert "depth is 10 against 100" in refused("compare", SAMPLE, "table.csv")
    assert "nothing in common with a trace" in refused("compare", "table.csv", recorded("algo_fft"))


def test_what_cannot_be_compared():
    assert "Upgrade" in refused("compare", SAMPLE, save(RUN | {"format_version": 2}))
    assert "in common" in refused("compare", recorded("algo_fft"), recorded("depthwise_k31"))
    assert "Cannot read" in refused("compare", SAMPLE, "nowhere")
    assert "holds no run" in refused("compare", SAMPLE, DATA)
    assert "missing" in refused("compare", *[DATA / "awkward/two_kernels_lost.json"] * 2)
    assert "percentage" in refused("compare", SAMPLE, SAMPLE, "--fail-above=nan")


def test_a_table_may_come_through_a_pipe():
    table = cli("show", recorded_run("grid"), "--format=classic").stdout
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as stream:
        stream.write(table)
    with os.fdopen(reading):
        assert "Save it to a file" in refused("report", f"/dev/fd/{reading}", "-o", "a.html")
        assert len(cli_json("compare", f"/dev/fd/{reading}", recorded_run("grid"))["rows"]) == 90


def repeating(times, *medians):
    """A case that calls each of its layers this many times as often."""

    def change(case):
        in_processes(*medians, host_us=None)(case)
        for row in (*case["kernels"], *case["convs"]):
            row.update({key: row[key] * times for key in ("calls", "total_us")})
        for row in case["convs"]:
            row["flops"] *= times

    return change


@pytest.mark.parametrize(
    ("times", "medians", "fails", "conclusive"),
    [
        (3, (4000, 7200, 15000), True, True),
        (1, (4000, 7200, 15000), False, False),
        (3, (2000, 2000, 2001), False, False),
    ],
)
def test_more_work_makes_a_slowdown_conclusive_on_a_noisy_machine(
    times, medians, fails, conclusive
):
    files = (
        altered("a.json", repeating(1, 900, 2000, 4000)),
        altered("b.json", repeating(times, *medians)),
    )
    row = cli_json("compare", *files, "--fail-above=10", status=int(fails))["rows"][1]
    assert (row["fails"], row["conclusive"]) == (fails, conclusive)
    assert (row["more_work"] or "").startswith("3× the") == fails
    strict = cli("compare", *files, "--fail-above=10", "--strict", status=1)
    assert ("for 1 it cannot tell" in strict.stderr) != conclusive


def test_a_few_more_cheap_kernels_explain_no_slowdown():
    def with_a_cheap_kernel(calls, *medians):
        def change(case):
            in_processes(*medians, host_us=None)(case)
            cheap = {"name": "cheap", "calls": calls, "total_us": calls / 10}
            case["kernels"].append(case["kernels"][0] | cheap)

        return change

    a = altered("a.json", with_a_cheap_kernel(1, 900, 2000, 4000))
    b = altered("b.json", with_a_cheap_kernel(100, 1200, 2600, 5000))
    assert not cli_json("compare", a, b, "--fail-above=10")["rows"][1]["conclusive"]


def test_the_gate_on_memory():
    def peak(size):
        return lambda case: case.update(peak_memory_bytes=size)

    a, b = altered("a.json", peak(100_000_000)), altered("b.json", peak(112_000_000))
    assert "112 MB (+12.0%)" in cli("compare", a, b, "--fail-memory-above=15").stdout
    assert (
        "1 of 2 cases needs over 10%"
        in cli("compare", a, b, "--fail-memory-above=10", status=1).stderr
    )
    cli("compare", b, a, "--fail-memory-above=0", "--strict")
    unknown = altered("unknown.json", peak(None))
    assert "memory is unknown" in cli("compare", a, unknown, "--fail-memory-above=10").stderr
    cli("compare", a, unknown, "--fail-memory-above=10", "--strict", status=1)

    steady, without = DATA / "memory/steady.pt.trace.json.gz", recorded("conv_transpose1d")
    *_, whole = cli_json("compare", steady, steady, "--fail-memory-above=0", "--strict")["rows"]
    assert whole["a_peak_bytes"] == whole["b_peak_bytes"] == 985_680_384
    assert "profile_memory=True" in refused("compare", without, without, "--fail-memory-above=5")
    assert "0 or more" in refused("compare", a, b, "--fail-memory-above=-1")


def test_a_model_whose_file_was_renamed():
    def named(model, **params):
        cases = [
            case | {"params": {"model": model, "input": "8x3"} | params} for case in RUN["cases"]
        ]
        return save(RUN | {"cases": cases}, f"{model}.json")

    result = cli_json("compare", named("old.py"), named("new.py"))
    assert len(result["rows"]) == len(RUN["cases"])
    assert result["notes"] == ["The model is old.py in A, and new.py in B."]
    assert "input is 8x3 against 9x3" in refused(
        "compare", named("old.py"), named("new.py", input="9x3")
    )
