"""Rewrites of blocks of several ops."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.utils.checkpoint import checkpoint

import profiler
from profiler.tuning.plan import ExamplePlan
from profiler.tuning.runtime.blocks import BLOCK_REWRITES, count_blocks, replace_blocks, upsampling
from profiler.tuning.runtime.blocks.norms import norm_by_channel_sums
from profiler.tuning.runtime.exporting import export_as_written, with_rewrites
from profiler.workload.scenario import Workload
from tests.training.support import assert_trains_alike
from tests.tuning.support import (
    COMPILED,
    GRAPHED,
    TRACED,
    by_name,
    clock,
    ops_run_by,
    plan_for,
    skip_code_generation,
)

pytestmark = pytest.mark.filterwarnings("error:The tuned")
EVERY = [*BLOCK_REWRITES]


def assert_blocks_match(fn, tensors, expected):
    """Holds the rewritten graph, with its gradients and its strides, to the function."""
    found = []

    def backend(graph, _):
        found.append(count_blocks(graph))
        return replace_blocks(graph, EVERY).forward

    torch._dynamo.reset()
    results = []
    for each in (fn, torch.compile(fn, backend=backend, dynamic=False, fullgraph=True)):
        leaves = [x.clone().requires_grad_() for x in tensors]
        y = each(*leaves)
        gradients = torch.autograd.grad(y.sin().sum(), leaves)
        results.append((y, y.squeeze().stride(), gradients))
    torch.testing.assert_close(*results)
    assert found == [expected]


def random_tensors(data, *shapes):
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1000)))
    return [torch.randn(it, generator=generator, dtype=torch.float64) for it in shapes]


@settings(max_examples=25)
@given(data=st.data(), rank=st.integers(1, 3), groups=st.integers(1, 2), by_size=st.booleans())
def test_upsampling_is_folded_into_its_convolution(data, rank, groups, by_size):
    def per_axis(least, most):
        return data.draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    factors, sizes = [data.draw(st.integers(2, 4)), *per_axis(1, 3)[1:]], per_axis(2, 5)
    large = [a * b for a, b in zip(sizes, factors, strict=True)]
    taps = [min(pair) for pair in zip(per_axis(1, 4), large, strict=True)]
    padding = [data.draw(st.integers(0, it - 1)) for it in taps]
    scaling = {"size": large} if by_size else {"scale_factor": [*map(float, factors)]}
    mode = data.draw(st.sampled_from(["nearest", "nearest-exact"]))
    convolve = getattr(F, f"conv{rank}d")

    def block(x, weight, bias):
        return convolve(F.interpolate(x, mode=mode, **scaling), weight, bias, 1, padding, 1, groups)

    tensors = random_tensors(data, (2, 2 * groups, *sizes), (3 * groups, 2, *taps), (3 * groups,))
    rows = {"one_row_images": 1} if rank == 1 else {}
    assert_blocks_match(block, tensors, {"fold_upsampling": 1, **rows})


@settings(max_examples=8)
@given(data=st.data(), factor=st.sampled_from([0.2, -3, 16]), has_bias=st.booleans())
def test_a_scale_is_folded_into_the_weight_and_the_bias(data, factor, has_bias):
    def block(x, weight, bias=None):
        return factor * F.conv_transpose2d(x, weight, bias=bias, padding=1) + x

    tensors = random_tensors(data, (2, 3, 5, 7), (3, 3, 3, 3), *[(3,)] * has_bias)
    assert_blocks_match(block, tensors, {"fold_scale": 1})


def doubled(x):
    return F.interpolate(x, scale_factor=2)


def written_in_between(x, weight):
    large = doubled(small := x * 1)
    small.add_(1)
    return F.conv2d(large, weight, padding="same") + small.sum()


def skipping(x, weight, activate):
    return F.conv2d(activate(y := F.conv2d(x, weight)), weight, padding=1) + y


LOOKALIKES = {
    "bilinear": lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2, mode="bilinear"), w),
    "nearly double": lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.15), w),
    "uneven": lambda x, w: F.conv2d(F.interpolate(x, size=(9, 12)), w),
    "strided": lambda x, w: F.conv2d(doubled(x), w, stride=2),
    "dilated": lambda x, w: F.conv2d(doubled(x), w, dilation=(1, 2)),
    "wide padding": lambda x, w: F.conv2d(doubled(x), w, padding=3),
    "even kernel": lambda x, w: F.conv2d(doubled(x), w[..., :2], padding="same"),
    "used twice": lambda x, w: F.conv2d(y := doubled(x), w, padding=1) + y,
    "no batch": lambda x, w: F.conv2d(doubled(x[0]), w),
    "tiny scale": lambda x, w: F.conv2d(x, w) * 1e-3,
    "scale of a tensor": lambda x, w: F.conv2d(x, w) * x.mean(),
    "scaled and not": lambda x, w: (y := F.conv2d(x, w)) * 2 + y,
    "relu first": lambda x, w: F.conv2d((y := F.conv2d(x, w)).relu(), w, padding=1) + y,
    "tiny slope": lambda x, w: F.conv2d(F.leaky_relu(y := F.conv2d(x, w)), w, padding=1) + y,
    "activated in place": lambda x, w: skipping(x, w, lambda y: F.leaky_relu(y, 0.5, True)),
    "activation changed": lambda x, w: skipping(x, w, lambda y: F.leaky_relu(y, 0.5).add_(1)),
    "skip read again": lambda x, w: skipping(
        x, w, lambda y: F.leaky_relu(y, 0.5 + 0 * len(y.sin_()))
    ),
    "statistics": lambda x, w: F.instance_norm(x.repeat(1, 1, 3, 3), *x.new_ones(2, 2)) * w.sum(),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(
    "fn", [*LOOKALIKES.values(), written_in_between], ids=[*LOOKALIKES, "write"]
)
def test_only_an_exact_block_is_replaced(fn):
    tensors = [torch.randn(it, dtype=torch.float64) for it in [(2, 2, 6, 6), (2, 2, 3, 3)]]
    assert_blocks_match(fn, tensors, {"fold_upsampling": 1} if fn is written_in_between else {})


@settings(max_examples=12)
@given(
    data=st.data(),
    sizes=st.sampled_from([(301,), (1, 257), (37, 7), (5, 9, 7)]),
    groups=st.sampled_from([1, 3, 6, None]),
    is_affine=st.booleans(),
)
def test_norms_are_computed_from_sums_by_channel(data, sizes, groups, is_affine):
    norm = partial(F.group_norm, num_groups=groups) if groups else F.instance_norm

    def block(x, weight=None, bias=None):
        return F.silu(norm(x + 100, weight=weight, bias=bias, eps=0.01), inplace=True)

    tensors = random_tensors(data, (2, 6, *sizes), *[(6,)] * 2 * is_affine)
    assert_blocks_match(block, tensors, {"channel_statistics": 1})


@pytest.mark.parametrize("kind", ["large mean", "huge corner", "huge elsewhere", "flat", "zeros"])
def test_a_norms_statistics_stay_accurate_in_float32(kind):
    torch.manual_seed(0)
    x = torch.randn(1, 4, 256, 255) + 1e4
    if kind.startswith("huge"):
        x[0, 0, 0 if "corner" in kind else 7, 0] = 1e9
    x = {"flat": torch.full_like(x, 1234.567), "zeros": x * 0}.get(kind, x)
    upstream = torch.randn_like(x)

    def results(norm, x):
        y = norm(x := x.clone().requires_grad_())
        return y.double(), torch.autograd.grad(y, x, upstream.to(y))[0].double()

    ours = results(lambda x: norm_by_channel_sums(x, None, None, 2, 1e-5, x.dtype), x)
    for found, truth in zip(
        ours, results(partial(F.group_norm, num_groups=2), x.double()), strict=True
    ):
        assert (found - truth).norm() <= 1e-5 * truth.norm() + 1e-4


@settings(max_examples=12)
@given(data=st.data(), transposed=st.booleans(), groups=st.integers(1, 2))
def test_a_row_is_convolved_as_an_image(data, transposed, groups):
    stride, padding, dilation = (data.draw(st.integers(least, 3)) for least in (1, 0, 1))
    named = {"padding": padding, "dilation": (dilation,), "groups": groups}
    if transposed:
        named["output_padding"] = data.draw(st.integers(0, stride - 1))
    convolve = F.conv_transpose1d if transposed else F.conv1d
    tensors = random_tensors(data, (2, 4, 11), (4, 4 // groups, 3), (4,))
    assert_blocks_match(
        lambda x, w, bias: convolve(x, w, bias, stride, **named).relu_(),
        tensors,
        {"one_row_images": 1},
    )


@settings(max_examples=12)
@given(data=st.data(), slope=st.sampled_from([0.1, 0.2, 0.9]), mean=st.sampled_from([0, -100]))
def test_a_skip_connection_is_taken_back_from_its_activation(data, slope, mean):
    def block(x, weight, bias):
        conv = partial(F.conv2d, weight=weight, padding=1)
        x = conv(x, bias=bias + mean)
        first, second = (conv(F.leaky_relu(x, slope)).flip(-1) for _ in range(2))
        x, other = conv(F.leaky_relu(x, slope)) + x, x + conv(first * second / 1e4)
        return (x + conv(F.leaky_relu(x, negative_slope=slope))) / 100 + other.tanh()

    size = data.draw(st.integers(1, 7))
    tensors = random_tensors(data, (2, 3, size, 5), (3, 3, 3, 3), (3,))
    assert_blocks_match(block, tensors, {"activate_first": 3})


class Decoder(nn.Module):
    """It has each kind of block, a checkpoint, and a view that needs its operand's own strides."""

    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2, 4, 3, padding=1))
        self.norm = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(inplace=True))
        self.row = nn.Conv1d(4, 2, 3)

    def forward(self, x):
        y = checkpoint(self.up, x, use_reentrant=False) if self.training else self.up(x)
        return self.row(self.norm(y).view(len(x), 4, -1)) * 0.5


def decoder_and_input(device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return Decoder().to(device, dtype), torch.randn(2, 2, 9, 8).to(device, dtype)


def with_every_block(net, x, call_rewrites, training):
    plan = plan_for(net, x, call_rewrites=call_rewrites, training=training)
    plan["examples"][0]["blocks"] = EVERY
    return profiler.apply(copy.deepcopy(net), plan)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_a_plan_with_blocks_follows_the_original(device, training, monkeypatch):
    if device == "cpu":
        skip_code_generation(monkeypatch)
    net, x = decoder_and_input(device)
    tuned = with_every_block(
        net.train(training), x, COMPILED if device == "cpu" else GRAPHED, training
    )

    def run(module):
        outputs = []
        for _ in range(3):
            with torch.set_grad_enabled(training):
                outputs.append(y := module(x))
            if training:
                y.sin().sum().backward()
            module.up[1].weight.data.mul_(0.9)
        return outputs, y.stride()

    assert_trains_alike(net, tuned, run)


def test_blocks_hold_through_inductor():
    net, x = decoder_and_input()
    tuned = with_every_block(net, x, COMPILED, training=True)
    assert_trains_alike(net, tuned, lambda module: module(x).sin().sum().backward())


def test_blocks_hold_under_autocast(monkeypatch):
    skip_code_generation(monkeypatch)
    net, x = decoder_and_input(dtype=torch.float32)

    def train(module):
        with torch.autocast("cpu", torch.bfloat16):
            y = module(x)
        y.float().square().mean().backward()
        return y

    assert_trains_alike(net, with_every_block(net, x, COMPILED, True), train, atol=0.03, rtol=0.03)


def test_a_norm_keeps_nothing_large_in_float32_for_the_backward_pass(monkeypatch):
    def partition(graph, inputs, settings):
        """This is Inductor without its code generation."""
        return compile_fx(graph, inputs, lambda it, *_, **__: make_boxed_func(it.forward), settings)

    monkeypatch.setattr("torch._inductor.compile", partition)
    net = nn.Sequential(nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 1))
    x = torch.randn(2, 2, 16, 17)
    with torch.autocast("cpu", torch.bfloat16):
        saved = with_every_block(net, x, COMPILED, True)(x).grad_fn.saved_tensors
    assert [it.dtype for it in saved if it.numel() > x.numel()] == [torch.bfloat16] * 2


@pytest.mark.parametrize("backward", [False, True])
def test_a_search_races_blocks_and_its_plan_applies_again(backward, monkeypatch):
    skip_code_generation(monkeypatch)
    net, x = decoder_and_input(dtype=torch.float32)
    with clock(by_name("blocks", "inductor", "subpixel")):
        tuned = profiler.tune(net, x, backward=backward, budget=1000)
    report = tuned.report.to_dict()
    assert report["blocks"] == dict.fromkeys(EVERY[:3] + ["one_row_images"] * backward, 1)
    assert any("subpixel" in it["rewrites"] for it in report["layers"])
    assert not report["left_as_written"]
    assert "fold_upsampling on 1 block" in " ".join(str(tuned.report).split())
    tuned.save("plan.json")
    with torch.set_grad_enabled(backward):
        again = profiler.apply(copy.deepcopy(net).train(backward), "plan.json", x)
        ops = ops_run_by(again, x)
        torch.testing.assert_close(again(x), net(x), atol=1e-4, rtol=1e-4)
    assert not any("upsample" in op or "group_norm" in op for op in ops)
    plan = json.loads(Path("plan.json").read_text())
    plan["examples"][0]["call_rewrites"] = []
    with pytest.raises(profiler.InputError, match="fold_upsampling needs dynamo"):
        profiler.apply(net, plan)


@pytest.mark.parametrize("blocks_gain", [False, True])
def test_a_plan_without_blocks_is_compiled_only_if_it_could_win(blocks_gain, monkeypatch):
    skip_code_generation(monkeypatch)
    net = nn.Sequential(nn.Upsample(scale_factor=2), *(nn.Conv2d(n, n + 1, 1) for n in range(1, 5)))
    with clock(by_name("inductor", *["blocks"] * blocks_gain)):
        report = profiler.tune(net, torch.randn(1, 1, 4, 4), budget=1000).report.to_dict()
    tried = {it["rewrites"][0] for it in report["tries"] if not it["layer"]}
    assert ("layers chosen for the compiler" in tried) != blocks_gain
    assert "the recipe" in tried
    # The layer after the upsampling needs its further candidates only in that plan.
    replaced = [it for it in report["tries"] if str(it["layer"]).startswith("1x1x8x8 * 2x1x1x1")]
    assert (len(replaced) == 2) == blocks_gain


@pytest.mark.parametrize("backward", [False, True])
def test_upsampling_is_folded_at_any_size(backward, monkeypatch):
    skip_code_generation(monkeypatch)
    net, x = decoder_and_input(dtype=torch.float32)
    with clock(by_name("blocks", "inductor")):
        tuned = profiler.tune(net.up, x, also=[x.repeat(1, 1, 3, 3)], backward=backward, budget=900)
    assert tuned.report.to_dict()["any_size"]["blocks"] == {"fold_upsampling": 1}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.set_grad_enabled(backward):
        for size in [(13, 10), (2, 31)]:
            x = torch.randn(2, 2, *size)
            torch.testing.assert_close(tuned(x), net.up(x), check_stride=True)
            assert not any("upsample" in op for op in ops_run_by(tuned, x))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("varying", [[], [[2, 3]]], ids=["fixed", "varying"])
@torch.no_grad()
def test_an_export_for_a_package_keeps_the_blocks(varying):
    net, x = decoder_and_input()
    example = Workload(net.eval(), (x,))
    plan = ExamplePlan(input_shapes=(), call_rewrites=COMPILED, blocks=tuple(EVERY))
    program = with_rewrites(export_as_written(example, varying), example, varying, plan)
    x = torch.randn((2, 2, 5, 14) if varying else x.shape, dtype=x.dtype)
    torch.testing.assert_close(program.module()(x), net(x), check_stride=True)
    assert "upsample" not in str(program.graph)
    assert ("group_norm" in str(program.graph)) == bool(varying)


@torch.library.custom_op("tests::laid_out_otherwise", mutates_args=())
def laid_out_otherwise(x: torch.Tensor) -> torch.Tensor:
    """Tracing gets its layout wrong, as it does for some of torch's ops at batch 1."""
    return x.clone(memory_format=torch.channels_last)


laid_out_otherwise.register_fake(lambda x: x.new_empty(x.shape))


@torch.no_grad()
def test_an_output_has_the_layout_of_eager_mode_and_not_that_of_tracing(monkeypatch):
    class Net(nn.Sequential):
        def forward(self, x):
            return laid_out_otherwise(super().forward(x)) + 1

    decoder, x = decoder_and_input()
    net = Net(*decoder.up).eval()
    with clock(by_name("blocks")):
        tuned = profiler.tune(net, x)
    assert tuned.report.to_dict()["blocks"] == {"fold_upsampling": 1}
    [[exported]] = export_as_written(Workload(net, (x,)), []).graph.output_node().args
    assert tuned(x).stride() == net(x).stride() == exported.meta["val"].stride()

    skip_code_generation(monkeypatch)
    with clock(by_name("blocks", "inductor")):
        tuned = profiler.tune(net, x, also=[x.repeat(1, 1, 3, 3)], budget=900)
    assert "inductor" in tuned.report.to_dict()["any_size"]["rewrites"]
    other = x[..., :5].clone()
    assert tuned(other).stride() == net(other).stride()


def test_a_wrong_block_never_wins(monkeypatch):
    right = upsampling.spread_weight
    monkeypatch.setattr(upsampling, "spread_weight", lambda *args: right(*args).flip(-1))
    net, x = decoder_and_input(dtype=torch.float32)
    with clock(by_name("blocks", "channels_last", "each layer")):
        report = profiler.tune(net, x).report.to_dict()
    [tried] = [it for it in report["tries"] if "fold_upsampling" in it["rewrites"]]
    assert (tried["outcome"], tried["rewrites"][1:], report["blocks"]) == (
        "wrong",
        [*TRACED, "fold_upsampling", "fold_scale"],
        {},
    )
