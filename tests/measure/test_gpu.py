import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import by_variant, cli, cli_json, codes, explained, fused, refused, scenario_file

pytestmark = pytest.mark.gpu

QUICK = ["--device=cuda", "--max-time=0.3"]


def test_the_default_run():
    done = cli("scenario", "conv_add_relu", "--out=o", "--format=json")
    run = json.loads(done.stdout)
    assert all(run["environment"][key] for key in ("device_name", "cuda", "cudnn", "driver"))
    assert {name: fused(case) for name, case in by_variant(run).items()} == {
        "eager": [],
        "script": [],
        "cuda_graph": [],
        "script_functional": [("add+relu", "NNC")],
        "frozen": [("conv+add+relu", "cuDNN")],
        "cudnn_fused": [("conv+add+relu", "cuDNN")],
    }
    tensor = 4 * 16 * 8 * 244 * 244
    for case in run["cases"]:
        assert case["relative_error"] <= case["tolerance"]
        assert 3 * tensor <= case["peak_memory_bytes"] <= 12 * tensor
        assert sum(k["calls"] for k in case["kernels"] if k["role"] == "forward") == 10
        assert sum(k["total_us"] for k in case["kernels"]) == pytest.approx(case["device_time_us"])
        report = explained(f"o/{case['trace']}")
        assert report["device_time_us"] == pytest.approx(3 * case["device_time_us"])
        assert "kernels_lost" not in codes(case)
    assert all(line.startswith(("[", "warning: ", "Saved in")) for line in done.stderr.splitlines())


def test_flags_reach_cudnn():
    run = cli_json(
        "scenario",
        "conv_add_relu",
        *QUICK,
        "--tf32=off",
        "--cudnn-benchmark",
        "--deterministic",
        "--set=dtype=float32,float16,bfloat16,float64",
        "--set=size=64",
    )
    assert "failed" not in {case["status"] for case in run["cases"]}
    assert {case["status"] for case in run["cases"] if case["variant"] == "script"} == {"ok"}
    assert run["cases"][0]["tolerance"] == 1e-4
    # PyTorch applies the flag only to float32 inputs. For bfloat16, one of the autotuner's
    # candidates is a TF32 kernel, which can win and loses nothing, as bfloat16 fits in TF32.
    others = [case for case in run["cases"] if case["params"]["dtype"] != "bfloat16"]
    assert [k["name"] for case in others for k in case["kernels"] if k["dtype"] == "tf32"] == []


def test_faults_cost_one_case_each():
    name = scenario_file(
        "return x + 1",
        """
        variants = {
            "huge": Variant(build=using(lambda x: torch.ones(10**12, device=x.device))),
            "fault": Variant(build=using(lambda x: x[torch.tensor([99], device=x.device)])),
            "uncapturable": Variant(run_as="cuda_graph", build=using(lambda x: x + x.sum().item())),
            "on_cpu": Variant(build=lambda p, device: Workload(fn, (torch.ones(1),))),
        }
        """,
    )
    variants = "--variants=huge,fault,uncapturable,on_cpu,eager"
    cases = cli_json("scenario", name, *QUICK, variants, status=1)["cases"]
    assert [case["status"] for case in cases] == ["failed", "failed", "skipped", "failed", "ok"]
    assert "out of memory" in cases[0]["reason"]
    assert "is on cpu" in cases[3]["reason"]
    [finding] = cases[4]["findings"]
    assert finding["code"] == "host_bound"
    assert finding["cost_us"] == pytest.approx(cases[4]["median_us"] - cases[4]["device_time_us"])


def test_another_process_on_the_card_is_reported():
    hold = "import torch; x = torch.ones(1, device='cuda'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        done = cli("scenario", "conv_add_relu", *QUICK, "--variants=eager")
        other.communicate(b"\n")
    assert "Another process" in done.stderr


def test_a_card_that_is_not_there():
    assert "no cuda:99" in refused("scenario", "conv_add_relu", "--device=cuda:99")
    assert "no cuda:99" in refused("scenario", "conv_add_relu", "--gpus=0,99")


def test_tf32_is_off_if_the_driver_is_told_so():
    layer = ["layer", "Conv2d(64, 64, 3)", "--input=8x64x32x32", "--variants=eager"]
    run = cli_json(*layer, "--max-time=0.05", NVIDIA_TF32_OVERRIDE="0")
    [case] = run["cases"]
    assert (run["environment"]["tf32"], case["tolerance"]) == (False, 1e-4)
    assert "NVIDIA_TF32_OVERRIDE" in run["notes"][0]
    assert "tf32" not in {row["dtype"] for row in case["kernels"]}


def test_frozen_runs_under_autocast_and_in_two_processes():
    layer = ["layer", "Conv2d(8, 8, 3), BatchNorm2d(8), ReLU()", "--input=2x8x16x16"]
    options = ["--autocast=float16", "--variants=frozen", "--processes=2", "--max-time=0.05"]
    [case] = cli_json(*layer, *options)["cases"]
    assert [row["dtype"] for row in case["convs"]] == ["float16"]
    assert len(case["process_medians_us"]) == 2


def test_ops_on_the_benchmark_thread_are_recorded():
    Path("net.py").write_text(
        "import torch\n"
        "from profiler.tuning.runtime.autotuning import with_cudnn_benchmark\n"
        "x, weight = (torch.randn(8, 8, n, n, device='cuda') for n in (16, 3))\n"
        "run = with_cudnn_benchmark(lambda x: [torch.conv2d(x, weight)], x.device)\n"
        "def net(x):\n    return run(x)\n"
    )
    options = ["--input=8x8x16x16", "--variants=eager", "--max-time=0.05"]
    [case] = cli_json("model", "net.py:net", *options)["cases"]
    assert [(row["calls"], row["input"]) for row in case["convs"]] == [(1, [8, 8, 16, 16])]
