"""Plans that go through real Inductor, which needs a C++ compiler on a CPU."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import profiler
from profiler.tuning.rewrites.folding import fold_width
from profiler.tuning.rewrites.layout import channels_last
from tests.tuning.support import (
    COMPILED,
    by_name,
    clock,
    is_rewritten,
    ops_run_by,
    plan_for,
    tuned_copy,
)

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++"), reason="needs g++"),
    pytest.mark.filterwarnings("error:The tuned"),
]
SHAPE = (2, 8, 12, 12)
NET = "Sequential(Conv2d(8, 8, 3, padding=1), BatchNorm2d(8), SiLU(), Dropout()).eval()"


def net():
    return eval(NET, vars(nn))


@pytest.fixture(scope="module")
def tuned():
    with clock(by_name("fold_width", "inductor", "layers chosen")):
        return profiler.tune(net(), torch.randn(SHAPE), budget=1000)


def test_the_recipe_and_our_compiled_plans_are_tried_and_shown(tuned):
    found = tuned.report.to_dict()
    compiled = {
        it["rewrites"][0]: it["outcome"] for it in found["tries"] if "inductor" in it["rewrites"]
    }
    assert (compiled["layers chosen for the compiler"], compiled["the recipe"]) == ("won", "slower")
    assert min(found["recipe_compile_s"], found["compile_s"]) > 0
    assert (found["gain"], found["recipe_us"] / found["tuned_us"]) == (4, 2)
    rows = [line.split("  ")[0].strip() for line in repr(tuned.report).splitlines()]
    assert {"eager", "the recipe", "tuned"} <= set(rows)
    assert "freezing" not in repr(tuned.report)


def test_a_budget_with_no_room_for_compiling_says_so():
    with clock():
        found = profiler.tune(net(), torch.randn(SHAPE), budget=5).report.to_dict()
    assert found["recipe_us"] is None
    assert "no room for compiling" in found["notes"][0]


@torch.no_grad()
def test_a_compiled_plan_follows_new_weights_and_changes_no_setting(tuned):
    x = torch.randn(SHAPE)
    for _ in range(2):
        original = net()
        original[1].running_var.uniform_(0.5, 2)
        for ours, theirs in zip(
            *(it.state_dict().values() for it in (tuned, original)), strict=True
        ):
            ours.data.copy_(theirs)
        torch.testing.assert_close(tuned(x), original(x), atol=1e-5, rtol=0, check_stride=True)
        assert not {"aten::silu", "aten::silu_", "aten::rsqrt"} & ops_run_by(tuned, x).keys()
    config = torch._inductor.config
    assert (config.freezing, config.fallback_random, config.layout_optimization) == (
        False,
        False,
        True,
    )


def test_a_plan_restarts_from_the_cache(tuned):
    tuned.save("plan.json")
    script = f"""
import torch, profiler
from torch.nn import *
from torch._dynamo.utils import counters
profiler.apply({NET}, "plan.json", torch.randn{SHAPE})
print(counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""
    for _start in range(2):
        done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
        if done.stdout.split() == ["2", "0"]:  # The weights are prepared by a graph of their own.
            return
    pytest.fail(done.stdout + done.stderr)


@torch.no_grad()
def test_without_a_working_compiler_it_keeps_its_rewrites(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("No compiler was found.")

    monkeypatch.setattr("torch._inductor.standalone_compile", fail)
    original, x = net(), torch.randn(SHAPE)
    with pytest.warns(UserWarning, match="without Inductor.*No compiler"):
        fast = profiler.with_plan(original, plan_for(original, x, call_rewrites=COMPILED), x)
    torch.testing.assert_close(fast(x), original(x))
    assert is_rewritten(fast, x)


class Slicing(nn.Conv2d):
    """Each `as_strided`, its own or a layout's, reads a view that starts inside its storage."""

    def forward(self, x):
        y = super().forward(x[1:].clone())
        channel = y.cos()[:, 1:2]
        joined = torch.cat([y[1:].clone(), y[:-1].sin()], dim=1)
        return channel.as_strided(channel.shape, channel.stride()).exp(), joined


@torch.no_grad()
def test_a_compiled_plan_reads_a_slice_from_its_own_start():
    model = Slicing(4, 4, 3, padding=1)
    x = torch.randn(4, 4, 8, 8).to(memory_format=torch.channels_last)
    steps = ((channels_last,), (fold_width, 2))
    tuned = tuned_copy(model, x, call_rewrites=COMPILED, steps=steps)
    torch.testing.assert_close(tuned(x), model(x))


class Drawing(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x).tanh()
        drawn = [torch.rand_like(y), torch.bernoulli(y.sigmoid()), torch.empty_like(y).normal_()]
        dropped = [nn.functional.dropout(it) for it in (y, y[:, 1:], y.transpose(1, 3))]
        return [it + 1 for it in (*drawn, *dropped, nn.functional.dropout2d(y))]


@torch.no_grad()
def test_a_compiled_plan_draws_the_same_numbers_in_another_layout():
    model, x = Drawing(4, 4, 3), torch.randn(2, 4, 8, 8)
    results = []
    for each in (tuned_copy(model, x, call_rewrites=COMPILED), model):
        torch.manual_seed(0)
        results.append(each(x))
    torch.testing.assert_close(*results)
