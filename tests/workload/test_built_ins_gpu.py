import subprocess
import sys

import pytest

from tests.support import ROOT, cli_json, codes, environment

pytestmark = pytest.mark.gpu

QUICK = ["--device=cuda", "--max-time=0.05"]
# cudnnGetConvolution…Algorithm_v7 fills 48-byte records that begin with the algorithm's number.
LIST_ALGORITHMS = """
import ctypes, torch
from _cudnn_algorithms import ALGORITHMS, PASSES, Forced, Geometry, call
tensors = [torch.ones(8, 8, n, n, device="cuda") for n in (16, 3, 14)]
for pass_, names in ALGORITHMS.items():
    forced = Forced(pass_, names[0], Geometry((1, 1), (0, 0), (1, 1), 1), tensors)
    count, records = ctypes.c_int(), (ctypes.c_int * 12 * 32)()
    call(f"Get{PASSES[pass_][0]}Algorithm_v7", *forced.problem, 32, ctypes.byref(count), records)
    listed = {record[0] for record in records[: count.value]}
    assert listed and listed <= set(range(len(names))), (pass_, listed)
    print(pass_, sorted(listed))
"""


def test_every_algorithm_that_cudnn_lists_is_a_variant():
    command = [sys.executable, "-c", LIST_ALGORITHMS]
    done = subprocess.run(command, cwd=ROOT / "scenarios", env=environment(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(
    "problem",
    [
        ["kernel_h=3", "kernel_w=3", "pad_h=1", "pad_w=1"],
        ["groups=2", "out_channels=6", "stride_h=2", "dilation_w=2", "pad_w=3"],
    ],
    ids=["3x3", "grouped"],
)
def test_forced_algorithms_run_their_own_kernels_and_agree_with_float64(problem):
    values = [f"--set={value}" for value in problem]
    cases = cli_json("scenario", "conv_algorithms", "--sweep", "--tf32=off", *values, *QUICK)[
        "cases"
    ]
    for case in cases:
        if case["status"] == "ok":
            algorithms = {kernel["algorithm"] for kernel in case["kernels"]}
            assert 0 < case["relative_error"] < 1e-4
            if case["variant"] != "eager":
                assert case["workspace_bytes"] >= 0
                assert ("FFT" in algorithms) == case["variant"].startswith("FFT")
        else:
            assert "does not support" in case["reason"]
    assert {case["status"] for case in cases} == {"ok", "skipped"}
    assert len({c["params"]["pass"] for c in cases if c["workspace_bytes"] is not None}) == 3


def test_grid_sample_proves_its_back_ends():
    cases = cli_json("scenario", "grid_sample", "--set=align_corners=true,false", *QUICK)["cases"]
    for case in cases:
        cudnn = case["variant"] == "cudnn"
        assert (case["status"] == "skipped") == (cudnn and not case["params"]["align_corners"])
        if case["status"] == "ok":
            assert any("bilinear_sampler" in kernel["name"] for kernel in case["kernels"]) == cudnn
            assert (case["device_time_us"] is None) == (case["device"] == "cpu")
            assert case["proved"]


def test_depthwise_precision_shows_the_slip_and_the_fallback():
    cases = cli_json("scenario", "depthwise_precision", "--set=size=256", *QUICK)["cases"]
    assert ["native_fallback" in codes(case) for case in cases] == [False] * 2 + [True] * 4
    assert ["unequal_work" in codes(case) for case in cases] == [False] * 4 + [True] * 2


def test_the_flush_is_not_in_a_cold_case():
    options = ["--cold", "--set=pass=forward", "--variants=eager,cuda_graph", "--gpus=0"]
    for case in cli_json("scenario", "depthwise", *options, *QUICK)["cases"]:
        assert [(kernel["role"], kernel["calls"]) for kernel in case["kernels"]] == [("forward", 1)]
        assert case["device_uuid"].startswith("GPU-")
