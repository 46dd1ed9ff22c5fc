import copy
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import profiler
from profiler.jobs.caller_state import preserve_process_state
from profiler.measure.accuracy import compare_outputs, recheck_against_float64
from tests.support import HOSTILE, SAMPLE, cli_json, environment, explained, recorded

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def small(device="cpu"):
    layers = [nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Dropout()]
    return nn.Sequential(*layers).to(device)


def state(net, x):
    tensors = [x, *net.state_dict().values(), *(p.grad for p in net.parameters())]
    cuda = torch.cuda.get_rng_state().tolist() if x.is_cuda else None
    return {
        "tensors": [(t.tolist(), t.data_ptr(), t.stride(), t.requires_grad) for t in tensors],
        "modules": [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in net.modules()
        ],
        "random": (
            random.getstate(),
            numpy.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            cuda,
        ),
        "flags": (
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.allow_tf32,
            torch.is_grad_enabled(),
        ),
        "process": (dict(os.environ), Path.cwd(), list(warnings.filters), torch.get_num_threads()),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda net: net, lambda net: lambda x: net(x)], ids=["module", "closure"]
)
def test_the_caller_finds_everything_as_it_was(device, backward, wrap):
    net, x = small(device), torch.randn(2, 4, 8, 8, device=device)
    net(x.clone()).sum().backward()
    profiler.profile(torch.relu, x, variants="eager", max_time=0.01)  # torch's own first imports
    torch.manual_seed(5)
    before = copy.deepcopy(state(net, x))
    result = profiler.profile(wrap(net), x, backward=backward, max_time=0.02)
    assert state(net, x) == before
    assert "failed" not in {case.status for case in result.cases}, result
    assert {conv.pass_ for conv in result.cases[0].convs} == (
        {"forward", "backward"} if backward else {"forward"}
    )
    assert list(Path().iterdir()) == []


def test_a_model_that_keeps_state_in_buffers_is_checked_from_its_first_state():
    torch.manual_seed(0)
    net = nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(4, 4, 3)))
    x = torch.randn(2, 4, 8, 8)
    net(x)  # which leaves a computed weight on it
    [case] = profiler.profile(net, x, backward=True, variants="eager", max_time=0.02).cases
    assert (case.status, case.relative_error) == ("ok", 0)


def test_rounding_that_a_model_magnifies_passes_and_a_wrong_result_does_not():
    exact = [torch.linspace(1, 2, 100, dtype=torch.float64)]
    eager, near, wrong = ([(exact[0] * factor).float()] for factor in (1.01, 0.99, 1.1))
    for outputs, passes in ((near, True), (wrong, False)):
        verdict = compare_outputs(outputs, eager, set(), tf32=False, reference_in_float64=False)
        assert verdict.failure
        assert (recheck_against_float64(verdict, outputs, eager, exact).failure is None) == passes


@pytest.mark.parametrize(("eager_error", "tolerance"), [(2e-4, 6e-4), (0.05, None)])
def test_a_check_is_never_widened_until_it_cannot_fail(eager_error, tolerance):
    exact = [torch.linspace(1, 2, 100, dtype=torch.float64)]
    eager, outputs = ([(exact[0] * (1 + sign * eager_error)).float()] for sign in (1, -1))
    failed = compare_outputs(outputs, eager, set(), tf32=False, reference_in_float64=False)
    result = recheck_against_float64(failed, outputs, eager, exact)
    assert result.tolerance == (tolerance and pytest.approx(tolerance, rel=0.01))
    assert ("could not be checked" in result.warning) == (tolerance is None)


def test_a_flag_that_the_function_changes_is_put_back():
    def meddling(x):
        torch.backends.cudnn.benchmark = True
        return x + 1

    [case] = profiler.profile(meddling, torch.ones(2), variants=["eager"], max_time=0.01).cases
    assert (case.status, torch.backends.cudnn.benchmark) == ("failed", False)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda: setattr(torch.backends.cudnn, "allow_tf32", not torch.backends.cudnn.allow_tf32),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_tf32_flags_are_put_back_whichever_way_they_were_set(meddle):
    def flags():
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        precisions = [each.fp32_precision for each in (cudnn, cudnn.conv, cudnn.rnn, matmul)]
        return cudnn.allow_tf32, matmul.allow_tf32, torch.get_float32_matmul_precision(), precisions

    before = flags()
    with preserve_process_state(torch.device("cpu")):
        meddle()
    assert flags() == before


def test_a_result_prints_converts_saves_and_compares():
    net, x = small(), torch.randn(2, 4, 8, 16)[..., ::2]
    net.add_module(HOSTILE[0], nn.Tanh())
    with torch.inference_mode():
        result = profiler.profile(net, x, variants=["eager"], max_time=0.02, out="o")
    assert result.to_dict() == cli_json("show", "o") == profiler.load_run("o").to_dict()
    assert "CPU median" in str(result)
    assert "<table>" in result._repr_html_()
    assert "<img" not in result._repr_html_()
    assert result.cases[0].convs[0].layout == "strided"
    assert result.to_dataframe().median_us.tolist() == [result.cases[0].median_us]
    assert HOSTILE[0] in result.to_dataframe("module").name.tolist()
    same = profiler.compare(result, Path("o"), fail_above=0)
    assert (same.geomean_ratio, same.failed, same.to_dataframe().verdict.tolist()) == (
        1,
        False,
        ["same"],
    )


def test_reading_a_trace_gives_what_the_command_line_does():
    path = recorded("resnet50_train_amp_nchw")
    trace = profiler.read_trace(path, by="conv")
    assert trace.to_dict() == explained(path, "--by=conv")
    assert trace.to_dataframe().flops.sum() == sum(row.flops for row in trace.rows)
    assert trace.findings[0].code in repr(trace)
    assert profiler.compare(trace, path).geomean_ratio == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: profiler.profile(small().state_dict(), torch.ones(1)), "not a state dict"),
        (lambda: profiler.profile(small()), "takes 1 input"),
        (lambda: profiler.profile(small(), torch.ones(1, 3, 8, 8)), "needs 4 channels, not 3"),
        (lambda: profiler.profile(small(), torch.ones(1, device="meta")), "are on meta"),
        (
            lambda: profiler.profile(torch.relu, torch.ones(1), variants=["scrip"], out="o"),
            "'script'",
        ),
        (lambda: profiler.read_trace("absent.json"), "absent.json"),
        (lambda: profiler.read_trace(recorded("algo_fft"), by="kernels"), "'kernel'"),
        (lambda: profiler.load_run(SAMPLE).to_dataframe("convs"), "'conv'"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(profiler.InputError, match=cause):
        call()
    assert list(Path().iterdir()) == []


def test_code_with_no_file_and_no_main_guard():
    code = f"""
import sys, profiler
print("once", len(profiler.load_run({str(SAMPLE)!r}).cases), "torch" in sys.modules)
import torch
def double(x):
    return torch.relu(x + x)
print(profiler.profile(double, torch.ones(8), max_time=0.02))
"""
    done = subprocess.run(
        [sys.executable], input=code, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not any(noise in done.stderr for noise in ("Traceback", "Warning", "profiler_start"))
    assert done.stdout.count("once 6 False") == 1
    assert "Traced" in done.stdout
