"""The four scenarios beside conv_add_relu, as far as a CPU can run them."""

import csv
from pathlib import Path

import pytest
import torch

from profiler.jobs.caller_state import preserve_process_state
from profiler.jobs.planning import available_variants, plan_cases
from profiler.runs.records import Job
from profiler.workload.sources.scenario_file import find_scenario, load_scenario
from tests.support import by_variant, cli, cli_json, codes, scenario_file

CPU = ["--device=cpu", "--max-time=0.05", "--out=o"]


def planned(name, values):
    job = Job(source=name, values=values, sweep=True)
    loaded = load_scenario(find_scenario(name))
    return len(plan_cases(job, loaded, available_variants(job, loaded.scenario), on_gpu=False))


@pytest.mark.parametrize(
    ("name", "values", "count"),
    [
        ("depthwise", {}, 716 * 2),
        ("depthwise", {"batch": ["128"], "size": ["112", "3"], "pass": ["forward"]}, (5 + 6) * 4),
        ("depthwise_precision", {}, 32),
        ("grid_sample", {}, 8 * 2 * 3),
    ],
)
def test_the_size_of_a_sweep(name, values, count):
    with preserve_process_state(torch.device("cpu")):  # A scenario file sets torch's flags.
        assert planned(name, values) == count


def test_depthwise_times_each_pass_and_writes_its_classic_table():
    done = cli("scenario", "depthwise", *CPU, "--set=dtype=float16", "--format=classic")
    header, row = done.stdout.splitlines()
    assert header == (
        'cudnn,batch_size,in_channels,out_channels,w_h,"kW,_kH",stride,pad,groups,'
        "time_fwd,time_bwd,time_all"
    )
    assert "CPU times" in done.stderr
    run = cli_json("show", "o")
    forward, backward, both = run["cases"]
    assert run["environment"]["cudnn_benchmark"]
    assert [sorted(conv["pass"] for conv in case["convs"]) for case in run["cases"]] == [
        ["forward"],
        ["backward"],
        ["backward", "forward"],
    ]
    assert backward["convs"][0]["gradients"] == ["data", "weight"]
    assert not any("add" in row["name"].split("::")[-1].split("_") for row in both["kernels"])
    assert both["backward_us"] == both["median_us"] - forward["median_us"]
    [cells] = csv.reader([row])
    assert cells[:9] == ["", "8", "32", "32", "28", "3", "1", "1", "32"]
    times = [forward["median_us"], both["backward_us"], both["median_us"]]
    assert [1e6 * float(cell) for cell in cells[9:]] == pytest.approx(times)

    Path("table.csv").write_text(done.stdout)
    result = cli_json("compare", "table.csv", "o")
    assert (result["geomean_ratio"], len(result["rows"])) == (pytest.approx(1), 2)


def test_depthwise_precision_notices_the_stride():
    cases = cli_json("scenario", "depthwise_precision", *CPU)["cases"]
    assert [(c["params"]["stride"], "unequal_work" in codes(c)) for c in cases] == [
        *[(1, False)] * 4,
        *[(3, True)] * 2,
    ]
    assert cases[0]["convs"] != cases[2]["convs"]
    assert "9× the arithmetic" in cases[4]["findings"][0]["message"]


def test_grid_sample_checks_both_gradients_against_float64():
    cases = cli_json("scenario", "grid_sample", *CPU)["cases"]
    assert [case["status"] for case in cases] == ["skipped", "skipped", "ok"] * 2
    assert [case["proved"] for case in cases[2::3]] == [
        ["aten::grid_sampler_2d"],
        ["aten::grid_sampler_2d_backward"],
    ]
    assert all(0 < case["relative_error"] < 2e-5 for case in cases[2::3])


def test_conv_algorithms_lists_what_needs_cudnn():
    problem = ["--set=groups=2", "--set=out_channels=4", "--set=stride_h=2", "--set=pad_w=3"]
    cases = cli_json("scenario", "conv_algorithms", "--sweep", *problem, *CPU)["cases"]
    measured = [case for case in cases if case["status"] == "ok"]
    assert [case["convs"][0]["gradients"] for case in measured] == [None, ["data"], ["weight"]]
    assert all(0 < case["relative_error"] < 1e-5 for case in measured)
    skipped = [case["params"]["pass"] for case in cases if "CUDA" in (case["reason"] or "")]
    assert [skipped.count(case["params"]["pass"]) for case in measured] == [8, 6, 7]


def test_a_wrong_gradient_a_missing_kernel_and_a_skip():
    name = scenario_file(
        "return x * x",
        """
        def training(f, **more):
            def build(p, device):
                x = torch.rand(p.n, device=device, requires_grad=True)
                return Workload(f, (x,), pass_="forward_backward", **more)
            return build
        def skip(p, device): raise Skip("not today")
        build = training(fn)
        variants = {
            "wrong": Variant(build=training(lambda x: x * x.detach())),
            "unproved": Variant(build=training(fn, must_run=["aten::pow"])),
            "skip": Variant(build=skip),
        }
        """,
    )
    cases = by_variant(cli_json("scenario", name, *CPU, status=1))
    assert {variant: case["status"] for variant, case in cases.items()} == {
        "eager": "ok",
        "script": "ok",
        "frozen": "skipped",
        "wrong": "failed",
        "unproved": "failed",
        "skip": "skipped",
    }
    assert cases["wrong"]["relative_error"] == pytest.approx(0.5)
    assert "must run aten::pow" in cases["unproved"]["reason"]
    assert cases["skip"]["reason"] == "not today"
