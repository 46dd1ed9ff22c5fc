"""Recording part of a program, and the inputs and steps that real models have."""

import copy
import gzip
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.jobs.loops.block import MAX_RECORDED_STEPS
from tests.support import cli_json, refused
from tests.tuning.support import clock

QUICK = {"variants": ["eager"], "max_time": 0.1}


def training():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    optimiser = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 1)

    def step(x):
        optimiser.zero_grad()
        net(x).square().sum().backward()
        optimiser.step()
        scheduler.step()

    return step, (net, optimiser, scheduler), torch.randn(2, 3, 8, 8)


def test_a_block_is_recorded_step_by_step():
    step, _, x = training()
    with profiler.record(out="o") as recording:
        with pytest.raises(profiler.InputError, match="after the `with`"):
            _ = recording.result
        for _ in range(4):
            step(x)
            step(x)
            profiler.step()
    result = recording.result
    assert (len(result.breakdown), result.step_us) == (4, None)
    assert [row.calls for row in result.cases[0].convs] == [2, 2]
    assert "under the profiler" in repr(result)
    assert profiler.compare("o", result).geomean_ratio == 1
    profiler.step()
    assert not torch.autograd._profiler_enabled()


def test_a_long_block_is_also_timed_with_no_profiler():
    step, _, x = training()
    with profiler.record() as recording:
        for _ in range(MAX_RECORDED_STEPS + 10):
            step(x)
    assert len(recording.result.breakdown) == MAX_RECORDED_STEPS
    assert recording.result.step_us
    assert [*Path().iterdir()] == []


def test_a_block_that_fails_keeps_its_recording():
    with pytest.raises(KeyError), profiler.record() as recording:
        torch.ones(8, 8) @ torch.ones(8, 8)
        raise KeyError
    assert "aten::mm" in [row.name for row in recording.result.cases[0].kernels]
    with torch.profiler.profile(), pytest.raises(profiler.InputError, match="already recording"):
        profiler.record().__enter__()


def test_a_profiler_object_is_read_and_can_still_export():
    step, _, x = training()
    with torch.profiler.profile(record_shapes=True) as profile:
        with pytest.raises(profiler.InputError, match="no trace yet"):
            profiler.read_trace(profile)
        for _ in range(3):
            step(x)
    result = profiler.read_trace(profile, by="conv")
    assert ([row.calls for row in result.rows], len(result.breakdown)) == ([3, 3], 2)
    assert profiler.compare(result, profiler.read_trace(profile)).geomean_ratio == 1
    profile.export_chrome_trace("mine.json.gz")
    assert b"aten::conv2d" in gzip.decompress(Path("mine.json.gz").read_bytes())
    with pytest.raises(profiler.InputError, match="not a int"):
        profiler.read_trace(3)


@pytest.mark.parametrize("form", ["closure", "method", "arguments"])
@pytest.mark.parametrize("warm", [False, True])
def test_profiling_a_step_leaves_what_it_trains_as_it_was(form, warm):
    step, parts, x = training()

    class Trainer:
        def __init__(self):
            self.net, self.optimiser, self.scheduler = parts

        def train(self, x):
            given(self.net, self.optimiser, x)
            self.scheduler.step()

    def given(net, optimiser, x):
        net(x).sum().backward()
        optimiser.step()

    if warm:
        step(x)

    def state():
        gradients = [weight.grad for weight in parts[0].parameters()]
        return copy.deepcopy([gradients, *(each.state_dict() for each in parts)])

    before = state()
    call = {"closure": (step,), "method": (Trainer().train,), "arguments": (given, *parts[:2])}
    result = profiler.profile(*call[form], x, **QUICK)
    assert {"forward", "backward", "optimiser"} <= result.breakdown[0].parts.keys()
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert parts[1].param_groups[0]["params"][0] is parts[0][0].weight


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 31, padding=15, groups=8)

    def forward(self, images, extras=None, *, mask, out=1.0):
        return self.conv(sum(images) + (extras["bias"] if extras else 0)) * mask * out


def test_profile_and_tune_take_keywords_lists_and_dicts():
    net, x = Masked(), torch.randn(1, 8, 24, 24)
    inputs = {"images": [x, x], "extras": {"bias": x}, "mask": x > 0}
    cases = profiler.profile(net, **inputs, kwargs={"out": 2.0}, max_time=0.1).cases
    assert [case.status for case in cases] == ["ok", "skipped", "skipped"]
    assert [row.name for row in cases[0].modules if row.flops] == ["conv"]
    assert profiler.profile(net, **inputs, backward=True, **QUICK).cases[0].status == "ok"
    with clock():
        tuned = profiler.tune(net, **inputs, out=2.0)
    with torch.autograd.profiler.profile() as profile:
        y = tuned(**inputs, out=2.0)
    assert "aten::conv2d" not in {event.name for event in profile.function_events}
    torch.testing.assert_close(y, net(**inputs, out=2.0), atol=1e-4, rtol=0)
    for call in (profiler.profile, profiler.tune):
        with pytest.raises(profiler.InputError, match="varients"):
            call(net, **inputs, varients=["eager"])


@pytest.mark.parametrize("form", ["wrapped", "in place", "inside"])
def test_a_compiled_model_is_not_compiled_again_inside_the_trace(form):
    while_tracing = []

    def backend(graph, inputs):
        while_tracing.append(torch.autograd._profiler_enabled())
        return graph

    torch.compiler.reset()
    net = Masked()
    if form == "in place":
        net.compile(backend=backend)
    elif form == "inside":
        net.conv = torch.compile(net.conv, backend=backend)
    else:
        net = torch.compile(net, backend=backend)
    x = torch.randn(1, 8, 8, 8)
    [case] = profiler.profile(net, [x], mask=x, **QUICK).cases
    assert case.status == "ok"
    assert while_tracing
    assert not any(while_tracing)


def test_a_models_class_takes_arguments_on_the_command_line():
    Path("net.py").write_text(
        "from torch import nn\nclass Net(nn.Conv2d):\n"
        "    def __init__(self, width, kernel=1, name=''):\n"
        "        super().__init__(3, width, kernel)\n"
    )
    options = ["--input=1x3x8x8", "--device=cpu", "--variants=eager", "--max-time=0.1"]
    [case] = cli_json("model", "net.py:Net(5, kernel=(3, 2), name='a/b.py')", *options)["cases"]
    assert case["convs"][0]["weight"] == [5, 3, 3, 2]
    assert "'net.py:Net(width=…)'" in refused("model", "net.py:Net", *options)
    assert "plain values" in refused("model", "net.py:Net(open('x', 'w'))", *options)
    assert "unexpected keyword" in refused("model", "net.py:Net(5, size=1)", *options)


def test_an_error_in_a_module_that_is_called_by_keyword_is_a_whole_sentence():
    class Inner(torch.nn.Module):
        def forward(self, ids=None):
            raise ValueError("bad ids")

    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x):
            return self.inner(ids=x)

    with pytest.raises(profiler.InputError, match=r"\(inner\) cannot take its arguments: Value"):
        profiler.profile(Outer(), torch.randn(2, 3), variants=["eager"])


def test_under_cpu_autocast_torchscript_is_measured_in_that_dtype_or_skipped_with_the_reason():
    def cases(*layers):
        with torch.autocast("cpu", torch.bfloat16):
            model, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 8, 32)
            return profiler.profile(model, x, max_time=0.02).cases

    for case in cases(torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(8, 8, 3))):
        assert (case.params["autocast"], case.convs[0].dtype) == ("bfloat16", "bfloat16")
    eager, *scripted = cases(torch.nn.Conv1d(8, 8, 3), torch.nn.GroupNorm(2, 8))
    assert (eager.status, [case.status for case in scripted]) == ("ok", ["skipped"] * 2)
    assert all("rules of its own" in case.reason for case in scripted)
