"""Each rewrite, on random layers and networks, against plain torch in float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from torch import nn

from profiler.runs.tuning import Allowed
from profiler.torch_compat import make_fx, tree_leaves
from profiler.tuning.layer import call_with_conversions
from profiler.tuning.rewrite import LayerRewrite, NotExact, apply_steps
from profiler.tuning.rewrites import REWRITES
from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.bias import bias_as_channel
from profiler.tuning.rewrites.depth import stack_depth, sum_over_depth
from profiler.tuning.rewrites.dilation import dilation_to_batch
from profiler.tuning.rewrites.fft import fft
from profiler.tuning.rewrites.folding import fold_height, fold_width
from profiler.tuning.rewrites.groups import merge_groups, merging_steps
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.rewrites.matmul import matmul
from profiler.tuning.rewrites.overlap_add import overlap_add
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.rewrites.precision import lower_precision
from profiler.tuning.rewrites.space_to_depth import space_to_depth
from profiler.tuning.rewrites.subpixel import subpixel
from profiler.tuning.runtime.inference_pass import RewrittenGraph
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.search.candidates import candidates as search_candidates
from tests.tuning.support import TRACED, tuned_copy

ACTIVATIONS = [nn.Identity(), nn.ReLU(True), nn.ReLU6(), nn.GELU("tanh"), nn.LeakyReLU(0.3, True)]
ACTIVATIONS += [nn.Sigmoid(), nn.Hardtanh(0.5, 2)]  # These would fill padded channels.


class Chain(nn.Module):
    def __init__(self, conv, norm, activation):
        super().__init__()
        self.conv, self.norm, self.activation = conv, norm, activation

    def forward(self, x, z=None):
        y = self.norm(self.conv(x))
        return self.activation(y if z is None else y.add_(z))


def randomised(module):
    for name, tensor in module.double().eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if name.endswith("var") else tensor.normal_(0, 0.4)
    return module


@st.composite
def chains(
    draw, grouped=True, transposed=None, dilated=True, strided=True, norm=None, ranks=(1, 3)
):
    def each(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    torch.manual_seed(draw(st.integers(0, 99)))
    rank, groups = draw(st.integers(*ranks)), draw(st.integers(1, 3 if grouped else 1))
    inputs, outputs = (groups * draw(st.integers(1, 3)) for _ in "io")
    kernel, stride, padding = each(1, 5), each(1, 3 if strided else 1), each(0, 4)
    dilation = each(1, 3 if dilated else 1)
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    more = {"dilation": dilation, "groups": groups, "bias": draw(st.booleans())}
    if draw(st.booleans()) if transposed is None else transposed:
        extra = [draw(st.integers(0, s - 1)) for s in stride]
        kind, sizes = (
            f"ConvTranspose{rank}d",
            [2 * p + n for p, n in zip(padding, each(1, 3), strict=True)],
        )
        more["output_padding"] = extra
    else:
        kind, sizes = f"Conv{rank}d", [s + n for s, n in zip(spans, each(0, 6), strict=True)]
    conv = getattr(nn, kind)(inputs, outputs, kernel, stride, padding, **more)
    normed = draw(st.booleans()) if norm is None else norm
    batch_norm = getattr(nn, f"BatchNorm{rank}d")(outputs, 0.1, affine=draw(st.booleans()))
    activation = draw(st.sampled_from(ACTIVATIONS))
    module = randomised(Chain(conv, batch_norm if normed else nn.Identity(), activation))
    x = torch.randn(draw(st.integers(1, 2)), inputs, *sizes, dtype=torch.float64)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if draw(st.booleans()) else x
    return module, [x, torch.randn_like(module(x)).detach()][: draw(st.integers(1, 2))]


def optional(step):
    return st.sampled_from([[], [step]])


def candidates(layer, *allowed):
    return search_candidates(layer, Allowed.of(*allowed))


@torch.no_grad()
def aten_graph(module, inputs):
    """Returns a graph of the weights and then the inputs, and those weights. It skips Dynamo."""
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}

    def call(*tensors):
        weights = dict(zip(named, tensors, strict=False))
        return tree_leaves(torch.func.functional_call(module, weights, tensors[len(named) :]))

    tracer = make_fx(torch.func.functionalize(call), "fake")
    weights = [x.detach() for x in named.values()]
    return tracer(*weights, *inputs), weights


def layers_of(module, inputs):
    return [match.layer for match in find_layers(aten_graph(module, inputs)[0])]


@torch.no_grad()
def assert_same(module, inputs, choose, tolerance=1e-10):
    """Rewrites each distinct layer with the steps that `choose` gives it. They must all run."""
    (graph, weights), applied = aten_graph(module, inputs), set()

    @LayerRewrite
    def noted(layer, name, steps):
        layer = apply_steps(layer, steps)

        def compute(outer, x, residual):
            applied.add(name)
            return replace(outer, compute=layer.compute)(x, residual)

        return replace(layer, compute=compute)

    layers = {str(match.layer): match.layer for match in find_layers(graph)}
    chosen = {name: choose(layer) for name, layer in layers.items()}
    plan = {name: steps and [(noted, name, steps)] for name, steps in chosen.items()}
    assume(any(plan.values()))
    tuned = RewrittenGraph(graph, lambda layer: plan[str(layer)])
    randomised(module)  # Nothing may have been kept of the earlier weights.
    fresh = [torch.randn_like(x) for x in inputs]
    ours, theirs = tuned(*weights, *fresh), tree_leaves(module(*fresh))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    # Tracing gives a size of 1 another stride than torch's kernels do, which places nothing.
    assert [y.squeeze().stride() for y in ours] == [y.squeeze().stride() for y in theirs]
    assert applied == {name for name in plan if plan[name]}


def assert_exact(chain, *steps, tolerance=1e-10):
    module, inputs = chain

    def choose(layer):
        assert bool(layer.norm) == hasattr(module.norm, "eps")
        assert layer.has_residual == (len(inputs) == 2)
        return [(fold_batch_norm,), *steps] if layer.norm else steps

    assert_same(module, inputs, choose, tolerance)


quick = settings(max_examples=30)


@quick
@given(chains(), st.sampled_from([contiguous, channels_last]))
def test_layout(chain, layout):
    assert_exact(chain, (layout,))


@quick
@given(chains(norm=True))
def test_batch_norm_folding(chain):
    assert_exact(chain)


@quick
@given(chains(grouped=False), st.sampled_from([4, 5, 8]))
def test_channel_padding(chain, multiple):
    assert_exact(chain, (pad_channels, multiple), (channels_last,))


@quick
@given(chains())
def test_group_merging(chain):
    assume(chain[0].conv.groups > 1)
    assert_exact(chain, (merge_groups, chain[0].conv.groups), (channels_last,))


def test_only_neighbouring_groups_are_merged():
    module = randomised(Chain(nn.Conv2d(24, 12, 3, groups=6), nn.Identity(), nn.ReLU()))
    inputs = [torch.randn(2, 24, 5, 6, dtype=torch.float64)]
    assert merging_steps(*layers_of(module, inputs)) == ((merge_groups, 3),)
    assert_same(module, inputs, merging_steps)


@settings(max_examples=12)
@given(chains(grouped=False, transposed=False, norm=True), optional((pad_channels, 5)))
def test_the_bias_as_a_channel(chain, padding):
    try:
        assert_exact(chain, (bias_as_channel,), *padding, (channels_last,))
    except NotExact:
        reject()


@quick
@given(
    chains(grouped=False, transposed=False, ranks=(1, 2)),
    st.integers(2, 5),
    optional((pad_channels, 4)),
)
def test_width_folding(chain, factor, padding):
    assert_exact(chain, *padding, (channels_last,), (fold_width, factor))


@quick
@given(chains(grouped=False, transposed=False, ranks=(2, 3)), st.integers(2, 3))
def test_width_and_height_folding(chain, factor):
    assert_exact(chain, (channels_last,), (fold_width, factor), (fold_height, factor))


@pytest.mark.parametrize("size", [(8, 12), (7, 12), (8, 9), (5, 11)])
@pytest.mark.parametrize(
    ("dilation", "steps"),
    [
        (1, [(channels_last,), (fold_width, 4), (fold_height, 2), (pad_channels, 16)]),
        (2, [(channels_last,), (dilation_to_batch,)]),
    ],
)
def test_padding_that_neighbours_share_stays_zero(size, dilation, steps):
    convs = [nn.Conv2d(3, 3, 3, 1, dilation, dilation) for _ in range(3)]
    inputs = [torch.randn(2, 3, *size, dtype=torch.float64)]
    assert_same(randomised(nn.Sequential(*convs)), inputs, lambda layer: steps)


@quick
@given(chains(grouped=False, transposed=False), optional((pad_channels, 7)))
def test_space_to_depth(chain, padding):
    assume(max(chain[0].conv.stride) > 1)
    try:
        assert_exact(chain, (channels_last,), (space_to_depth,), *padding)
    except NotExact:
        assert padding
        reject()


@quick
@given(chains(grouped=False, transposed=True), optional((pad_channels, 7)))
def test_subpixel_convolutions(chain, padding):
    assert_exact(chain, (channels_last,), (subpixel,), *padding)


@quick
@given(chains(transposed=True, dilated=False), optional((channels_last,)))
def test_overlap_add(chain, layout):
    assert_exact(chain, *layout, (overlap_add,))


@quick
@given(chains(transposed=False, strided=False))
def test_dilation_as_a_reshape(chain):
    assume(max(chain[0].conv.dilation) > 1)
    assert_exact(chain, (channels_last,), (dilation_to_batch,))


@quick
@given(chains(transposed=False, ranks=(3, 3)), st.sampled_from([stack_depth, sum_over_depth]))
def test_three_axes_as_two(chain, rewrite):
    assert_exact(chain, (channels_last,), (rewrite,))


@quick
@given(chains(grouped=False, transposed=False, dilated=False), optional((channels_last,)))
def test_matrix_product(chain, layout):
    assert_exact(chain, *layout, (matmul,))


@quick
@given(chains(transposed=False))
def test_fft(chain):
    assert_exact(chain, (fft,))


@settings(max_examples=10)
@given(chains(ranks=(1, 2)))
def test_lower_precision(chain):
    assert_exact(chain, (lower_precision, "float32"), tolerance=1e-4)


@pytest.mark.parametrize(
    ("conv", "step"),
    [
        (nn.Conv2d(4, 4, 3, 1, 1, groups=2), (fold_width, 2)),
        (nn.Conv2d(4, 4, 3), (space_to_depth,)),
        (nn.Conv2d(4, 4, 3, 2, groups=2), (space_to_depth,)),
        (nn.Conv2d(4, 4, 3), (subpixel,)),
        (nn.ConvTranspose2d(4, 4, 3, 2, groups=2), (subpixel,)),
        (nn.ConvTranspose2d(4, 4, 3, dilation=2), (overlap_add,)),
        (nn.Conv2d(4, 4, 3, 2, dilation=2), (dilation_to_batch,)),
        (nn.Conv2d(4, 4, 3), (stack_depth,)),
        (nn.ConvTranspose3d(4, 4, 3), (sum_over_depth,)),
        (nn.ConvTranspose2d(4, 4, 3, 1, 1), (fold_width, 2)),
        (nn.Conv1d(4, 4, 3, 1, 1), (fold_height, 2)),
        (nn.Conv2d(4, 4, 3, groups=2), (pad_channels, 8)),
        (nn.Conv2d(4, 4, 3), (pad_channels, 4)),
        (nn.Conv2d(4, 4, 3, groups=2), (matmul,)),
        (nn.Conv2d(4, 4, 3, dilation=2), (matmul,)),
        (nn.ConvTranspose2d(4, 4, 3), (matmul,)),
        (nn.ConvTranspose2d(4, 4, 3), (fft,)),
        (nn.Conv2d(4, 4, 3, bias=False), (bias_as_channel,)),
        (nn.Conv2d(4, 4, 1, padding=1), (bias_as_channel,)),
        (nn.Conv2d(4, 4, 3), (fold_batch_norm,)),
    ],
    ids=lambda value: value[0].name if isinstance(value, tuple) else repr(value),
)
def test_a_rewrite_refuses_a_layer_that_it_is_not_exact_for(conv, step):
    [layer] = layers_of(conv, [torch.randn(1, 4, *[12] * len(conv.stride))])
    with pytest.raises(NotExact):
        step[0](layer, *step[1:])


@quick
@given(chains(), st.data())
def test_every_candidate_that_is_offered_is_exact(chain, data):
    assert_same(*chain, lambda layer: data.draw(st.sampled_from(candidates(layer, "fft"))))


def awkward_input(conv):
    """It has exact zeros, a flat region, and far from those one huge value."""
    x = torch.zeros(1, conv.in_channels, *[20] * (len(conv.stride) - 1), 160)
    x[..., 100:130] = 0.25
    x[(0, 0, *[10] * (len(conv.stride) - 1), 150)] = 1e30
    return x


AWKWARD = [
    nn.Conv1d(2, 4, 31, padding=15),
    nn.Conv2d(1, 4, 7, padding=3),
    nn.Conv2d(3, 3, 5, 2, 2),
    nn.Conv2d(2, 3, 2, 2),
    nn.Conv2d(2, 2, 7, padding=6, dilation=2, groups=2),
    nn.Conv2d(4, 4, 3, padding=1, groups=2),
    nn.ConvTranspose2d(2, 3, 4, 2, 1),
    nn.Conv3d(1, 2, 3, padding=1),
    nn.Conv3d(2, 2, 3, padding=1, groups=2),
]


def is_local(conv, steps):
    """Returns whether each output's error follows its own window, and a NaN stays near its own."""
    x = awkward_input(conv)
    [layer] = layers_of(conv.requires_grad_(False), [x])
    layer = layer.with_tensors([conv.weight.abs(), conv.bias * 0])
    rewritten = apply_steps(layer, steps)
    ours, theirs = call_with_conversions(rewritten, [x]), layer(x)
    spoilt = call_with_conversions(rewritten, [x.where(x < 1, torch.nan)])
    far = slice(ours.size(-1) * 5 // 8)
    return torch.allclose(ours, theirs, 1e-5, 0) and torch.equal(spoilt[..., far], ours[..., far])


@pytest.mark.parametrize("conv", AWKWARD, ids=repr)
def test_default_rewrites_keep_zeros_flat_regions_and_huge_values_apart(conv):
    [layer] = layers_of(conv, [awkward_input(conv)])
    assert [steps for steps in candidates(layer) if not is_local(conv, steps)] == []


def test_every_default_rewrite_meets_those_inputs_and_fft_would_fail_them():
    layers = [layer for conv in AWKWARD for layer in layers_of(conv, [awkward_input(conv)])]
    met = {step[0].name for layer in layers for steps in candidates(layer) for step in steps}
    others = {name for name, it in REWRITES.items() if not it.generated and it.computes == "output"}
    assert others - met == {"fft", "lower_precision", "fold_batch_norm", "cudnn_fused"}
    assert not is_local(AWKWARD[1], [(fft,)])


class Network(nn.Module):
    """Rewritten layers among ops that care about layout, views that are written to, and forks."""

    def __init__(self, channels, activation):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 4, 2, 1)
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, k, 1, k // 2) for k in (3, 5, 1, 3)
        )
        self.norm, self.groups = nn.BatchNorm2d(channels), nn.GroupNorm(1, 2 * channels)
        self.up = nn.utils.parametrizations.weight_norm(nn.ConvTranspose2d(2 * channels, 3, 2, 2))
        self.activation, self.mix = activation, nn.Conv2d(2 * channels, 2 * channels, 1)

    def forward(self, x):
        a = self.activation(self.stem(x))
        for _ in range(2):
            a = self.activation(self.convs[0](a) + a)
        b = self.activation(self.norm(self.convs[1](a)) + self.convs[2](a))
        b[:, 0].mul_(2)
        c = self.convs[3](b)
        d = torch.cat([c.relu(), torch.add(c, a, alpha=2)], 1)
        e = self.up(self.groups(nn.functional.max_pool2d(self.mix(d) + d.flip(1), 2)))
        return {"image": e, "flat": (b.view(len(b), -1), nn.functional.adaptive_avg_pool2d(c, 1))}


@settings(max_examples=10)
@given(st.data(), st.integers(1, 8), st.sampled_from(ACTIVATIONS), st.integers(1, 2))
def test_any_mix_of_candidates_in_a_network(data, channels, activation, batch):
    torch.manual_seed(0)
    module = randomised(Network(channels, activation))
    inputs = [torch.randn(batch, 3, 8, 24, dtype=torch.float64)]
    assert_same(
        module, inputs, lambda it: data.draw(st.sampled_from([(), *candidates(it, "fft")])), 1e-8
    )


@pytest.mark.parametrize(
    ("conv", "first"),
    [
        (nn.Conv2d(4, 4, 15, padding=7, groups=4), fft),
        (nn.Conv2d(4, 8, 4, 4), matmul),
        (nn.Conv2d(4, 8, 5), channels_last),
    ],
)
def test_the_likeliest_rewrite_comes_before_the_budget_can_end(conv, first):
    [layer] = layers_of(conv, [torch.randn(1, 4, 16, 16)])
    assert candidates(layer, "fft")[0] == ((first,),)


def test_neighbours_convert_at_the_ends_alone():
    def copies(depth):
        layers = [nn.Conv2d(3, 3, 3, 1, 1), nn.ReLU()] * depth
        module, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
        steps = [(pad_channels, 4), (channels_last,), (fold_width, 4), (fold_height, 2)]
        tuned = tuned_copy(module, x, call_rewrites=TRACED, steps=steps).requires_grad_(False)
        tuned(x)
        with torch.autograd.profiler.profile() as profile:
            tuned(x)
        ops = [event for event in profile.function_events if event.name.startswith("aten::")]
        calls = [op.name for op in ops if op.cpu_parent not in ops]
        assert calls.count("aten::convolution") == calls.count("aten::relu_") == depth
        return len(calls) - 2 * depth

    assert copies(1) == copies(6)
