"""The sums that a kernel takes of its own output, for the norm that follows it."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn

import profiler
from profiler.tuning.checks.comparison import WrongResult
from profiler.tuning.checks.layer_check import LayerCheck
from profiler.tuning.kernels import channel_sums
from profiler.tuning.kernels.general_setup import row_axis
from profiler.tuning.layer import transform_operands
from profiler.tuning.rewrite import Pass, apply_steps, exact_steps, is_exact
from profiler.tuning.rewrites.banded import rolling_kernel, tiled_kernel
from profiler.tuning.rewrites.depth import stack_depth
from profiler.tuning.rewrites.folding import fold_width
from profiler.tuning.rewrites.general import general_kernel
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.neighbours import fuse_concatenation
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.rewrites.statistics import fuse_statistics
from profiler.tuning.runtime.choosing import check_steps
from profiler.tuning.search.generated import compile_side_by_side
from tests.tuning.support import (
    COMPILED,
    DEVICE,
    by_name,
    clock,
    matches_in,
    ops_run_by,
    plan_of,
    skip_code_generation,
)
from tests.tuning.test_general_kernel import layers_and_shapes
from tests.tuning.test_kernels import guarded, layers, make_layer, small_layer
from tests.tuning.test_neighbours import ON_BOTH

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:The tuned", "ignore:.*encountered in:RuntimeWarning")

LAST, SUMS, BLOCKS = (channels_last,), (fuse_statistics,), ("channel_statistics",)
GENERAL, ROLLING = (general_kernel, 64, 16, 1, "plain"), (rolling_kernel, 2, 64, 3, 2)


def assert_sums_are_those_of_its_output(layer, steps, mean):
    """A write out of bounds spoils the guard, and a sum that is never written stays NaN."""
    bias = torch.full([layer.output_shape[1]], mean).to(layer.weight)
    layer = replace(layer, bias=bias, feeds_norm=True)
    assume(is_exact(layer, [*steps, SUMS]))
    plain, rewritten, buffers = apply_steps(layer, steps), apply_steps(layer, [*steps, SUMS]), []

    def guarded_sums(y, parts):
        unset = channel_sums.empty_sums(y, parts).fill_(torch.nan)
        sums, buffer = guarded(unset, unset.stride(), 0)
        buffers.append(buffer)
        return sums

    shapes = (layer.input_shape, layer.output_shape)[: 1 + layer.has_residual]
    operands = transform_operands(rewritten, [torch.randn(it).to(bias) for it in shapes])
    with pytest.MonkeyPatch.context() as patch:
        for module in ("launch", "general_launch"):
            patch.setattr(f"profiler.tuning.kernels.{module}.empty_sums", guarded_sums)
        for _launch in range(1 + (DEVICE == "cuda")):  # A second one takes a shorter way.
            y, sums = rewritten.compute(rewritten, *[*operands, None][:2])
    torch.testing.assert_close(y, plain(*operands))
    assert buffers[-1].isfinite().sum() == sums.numel()
    by_channel = y.double().transpose(0, 1).reshape(y.size(1), layer.output_shape[0], -1)
    variances, means = torch.var_mean(by_channel.transpose(0, 1), 2, correction=0)
    found = channel_sums.moments_of_sums(sums, layer.output_shape).flatten(2)
    torch.testing.assert_close(found[0], means, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(found[1], variances, rtol=1e-3, atol=1e-6)


means = st.sampled_from([0.5, 1000.0])


@pytest.mark.parametrize("kind", ["dense", "rows", "depthwise"])
@pytest.mark.parametrize("loads", ["plain", "tiles"])
@settings(max_examples=4, suppress_health_check=[HealthCheck.filter_too_much])
@given(data=st.data(), mean=means)
def test_the_general_kernels_sums_are_right_at_odd_sizes(loads, kind, data, mean):
    small, [_, shape] = data.draw(layers_and_shapes(loads == "tiles", kind))
    like = make_layer(
        (2, *shape[1:]),
        small.weight,
        small.stride,
        small.padding,
        small.dilation,
        small.groups,
        output_padding=small.output_padding if small.transposed else None,
    )
    layer = replace(small, input_shape=like.input_shape, output_shape=like.output_shape)
    steps = [LAST, (general_kernel, 64, 16, 3 if kind != "dense" and row_axis(layer) else 1, loads)]
    kernel = apply_steps(layer, steps)
    programs = kernel.compute.launch.extent(kernel.input_shape).programs
    assume(DEVICE == "cuda" or programs * layer.weight[0, 0].numel() * shape[1] <= 16 * 120)
    assert_sums_are_those_of_its_output(layer, steps, mean)


@settings(max_examples=10)
@given(layers(None, 3), st.integers(1, 4), st.sampled_from([1, 3, 264]), means)
def test_the_rolling_kernels_sums_are_right_at_odd_sizes(layer, width, programs, mean):
    steps = [LAST, (rolling_kernel, width, 64, 3, programs)]
    assert_sums_are_those_of_its_output(layer, steps, mean)


@pytest.mark.parametrize(
    "steps",
    [
        [LAST],
        [LAST, (tiled_kernel, 1, 2, 64)],
        [(pad_channels, 8), LAST, GENERAL],
        [LAST, (fold_width, 2), GENERAL],
    ],
    ids=["cuDNN", "another kernel", "padded", "folded"],
)
def test_sums_need_a_kernel_that_has_them_and_the_models_own_channels(steps):
    layer = small_layer(1, feeds_norm=True)
    assert is_exact(layer, steps)
    assert not is_exact(layer, [*steps, SUMS])


def test_wrong_sums_fail_the_layers_check(monkeypatch):
    check, steps = LayerCheck(small_layer(1, feeds_norm=True), Pass.OUTPUT), (LAST, GENERAL, SUMS)
    check_steps(check, Pass.OUTPUT, steps)
    monkeypatch.setattr(
        "profiler.tuning.checks.layer_check.moments_of_sums",
        lambda sums, shape: channel_sums.moments_of_sums(sums.flip(0), shape),
    )
    with pytest.raises(WrongResult):
        check_steps(check, Pass.OUTPUT, steps)


class Scanner(nn.Module):
    """Its norms follow a layer with one channel, and one that reads a concatenation."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(1, 16, (3, 2, 2), padding=1), nn.Conv3d(32, 4, 1)
        self.norms = nn.ModuleList([nn.InstanceNorm3d(16, affine=True), nn.GroupNorm(2, 4)])
        nn.init.constant_(self.second.bias, 3)

    def forward(self, x):
        y = self.norms[0](self.first(x)).relu()
        return self.norms[1](self.second(torch.cat([y, y.sin()], 1)))


def scanner(device):
    torch.manual_seed(0)
    return Scanner().to(device, torch.float16), torch.randn(2, 1, 2, 9, 12).to(device).half()


def plan_with_sums(net, x):
    def steps(layer):
        if layer.input_parts:
            return LAST, GENERAL, (fuse_concatenation,), SUMS
        return exact_steps(layer, [LAST, (stack_depth,), (pad_channels, 4), LAST, ROLLING, SUMS])

    plan = plan_of([it.layer for it in matches_in(net, x, blocks=BLOCKS)], [x], COMPILED, steps)
    plan["examples"][0]["blocks"] = BLOCKS
    return plan


@ON_BOTH
@torch.no_grad()
def test_a_compiled_plan_takes_its_statistics_from_the_kernels(device):
    net, x = scanner(device)
    tuned = profiler.apply(copy.deepcopy(net), plan_with_sums(net, x))
    truth = copy.deepcopy(net).double()(x.double())
    torch.testing.assert_close(tuned(x).double(), truth, atol=0.03, rtol=0)
    ops = [it for it in ops_run_by(tuned, x) if it.startswith("fuseprof::")]
    assert ops == [f"fuseprof::{it}_convolution_statistics" for it in ("rolling", "joined")]


@pytest.mark.gpu
@torch.no_grad()
def test_a_package_takes_its_statistics_from_the_kernels():
    net, x = scanner("cuda")
    profiler.with_plan(net, plan_with_sums(net, x), x).save("model.pt2")
    package = torch._C._aoti.AOTIModelPackageLoader("model.pt2", "model", False, 1, -1)
    torch.testing.assert_close(package.run([x]), [net(x)], atol=0.03, rtol=0)


@pytest.mark.gpu
@torch.no_grad()
def test_workers_compile_the_very_kernels_that_run(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.compile_threads", 2)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("cache").resolve()))
    torch._inductor.async_compile.AsyncCompile.wait_pool_ready()
    was_cached, knobs = [], pytest.importorskip("triton").knobs
    monkeypatch.setattr(
        knobs.compilation, "listener", lambda **it: was_cached.append(it["cache_hit"])
    )
    layer = replace(small_layer(1, (2, 4, 23, 29)), feeds_norm=True)
    kernels = (general_kernel, 64, 32, 2, "plain"), (rolling_kernel, 2, 64, 3, 1)
    rewritten = [apply_steps(layer, [(channels_last,), it, (fuse_statistics,)]) for it in kernels]
    compile_side_by_side(rewritten, 100)
    for it in rewritten:
        it(*transform_operands(it, [torch.randn(layer.input_shape, device="cuda")]))
    assert was_cached == [True, True]


@torch.no_grad()
def test_a_search_adds_the_sums_to_its_best_kernels(monkeypatch):
    monkeypatch.setenv("FUSEPROF_GENERATED_KERNELS", "1")
    skip_code_generation(monkeypatch)
    net, x = scanner(DEVICE)
    with clock(by_name("rolling_kernel", "general_kernel", "fuse_statistics", "blocks")):
        tuned = profiler.tune(net, x, budget=1000)
    rewrites = [it["rewrites"] for it in tuned.report.to_dict()["layers"]]
    assert [it[-1] for it in rewrites] == ["fuse_statistics"] * 2
    assert "stack_depth" in rewrites[0]
    torch.testing.assert_close(tuned(x), net(x), atol=0.03, rtol=0)
