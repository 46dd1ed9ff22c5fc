"""The ops beside a layer that the general kernel takes over."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import profiler
from profiler.explain.ops.conv_arguments import read_convolution
from profiler.trace.reader import read_trace
from profiler.tuning.layer import call_with_conversions
from profiler.tuning.rewrite import apply_steps, exact_steps, is_generated
from profiler.tuning.rewrites.banded import rolling_kernel
from profiler.tuning.rewrites.folding import fold_width
from profiler.tuning.rewrites.general import general_kernel
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.neighbours import (
    fuse_concatenation,
    fuse_input_activation,
    fuse_pixel_shuffle,
)
from profiler.tuning.rewrites.padding import pad_channels
from tests.tuning.support import (
    COMPILED,
    DEVICE,
    TRACED,
    by_name,
    clock,
    is_rewritten,
    matches_in,
    ops_run_by,
    plan_of,
)
from tests.tuning.test_kernels import EPILOGUES, TOLERANCES, exact_in_tf32, make_layer

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:The tuned")

NEIGHBOURS = (fuse_input_activation,), (fuse_pixel_shuffle,), (fuse_concatenation,)
KERNEL = (channels_last,), (general_kernel, 64, 16, 1, "plain")
ON_BOTH = pytest.mark.parametrize(
    "device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE == "cuda"))]
)


@pytest.mark.parametrize("kind", ["activation", "concatenation", "shuffle"])
@settings(max_examples=6)
@given(data=st.data())
def test_each_is_right_at_odd_sizes(kind, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    rank = 2 if kind == "shuffle" else data.draw(st.integers(1, 3))
    parts = data.draw(st.lists(st.sampled_from([16, 32]), min_size=2, max_size=3))
    factor, transposed = data.draw(st.integers(2, 3)), data.draw(st.booleans())
    slope = data.draw(st.sampled_from([0.25, 0.5]))
    more = {
        "activation": {"input_activation": (torch.ops.aten.leaky_relu_, (slope,), {})},
        "concatenation": {"input_parts": tuple(parts)},
        "shuffle": {"shuffle": factor},
    }[kind]
    inputs, outputs = sum(parts) if kind == "concatenation" else 20, 2 * factor**2
    taps = [1, 2, 2][-rank:]
    weight = exact_in_tf32((*((inputs, outputs) if transposed else (outputs, inputs)), *taps)) / 8
    shape = 2, inputs, *(data.draw(st.integers(2, 5)) for _ in range(rank))
    layer = make_layer(
        shape,
        weight.to(DEVICE, torch.float16),
        [1] * rank,
        [int(not transposed)] * rank,
        output_padding=[0] * rank if transposed else None,
        bias=torch.randn(outputs).to(DEVICE, torch.float16),
        activation=data.draw(st.sampled_from(EPILOGUES)),
        **more,
    )
    rows = 1 if transposed else data.draw(st.integers(1, 2))
    steps = exact_steps(layer, [KERNEL[0], (general_kernel, 64, 32, rows, "tiles"), *NEIGHBOURS])
    rewritten, x = apply_steps(layer, steps), exact_in_tf32(shape).to(layer.weight)
    assert (len(steps), rewritten.neighbour_names) == (3, ())
    wide = layer.with_tensors([it.double() for it in layer.tensors])
    torch.testing.assert_close(
        call_with_conversions(rewritten, [x]).double(),
        call_with_conversions(wide, [x.double()]),
        rtol=TOLERANCES[torch.float16],
        atol=1e-4,
    )


class Upscaler(nn.Module):
    """It has dense concatenations, a scaled residual, an activation first, and a pixel shuffle."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(16, 16, 1), nn.Conv2d(32, 16, (1, 2), padding=(0, 1))
        self.third, self.last = nn.Conv2d(48, 16, 1), nn.Conv2d(16, 8, (2, 1))

    def forward(self, x):
        joined = torch.cat([x, self.first(x).relu()], 1)
        y = self.third(torch.cat([joined, self.second(joined)[..., 1:]], -3)) * 0.25 + x
        return F.pixel_shuffle(self.last(F.leaky_relu(y, 0.5)), 2).tanh(), y


def upscaler(device):
    torch.manual_seed(0)
    return Upscaler().to(device, torch.float16), torch.randn(2, 16, 3, 5).to(device, torch.float16)


@ON_BOTH
@pytest.mark.parametrize("call_rewrites", [TRACED, COMPILED], ids=["traced", "compiled"])
@pytest.mark.parametrize("varies", [False, True], ids=["fixed", "varying"])
@torch.no_grad()
def test_a_plan_runs_none_of_them_by_itself(device, call_rewrites, varies):
    net, x = upscaler(device)
    layers = [it.layer for it in matches_in(net, x, blocks=("fold_scale",))]
    plan = plan_of(layers, [x], call_rewrites, (*KERNEL, *NEIGHBOURS))
    plan["examples"][0]["blocks"] = ["fold_scale"]
    if varies:
        plan["any_size"] = plan["examples"][0] | {"input_shapes": []}
        for site in plan["any_size"]["sites"]:
            site["steps_without_kernels"] = []
    tuned, graphs = profiler.apply(copy.deepcopy(net), plan), set()
    for size in [(4, 7), (5, 3)] if varies else [(3, 5)]:
        x = torch.randn(2, 16, *size).to(x)
        for module in (net, tuned):
            module.third.weight.data.mul_(-1)
        torch.testing.assert_close(tuned(x), net(x), atol=4e-3, rtol=0, check_stride=True)
        graphs.add(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    ops = ops_run_by(tuned, x)
    assert not any(ops[f"aten::{it}"] for it in ("cat", "leaky_relu", "pixel_shuffle", "add"))
    assert (ops["fuseprof::joined_convolution_add"], len(graphs)) == (1, 1)


class Vocoder(nn.Module):
    """Each layer's output is activated for the next, and also added to a later one's."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(16, 16, 3, padding=1) for _ in range(4))

    def forward(self, x):
        def block(index, x):
            return self.layers[index](F.leaky_relu(x, 0.1)) + x

        x = self.layers[0](x)
        return block(2, block(1, x)) * block(3, x).sigmoid()


@ON_BOTH
@pytest.mark.parametrize(
    "steps", [KERNEL, [(channels_last,), (rolling_kernel, 2, 64, 3, 1)], [(fold_width, 2)]]
)
@torch.no_grad()
def test_a_kernel_undoes_the_activation_of_its_residual(device, steps):
    torch.manual_seed(0)
    net, x = Vocoder().to(device, torch.float16), torch.randn(2, 16, 9).to(device, torch.float16)
    layers = [it.layer for it in matches_in(net, x, blocks=("activate_first",))]
    assert [it.epilogue_names[1:] for it in layers] == [
        ("leaky_relu",),
        ("leaky_add", "leaky_relu"),
        ("leaky_add",),
        ("leaky_add",),
    ]
    plan = plan_of(layers, [x], TRACED, steps)
    plan["examples"][0]["blocks"] = ["activate_first"]
    tuned = profiler.apply(copy.deepcopy(net), plan)
    torch.testing.assert_close(tuned(x), net(x), atol=4e-3, rtol=0, check_stride=True)
    assert bool(ops_run_by(tuned, x)["aten::leaky_relu"]) != is_generated(steps)


@pytest.mark.parametrize("steps", [[(channels_last,)], [(pad_channels, 5), (fold_width, 2)]])
@torch.no_grad()
def test_other_rewrites_still_compute_them(steps):
    net, x = (it.double() for it in upscaler("cpu"))
    plan = plan_of([it.layer for it in matches_in(net, x)], [x], TRACED, steps)
    tuned = profiler.apply(copy.deepcopy(net), plan)
    torch.testing.assert_close(tuned(x), net(x), check_stride=True)
    assert is_rewritten(tuned, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda conv, x: conv(joined := torch.cat([x, x], 1)) + joined.sum(),
        lambda conv, x: conv(torch.cat([x.repeat(1, 2, 1, 1), x.repeat(1, 2, 1, 1)], 2)),
        lambda conv, x: conv(torch.cat([x, x.half()], 1)),
        lambda conv, x: conv((x.repeat(1, 2, 1, 1) + 1).relu()),
        lambda conv, x: F.pixel_shuffle(y := conv(x.repeat(1, 2, 1, 1)), 2).sum() + y,
    ],
    ids=["read elsewhere", "along the height", "two dtypes", "after another op", "used twice"],
)
def test_what_would_save_no_pass_is_left(forward):
    class Net(nn.Conv2d):
        def forward(self, x):
            return forward(super().forward, x)

    [match] = matches_in(Net(32, 4, 1), torch.ones(1, 16, 2, 2))
    assert match.layer.neighbour_names == ()


def test_none_follows_a_change_of_the_channels():
    net, x = upscaler(DEVICE)
    for match in matches_in(net, x):
        steps = (pad_channels, 64), *KERNEL
        assert exact_steps(match.layer, [*steps, *NEIGHBOURS]) == steps


@torch.no_grad()
def test_a_search_finds_them_and_a_trace_shows_the_whole_input(monkeypatch):
    monkeypatch.setenv("FUSEPROF_GENERATED_KERNELS", "1")
    monkeypatch.setattr("profiler.tuning.search.stages.may_compile", lambda *_: False)
    net, x = upscaler(DEVICE)
    with clock(by_name("general_kernel", "fuse_", "dynamo")):
        tuned = profiler.tune(net, x, budget=1000)
    found = str(tuned.report.to_dict()["layers"])
    assert all(it in found for it in ("fuse_concatenation", "fuse_pixel_shuffle", "16+16+16"))
    with torch.profiler.profile(record_shapes=True) as profile:
        tuned(x)
    profile.export_chrome_trace("trace.json")
    ops = [op for op in read_trace(Path("trace.json")).ops if "joined" in op.name]
    assert all(read_convolution(op.name, op.inputs).input[1] in (32, 48) for op in ops)
    assert ops or DEVICE == "cuda"  # There, a CUDA graph hides the ops.


@torch.no_grad()
def test_a_long_chain_of_dense_concatenations_compiles_at_once():
    class Dense(nn.Conv1d):
        def forward(self, x):
            return super().forward(torch.cat([x, x], 1)) + x

    net = nn.Sequential(*(Dense(32, 16, 1) for _ in range(24)), nn.Conv1d(16, 16, 1), nn.Mish())
    net, x = net.to(DEVICE, torch.float16), torch.randn(1, 16, 2).to(DEVICE, torch.float16)
    plan = plan_of([it.layer for it in matches_in(net, x)], [x], COMPILED, (*KERNEL, *NEIGHBOURS))
    tuned, y = profiler.apply(copy.deepcopy(net), plan), net(x)
    torch.testing.assert_close(tuned(x), y, atol=0.02 * y.abs().max(), rtol=0)
    assert ops_run_by(tuned, x)["fuseprof::joined_convolution_add"] == 24
