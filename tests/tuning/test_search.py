"""Half precision, several examples, and a budget that holds."""

import csv
import runpy
import time
from pathlib import Path
from resource import RLIMIT_FSIZE, getrlimit, setrlimit

import pytest
import torch
from torch import nn

import profiler
from profiler.tuning import estimates, search_log
from profiler.tuning.runtime import program
from profiler.tuning.runtime.capture import capture
from profiler.tuning.runtime.matching import find_layers
from tests.support import by_variant, cli, cli_json, refused

SLOW = "Conv2d(8, 8, 31, padding=15, groups=8)"


def slow_layer():
    return nn.Conv2d(8, 8, 31, padding=15, groups=8).eval()


def whole_tries(tuned):
    return [each for each in tuned.report.to_dict()["tries"] if each["layer"] is None]


@pytest.fixture
def underflowing(monkeypatch):
    """On a CPU with float16 instructions, oneDNN would leave these layers nothing to gain."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Conv2d(8, 8, 31, padding=15, groups=8, bias=False) for _ in range(3)))
    for conv in net:
        conv.weight.detach().mul_(0.01)
    net, x = net.half(), torch.randn(1, 8, 24, 24).half()
    assert net(x).abs().max() < 1e-6
    return net, x


def test_an_output_that_underflows_does_not_make_every_plan_wrong(underflowing):
    tuned = profiler.tune(*underflowing)
    assert {each["outcome"] for each in whole_tries(tuned)} <= {"won", "slower"}
    assert tuned.gain
    assert "rescaled weights" in tuned.report.to_dict()["notes"][0]


def test_a_wrong_plan_is_caught_although_the_output_underflows(underflowing, monkeypatch):
    def slow_start(*args):
        monkeypatch.setattr(search_log, "monotonic", lambda: time.monotonic() + 13)
        return capture(*args)

    # Even with most of the budget gone, this check is not left out.
    monkeypatch.setattr("profiler.tuning.example_search.capture", slow_start)

    def spoilt(fn, rewrites, examples):
        return lambda x: [1.2 * y for y in fn(x)]

    monkeypatch.setattr(program, "apply_call_rewrites", spoilt)
    tuned = profiler.tune(*underflowing)
    assert tuned.gain is None
    assert "with rescaled weights, relative error 0.2" in whole_tries(tuned)[0]["reason"]


def test_a_plan_is_checked_on_the_users_own_example(monkeypatch):
    example = torch.randn(2, 8, 40, 31)

    def spoilt(fn, rewrites, examples):
        return lambda x: [y + torch.equal(x, example) for y in fn(x)]

    monkeypatch.setattr(program, "apply_call_rewrites", spoilt)
    reasons = [each["reason"] for each in whole_tries(profiler.tune(slow_layer(), example))]
    assert reasons
    assert all("on the example" in reason for reason in reasons)


@torch.no_grad()
def test_each_example_gets_a_plan_of_its_own():
    net, inputs = slow_layer(), [torch.randn(batch, 8, 40, 31) for batch in (1, 4)]
    tuned = profiler.tune(net, inputs[0], also=inputs[1:], budget=16)
    found = tuned.report.to_dict()
    searches = [found, *found["also"]]
    assert [it["inputs"] for it in searches] == ["1x8x40x31 float32", "4x8x40x31 float32"]
    assert [it["kept_original"] for it in searches] == [False, False]
    assert "for 4x8x40x31 float32" in repr(tuned.report)
    tuned.save("fix.py")
    saved, limits = Path("fix.py").read_bytes(), getrlimit(RLIMIT_FSIZE)
    setrlimit(RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        with pytest.raises(profiler.InputError, match="File too large"):
            tuned.save("fix.py")
    finally:
        setrlimit(RLIMIT_FSIZE, limits)
    assert (Path("fix.py").read_bytes(), [*Path().glob(".*")]) == (saved, [])
    for fast in (tuned, runpy.run_path("fix.py")["apply"](net, inputs[1])):
        for x in (*inputs, torch.randn(3, 8, 40, 31)):
            torch.testing.assert_close(fast(x), net(x), atol=1e-4, rtol=0)
            with torch.autograd.profiler.profile() as profile:
                fast(x)
            assert "aten::conv2d" not in {event.name for event in profile.function_events}


def test_a_list_can_be_an_input():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = slow_layer()

        def forward(self, tensors):
            return self.conv(sum(tensors))

    net, (a, b) = Summing(), ([torch.randn(n, 8, 24, 24)] * 2 for n in (1, 2))
    tuned = profiler.tune(net, a, also=[b])
    assert [each["inputs"].count("2x8") for each in tuned.report.to_dict()["also"]] == [2]
    torch.testing.assert_close(tuned(b), net(b), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("also", "message"),
    [
        (torch.ones(1, 8, 9, 9), "list of examples"),
        ([torch.ones(1, 3, 9, 9)], "needs 8 channels"),
        ([(torch.ones(1, 8, 9, 9),) * 2], "takes 1 input"),
    ],
)
def test_a_bad_further_example_is_refused(also, message):
    with pytest.raises(profiler.InputError, match=message):
        profiler.tune(slow_layer(), torch.ones(1, 8, 9, 9), also=also)


def test_further_examples_on_the_command_line():
    command = ["layer", SLOW, "--input=1x8x40x31", "--device=cpu", "--max-time=0.1"]
    run = cli_json(*command, "--variants=tuned", "--tune", "--also=4x8x24x24")
    [further] = by_variant(run)["tuned"]["tuning"]["also"]
    assert (further["inputs"], further["kept_original"]) == ("4x8x24x24 float32", False)
    table = cli("show", "--by=tuning", "--format=csv").stdout.splitlines()
    assert {row["example"] for row in csv.DictReader(table)} == {"", further["inputs"]}
    assert "Add --tune" in refused(*command, "--also=4x8x24x24")
    assert "Cannot read the input" in refused(*command, "--tune", "--also=big")
    failed = cli(*command, "--variants=eager", "--tune", "--also=4x3x9x9", "--by=tuning", status=1)
    assert "needs 8 channels" in failed.stderr
    assert "Measure with --tune" not in failed.stdout


@pytest.fixture
def three_second_calls(monkeypatch):
    """Makes each convolution of torch's add 3 s to the clocks, so that no test has to wait."""
    skipped = []

    def later(clock):
        return lambda: clock() + sum(skipped)

    class Slow(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default and args[1].size(-1) == 31:
                skipped.append(3)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(estimates, "compile_s", lambda captured: 1000)
    monkeypatch.setattr(search_log, "monotonic", later(lambda: 0))
    monkeypatch.setattr("profiler.measure.timing.perf_counter", later(time.perf_counter))
    with Slow():
        yield


@pytest.mark.parametrize("budget", [2, 8, 14, 20, 40, None])
def test_a_slow_call_leaves_time_for_tries_or_gives_the_true_reason(three_second_calls, budget):
    tuned = profiler.tune(slow_layer(), torch.randn(1, 8, 24, 24), budget=budget)
    found = tuned.report.to_dict()
    assert found["seconds"] <= max(1.5 * found["budget_s"], found["budget_s"] + 3)
    if budget and budget < 20:
        assert "budget" in repr(tuned.report).partition("For inference")[0]
    else:
        assert found["layers"][0]["rewrites"] == ["fft"]


def test_the_cost_of_a_transposed_layers_zeros_is_foreseen():
    with torch.no_grad():
        net, x = nn.ConvTranspose1d(65, 1, 4096, 1024), torch.randn(12, 65, 40)
        [match] = find_layers(capture(net, [x]).graph)
    assert estimates.direct_products(match.layer) > 1000 * estimates.products(match.layer)
    found = profiler.tune(net, x).report.to_dict()
    tried = {each["rewrites"][-1] for each in found["tries"] if each["layer"] and each["rewrites"]}
    assert "overlap_add" in tried
    assert "channels_last" not in tried


def test_a_long_search_shows_its_progress(three_second_calls, monkeypatch, capsys):
    monkeypatch.setattr("profiler.views.progress.monotonic", search_log.monotonic)
    profiler.tune(slow_layer(), torch.randn(1, 8, 24, 24))
    assert "Tuning Conv2d: " in capsys.readouterr().err
