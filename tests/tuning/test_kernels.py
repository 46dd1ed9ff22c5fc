"""The generated kernels against torch in float64: compiled on a GPU, or in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from profiler.tuning.kernels.launch import dense_strides, launch_into
from profiler.tuning.kernels.weight_gradient import launch_gradient_into
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import NotExact, is_exact
from profiler.tuning.rewrites.banded import rolling_kernel, tiled_kernel
from profiler.tuning.rewrites.depthwise import depthwise_kernel
from profiler.tuning.rewrites.pointwise import pointwise_kernel
from profiler.tuning.rewrites.weight_gradient import (
    diagonal_gradient_kernel,
    sliding_gradient_kernel,
)
from profiler.tuning.runtime.matching import ACTIVATIONS

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no bfloat16. The kernels round only once, when they store.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3}
TOLERANCES |= {torch.bfloat16: 8e-3} if DEVICE == "cuda" else {}
GUARD = 4096

aten = torch.ops.aten
EPILOGUES = [(getattr(aten, f"{name}_"), (), {}) for name in sorted(ACTIVATIONS)]
EPILOGUES += [(aten.gelu_, (), {"approximate": "tanh"}), (aten.leaky_relu_, (0.3,), {})]
EPILOGUES += [(aten.hardtanh_, (0, 6), {}), (aten.hardtanh_, (-0.5,), {}), ()]

each_kernel = pytest.mark.parametrize(
    ("rewrite", "arguments", "groups"),
    [
        (rolling_kernel, (2, 64, 3, 1), 1),
        (tiled_kernel, (2, 8, 64), 4),
        (depthwise_kernel, ("channels_last", 4, 2), 4),
    ],
    ids=["rolling", "tiled", "depthwise"],
)


@pytest.fixture(autouse=True, scope="module")
def without_tf32():
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before


def make_layer(input_shape, weight, stride, padding, dilation=None, groups=1, **more):
    rank = len(input_shape) - 2
    dilation = dilation or [1] * rank
    extra = more.pop("output_padding", None)  # A layer that has this is transposed.
    geometry = stride, padding, dilation, bool(extra), extra or [0] * rank, groups
    x = torch.empty(input_shape, device="meta", dtype=weight.dtype)
    output_shape = torch.convolution(x, weight.to("meta"), None, *geometry).shape
    bias = more.pop("bias", None)
    return Layer(
        x.shape,
        output_shape,
        weight,
        bias,
        stride,
        padding,
        dilation,
        extra or [0] * rank,
        bool(extra),
        groups,
        **more,
    )


def small_layer(groups, input_shape=(2, 4, 9, 10), **more):
    weight = torch.randn(4, 4 // groups, 3, 3, device=DEVICE) / 3
    return make_layer(input_shape, weight, [1, 1], [1, 1], groups=groups, **more)


def exact_in_tf32(shape):
    """With these values, the tensor cores must be as precise as float32 is."""
    return torch.randn(shape).bfloat16().float()


@st.composite
def layers(
    draw,
    depthwise,
    most_taps,
    dilated=True,
    transposed=False,
    pointwise=False,
    most_extra=17,
    grouped=False,
):
    def each(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    torch.manual_seed(draw(st.integers(0, 99)))
    rank, dtype = draw(st.integers(1, 2)), draw(st.sampled_from([*TOLERANCES]))
    inputs = draw(st.sampled_from(depthwise or range(1, 9)))
    outputs, groups = (inputs, inputs) if depthwise else (draw(st.integers(1, 8)), 1)
    if grouped:
        groups = draw(st.integers(2, 3))
        inputs, outputs = (groups * draw(st.sampled_from([2, 3, 8, 24])) for _ in "io")
    taps, dilation, padding = each(1, most_taps), each(1, 2 if dilated else 1), each(0, 5)
    ends = zip(taps, dilation, padding, [*each(0, 17)[1:], each(0, most_extra)[0]], strict=True)
    sizes = [max(d * (k - 1) + 1 - 2 * p, 1) + extra for k, d, p, extra in ends]
    stride = each(1, 3)
    if pointwise:
        inputs, outputs, stride, padding = 15 * inputs, 9 * outputs, [1] * rank, [0] * rank
    extra = [draw(st.integers(0, step - 1)) for step in stride] if transposed else None
    if transposed:
        padding = [min(pad, (k - 1) // 2) for pad, k in zip(padding, taps, strict=True)]
    weight = exact_in_tf32((outputs, inputs // groups, *taps))
    return make_layer(
        (draw(st.integers(1, 3)), inputs, *sizes),
        (weight / 2 ** (weight[0].numel().bit_length() // 2)).to(DEVICE, dtype),
        stride,
        padding,
        dilation,
        groups,
        output_padding=extra,
        bias=torch.randn(outputs, device=DEVICE, dtype=dtype) if draw(st.booleans()) else None,
        has_residual=(has_residual := draw(st.booleans())),
        residual_slope=draw(st.sampled_from([1.0, 4.0])) if has_residual else 1.0,
        activation=draw(st.sampled_from(EPILOGUES)),
    )


def exact(layer, x, residual=None):
    """It is computed on the CPU, so that no library of the card's is part of the reference."""
    weight, bias, *operands = (
        it if it is None else it.cpu().double() for it in (layer.weight, layer.bias, x, residual)
    )
    return replace(layer, weight=weight, bias=bias)(*operands).to(x.device)


def guarded(values, strides, offset):
    """Returns a copy of the values between two stretches of NaN, and the whole buffer."""
    buffer = values.new_full((2 * GUARD + values.numel(),), torch.nan)
    return buffer.as_strided(values.shape, strides, GUARD - offset).copy_(values), buffer


def assert_right_and_in_bounds(layer, rewritten, offset):
    """A read out of bounds spoils the output, even times zero. A write spoils the guard."""
    call, like = rewritten.compute, {"dtype": layer.weight.dtype, "device": DEVICE}
    strides = call.launch.output_strides
    x, _ = guarded(exact_in_tf32(layer.input_shape).to(**like), call.launch.input_strides, offset)
    weight, _ = guarded(rewritten.weight, rewritten.weight.stride(), offset)
    bias, _ = guarded(rewritten.bias, [1], offset)
    residual, _ = guarded(torch.randn(layer.output_shape, **like), strides, offset)
    residual = residual if layer.has_residual else None
    y, buffer = guarded(torch.full(layer.output_shape, 777.0, **like), strides, offset)
    buffer.nan_to_num_(-777)
    launch_into(y, call.kernel, call.launch, x, weight, bias, residual)
    tolerance = TOLERANCES[y.dtype]
    torch.testing.assert_close(
        y.double(), exact(layer, x, residual), rtol=tolerance, atol=TOLERANCES[torch.float32]
    )
    y.fill_(-777)
    assert (buffer == -777).all()


offsets = st.sampled_from([0, 0, 1])  # With 1, no pointer is aligned.
blocks = st.sampled_from([64, 128])


def with_tf32(layer, rewrite, *arguments):
    """Rewrites a layer as torch's default flags would."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assume(is_exact(layer, [(rewrite, *arguments)]))
        return rewrite(layer, *arguments)


@settings(max_examples=25)
@given(layers(None, 5), st.integers(1, 4), st.sampled_from([1, 3, 264]), offsets)
def test_the_rolling_kernel_on_narrow_layers(layer, width, programs, offset):
    rewritten = with_tf32(layer, rolling_kernel, width, 64, 3, programs)
    assert_right_and_in_bounds(layer, rewritten, offset)


@settings(max_examples=20)
@given(layers(None, 3, grouped=True), st.integers(1, 2), st.sampled_from([1, 264]), offsets)
def test_the_rolling_kernel_on_grouped_layers(layer, width, programs, offset):
    rewritten = with_tf32(layer, rolling_kernel, width, 64, 3, programs)
    assert_right_and_in_bounds(layer, rewritten, offset)


@settings(max_examples=20)
@given(layers([2, 3], 13), st.sampled_from([3, 8, 16]), blocks, st.sampled_from([1, 9]), offsets)
def test_the_rolling_kernel_on_depthwise_layers(layer, width, block, programs, offset):
    rewritten = with_tf32(layer, rolling_kernel, width, block, 4, programs)
    assert_right_and_in_bounds(layer, rewritten, offset)


@settings(max_examples=25)
@given(layers(None, 5), st.integers(1, 4), st.integers(1, 4), blocks, offsets)
def test_the_tiled_kernel_on_narrow_layers(layer, tile_height, tile_width, block, offset):
    assert_right_and_in_bounds(layer, tiled_kernel(layer, tile_height, tile_width, block), offset)


@settings(max_examples=20)
@given(layers([2, 3], 13), st.integers(1, 4), st.sampled_from([3, 8, 16, 32]), blocks, offsets)
def test_the_tiled_kernel_on_depthwise_layers(layer, tile_height, tile_width, block, offset):
    rewritten = with_tf32(layer, tiled_kernel, tile_height, tile_width, block)
    assert_right_and_in_bounds(layer, rewritten, offset)


@settings(max_examples=20)
@given(layers(None, 1, pointwise=True), blocks, st.sampled_from([32, 64]), offsets)
def test_the_pointwise_kernel(layer, block_pixels, block_channels, offset):
    rewritten = with_tf32(layer, pointwise_kernel, block_pixels, block_channels)
    assert_right_and_in_bounds(layer, rewritten, offset)


layouts, lanes = st.sampled_from(["channels_last", "contiguous"]), st.sampled_from([4, 8])


@settings(max_examples=30)
@given(layers([2, 3, 8, 17, 24], 5, dilated=False), layouts, st.integers(1, 7), lanes, offsets)
def test_the_depthwise_kernel(layer, layout, rows, lanes, offset):
    assert_right_and_in_bounds(layer, depthwise_kernel(layer, layout, rows, lanes), offset)


@settings(max_examples=15)
@given(layers([2, 3, 8], 5, dilated=False, transposed=True), layouts, lanes, offsets)
def test_the_depthwise_kernel_on_transposed_layers(layer, layout, lanes, offset):
    assert_right_and_in_bounds(layer, depthwise_kernel(layer, layout, 6, lanes), offset)


@pytest.mark.parametrize(
    ("size", "taps", "stride", "extra", "rows"),
    [
        ((245,), (4,), 1, None, 1),
        ((14, 23), (3, 2), 1, None, 3),
        ((9, 12), (3, 3), 2, [1, 0], 4),
    ],
    ids=["a row", "an image", "transposed"],
)
def test_the_depthwise_kernel_gives_a_large_channel_whole_programs(size, taps, stride, extra, rows):
    weight, rank = exact_in_tf32((2, 1, *taps)).to(DEVICE) / 4, len(size)
    more = {"output_padding": extra, "bias": torch.randn(2, device=DEVICE), "has_residual": True}
    layer = make_layer((2, 2, *size), weight, [stride] * rank, [1] * rank, groups=2, **more)
    rewritten = depthwise_kernel(layer, "contiguous", rows, 1)
    assert rewritten.compute.launch.constants["PROGRAMS_IN_PLANE"]
    assert_right_and_in_bounds(layer, rewritten, 0)


@each_kernel
def test_a_later_launch_may_have_other_pointers_and_another_alignment(rewrite, arguments, groups):
    layer = small_layer(groups, has_residual=True)
    rewritten = rewrite(layer, *arguments)
    for offset in (0, 0, 1, 1):
        assert_right_and_in_bounds(layer, rewritten, offset)
    assert len(rewritten.compute.launch.binaries) == (2 if DEVICE == "cuda" else 0)


def assert_gradient_is_right_and_in_bounds(layer, rewritten, offset):
    call, like = rewritten.compute, {"dtype": layer.weight.dtype, "device": DEVICE}
    values = [exact_in_tf32(shape).to(**like) for shape in (layer.input_shape, layer.output_shape)]
    is_last = call.channels_last
    (x, _), (grad, _) = (guarded(it, dense_strides(it.shape, is_last), offset) for it in values)
    unset = torch.full(call.launch.output_shape, 777.0, device=DEVICE)
    sums, buffer = guarded(unset, call.launch.output_strides, offset)
    buffer.nan_to_num_(-777)
    launch_gradient_into(sums, call.kernel, call.launch, x, grad)
    weight = layer.weight.double().requires_grad_()
    y = replace(layer, weight=weight, bias=None, activation=())(x.double())
    [truth] = torch.autograd.grad(y, weight, grad.double())
    torch.testing.assert_close(sums.double().sum(0), truth, rtol=0, atol=2e-4)
    sums.fill_(-777)
    assert (buffer == -777).all()


@settings(max_examples=20)
@given(layers([2, 3], 4, dilated=False), st.integers(1, 4), st.sampled_from([1, 2]), offsets)
def test_the_sliding_gradient_kernel(layer, rows, lanes, offset):
    rewritten = sliding_gradient_kernel(layer, rows, lanes)
    assert_gradient_is_right_and_in_bounds(layer, rewritten, offset)


@settings(max_examples=20)
@given(layers([2, 3], 13, dilated=False, most_extra=80), st.sampled_from([64, 256]), offsets)
def test_the_diagonal_gradient_kernel(layer, columns, offset):
    rewritten = with_tf32(layer, diagonal_gradient_kernel, columns, 32)
    assert_gradient_is_right_and_in_bounds(layer, rewritten, offset)


@pytest.mark.parametrize("activation", EPILOGUES, ids=str)
def test_an_activation_is_precise_at_every_magnitude_and_keeps_a_nan(activation):
    sizes = torch.logspace(-6, 4, 500, device=DEVICE)
    x = torch.cat([sizes, -sizes, sizes.new_tensor([0, torch.nan])]).expand(1, 2, -1)
    layer = make_layer(x.shape, x.new_ones(2, 1, 1), [1], [0], groups=2, activation=activation)
    y = depthwise_kernel(layer, "contiguous", 1, 8)(x)
    error = (y.double() - exact(layer, x)).abs() / x.abs().clamp(1e-6, None)
    assert error[..., :-1].max() < 3e-6
    assert y[..., -1].isnan().all()


@each_kernel
def test_operands_may_have_any_strides(rewrite, arguments, groups):
    layer = small_layer(groups, has_residual=True)
    x = torch.randn(2, 4, 20, 10, device=DEVICE)[:, :, 1:19:2]
    residual = torch.randn(4, 1, 1, device=DEVICE).expand(2, 4, 9, 10)
    y = rewrite(layer, *arguments)(x, residual)
    torch.testing.assert_close(y.double(), exact(layer, x, residual), rtol=0, atol=2e-5)


@each_kernel
def test_other_operands_than_it_was_built_for_are_refused(rewrite, arguments, groups):
    layer = rewrite(small_layer(groups, has_residual=True), *arguments)
    x = torch.randn(2, 4, 9, 10, device=DEVICE)
    for operands in [(x[:1], x), (x, x[:1]), (x.half(), x)]:
        with pytest.raises(ValueError, match="other operands"):
            layer(*operands)


@each_kernel
def test_what_a_kernel_cannot_compute_is_not_offered(rewrite, arguments, groups):
    layer = small_layer(groups)
    for other in [
        small_layer(groups, (2**9, 4, 2**10, 2**10)),
        small_layer(groups, (0, 4, 9, 10)),
        *[small_layer(2)] * (rewrite is not rolling_kernel),
        replace(layer, weight=layer.weight.double()),
        replace(small_layer(1), transposed=True),
        replace(layer, activation=(aten.elu_, (), {})),
    ]:
        with pytest.raises(NotExact):
            rewrite(other, *arguments)


@pytest.mark.parametrize(
    ("rewrite", "arguments"),
    [(rolling_kernel, (2, 64, 3, 1)), (tiled_kernel, (2, 2, 64)), (pointwise_kernel, (64, 32))],
    ids=["rolling", "tiled", "pointwise"],
)
def test_tf32_is_used_only_where_a_convolution_may_use_it(monkeypatch, rewrite, arguments):
    layer = make_layer((1, 4, 9), torch.ones(4, 4, 1, device=DEVICE), [1], [0])

    def precision():
        return rewrite(layer, *arguments).compute.launch.constants["PRECISION"]

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert precision() == "ieee"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert precision() == "tf32"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert precision() == "ieee"


@each_kernel
def test_zeros_stay_zeros_and_a_nan_stays_within_its_tile(rewrite, arguments, groups):
    layer = small_layer(groups, (2, 4, 40, 48))
    layer = replace(layer, weight=layer.weight.abs())
    x = torch.zeros(layer.input_shape, device=DEVICE)
    x[..., 20:30, 20:30], x[0, 0, 36, 44] = 0.25, 1e30
    rewritten = rewrite(layer, *arguments)
    y = rewritten(x)
    torch.testing.assert_close(y.double(), exact(layer, x), rtol=1e-5, atol=0)
    spoilt = rewritten(x.where(x < 1, torch.nan)).isnan().any(1).nonzero()
    assert (spoilt[:, 0] == 0).all()
    assert 1 <= (spoilt[:, 1:].cpu() - torch.tensor([36, 44])).abs().max() <= 12
