"""The kernel whose sizes are arguments, against torch in float64."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn

from profiler.runs.tuning import Allowed
from profiler.tuning.checks.layer_check import LayerCheck
from profiler.tuning.kernels.general_launch import launch_general_into
from profiler.tuning.kernels.general_setup import row_axis
from profiler.tuning.kernels.launch import dense_strides
from profiler.tuning.rewrite import Pass
from profiler.tuning.rewrites.general import general_kernel
from profiler.tuning.rewrites.weight_gradient import general_gradient_kernel
from profiler.tuning.runtime.choosing import check_steps
from profiler.tuning.search.candidates import candidates
from tests.support import environment
from tests.tuning.support import matches_in
from tests.tuning.test_kernels import (
    DEVICE,
    EPILOGUES,
    TOLERANCES,
    assert_gradient_is_right_and_in_bounds,
    exact,
    exact_in_tf32,
    guarded,
    make_layer,
    offsets,
    small_layer,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


@st.composite
def layers_and_shapes(draw, with_tiles, kind):
    """Returns a layer, and inputs from its smallest size to one that crosses a tile's edge."""

    def each(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    torch.manual_seed(draw(st.integers(0, 99)))
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    dtype, transposed = draw(st.sampled_from([*TOLERANCES])), kind != "rows" and draw(st.booleans())
    inputs = draw(st.sampled_from([16, 48] if with_tiles else [1, 3, 16, 20, 40]))
    outputs, most = draw(st.sampled_from([1, 5, 17])), 2 if rank == 3 else 3
    if kind == "depthwise":
        groups, inputs, outputs = max(inputs, 2), 1, 1
    taps, dilation = each(1, most + (rank == 1) * 2), each(1, most)
    stride = each(1, most)
    if with_tiles and not transposed:
        stride[-1] = 1
    if kind == "rows":
        axis = draw(st.sampled_from([[-1], [-2, -1], [-2]][rank - 1]))
        taps[axis], stride[axis] = max(taps[axis], 2), 1
    spans = [d * (k - 1) + 1 for k, d in zip(taps, dilation, strict=True)]
    padding = [draw(st.integers(0, (it - 1) // 2 if transposed else it)) for it in spans]
    least = [1 if transposed else max(s - 2 * p, 1) for s, p in zip(spans, padding, strict=True)]
    extra = [*each(0, 3)[1:], draw(st.integers(0, [70, 19, 4][rank - 1]))]
    sizes = [least, [a + b for a, b in zip(least, extra, strict=True)]]
    shapes = [(draw(st.integers(1, 2)), groups * inputs, *it) for it in sizes]
    sides = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = exact_in_tf32((*sides, *taps))
    layer = make_layer(
        shapes[0],
        (weight / 2 ** ((weight.numel() // outputs).bit_length() // 2)).to(DEVICE, dtype),
        stride,
        padding,
        dilation,
        groups,
        output_padding=[draw(st.integers(0, it - 1)) for it in stride] if transposed else None,
        bias=torch.randn(groups * outputs).to(DEVICE, dtype) if draw(st.booleans()) else None,
        has_residual=draw(st.booleans()),
        activation=draw(st.sampled_from(EPILOGUES)),
    )
    return layer, shapes


def assert_right_and_in_bounds(layer, rewritten, shape, offset):
    """A read out of bounds spoils the output, even times zero. A write spoils the guard."""

    def last(values):
        return guarded(values.to(layer.weight), dense_strides(values.shape, True), offset)

    launch, (x, _) = rewritten.compute.launch, last(exact_in_tf32(shape))
    y, buffer = last(torch.full(launch.extent(shape).output_shape, 777.0))
    residual = last(torch.randn(y.shape))[0] if layer.has_residual else None
    bias = None if layer.bias is None else guarded(layer.bias, [1], offset)[0]
    buffer.nan_to_num_(-777)
    weight, _ = guarded(rewritten.weight, rewritten.weight.stride(), offset)
    launch_general_into(y, launch, launch.extent(shape), [x], weight, bias, residual)
    tolerances = {"rtol": TOLERANCES[y.dtype], "atol": TOLERANCES[torch.float32]}
    torch.testing.assert_close(y.double(), exact(layer, x, residual), **tolerances)
    y.fill_(-777)
    assert (buffer == -777).all()


@pytest.mark.parametrize("kind", ["dense", "rows", "depthwise"])
@pytest.mark.parametrize("loads", ["plain", "tiles"])
@settings(max_examples=10, suppress_health_check=[HealthCheck.filter_too_much])
@given(data=st.data(), offset=offsets)
def test_one_kernel_is_right_at_any_size(loads, kind, data, offset):
    layer, shapes = data.draw(layers_and_shapes(loads == "tiles", kind))
    has_rows = kind != "dense" and row_axis(layer)
    rewritten = general_kernel(
        layer, 64, 16, data.draw(st.integers(2, 4)) if has_rows else 1, loads
    )
    launch, x = rewritten.compute.launch, torch.empty(shapes[-1], device="meta")
    programs = launch.extent(x.shape).programs
    # The interpreter takes a hundredth of a second for each product.
    assume(DEVICE == "cuda" or programs * layer.weight[0, 0].numel() * x.size(1) <= 16 * 120)
    before = len(launch.binaries)
    for shape in shapes:
        assert_right_and_in_bounds(layer, rewritten, shape, offset)
    assert len(launch.binaries) <= before + 1


@settings(max_examples=15, suppress_health_check=[HealthCheck.filter_too_much])
@given(layers_and_shapes(False, "dense"), st.sampled_from([64, 256]), st.booleans(), offsets)
def test_the_weight_gradient_is_right_at_odd_sizes(drawn, block, is_long, offset):
    small, [least_shape, shape] = drawn
    assume(not small.transposed)
    if is_long and shape[1] * small.weight[0, 0].numel() < 60:
        shape = (1100, *least_shape[1:])  # So many pixels make several shares.
    geometry = small.stride, small.padding, small.dilation, small.groups
    layer = make_layer(shape, small.weight, *geometry)
    assert_gradient_is_right_and_in_bounds(layer, general_gradient_kernel(layer, block), offset)
    steps = ((general_gradient_kernel, block),)
    check = LayerCheck(layer, Pass.WEIGHT_GRADIENT)
    assert check_steps(check, Pass.WEIGHT_GRADIENT, steps) <= check.tolerance(steps)


@pytest.mark.parametrize(
    "layers, is_tried",
    [
        ([nn.Conv3d(32, 72, 3), nn.LeakyReLU()], True),
        ([nn.ConvTranspose2d(32, 72, 4, 2, bias=False)], True),
        ([nn.Conv2d(32, 8, 3, bias=False)], True),
        ([nn.Conv2d(32, 72, 3, bias=False)], False),
        ([nn.Conv2d(32, 72, 3), nn.ReLU()], False),
    ],
    ids=["epilogue", "transposed", "few outputs", "bare", "relu"],
)
def test_it_competes_where_it_could_save_a_pass_or_reuse_its_rows(layers, is_tried, monkeypatch):
    monkeypatch.setenv("FUSEPROF_GENERATED_KERNELS", "1")
    net = nn.Sequential(*layers).to(DEVICE, torch.float16)
    [match] = matches_in(net, torch.ones(1, 32, *[4] * (net[0].weight.dim() - 2)).to(net[0].weight))
    tried = [it for it in candidates(match.layer, Allowed()) if it[-1][0] is general_kernel]
    assert bool(tried) == is_tried
    check = LayerCheck(match.layer, Pass.OUTPUT)
    assert all(check_steps(check, Pass.OUTPUT, it) <= check.tolerance(it) for it in tried[:1])


def test_its_op_takes_any_strides_and_huge_inputs_and_leaves_wrong_ones_to_torch(monkeypatch):
    layer = small_layer(2)
    layer = replace(layer, weight=layer.weight.bfloat16().float())
    rewritten = general_kernel(layer, 64, 16, 1, "tiles")
    x = exact_in_tf32((3, 4, 20, 7)).to(DEVICE)[:, :, 1:19:2]
    torch.testing.assert_close(rewritten(x).double(), exact(layer, x), rtol=0, atol=2e-5)
    assert rewritten(x[:0]).shape == (0, 4, 9, 7)
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        rewritten(x[:, :2])
    monkeypatch.setattr("profiler.tuning.kernels.general_launch.MAX_KERNEL_ELEMENTS", 99)
    torch.testing.assert_close(rewritten(x).double(), exact(layer, x), rtol=0, atol=2e-5)


COMPILING = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from profiler.tuning.kernels import general_gradient, general_setup, rolling
from profiler.tuning.kernels.card import Card
from profiler.tuning.kernels.general import fuseprof_general_convolution as kernel
from profiler.tuning.layer import Layer

# Each card has its multiprocessor's shared memory, of which a program gets all but 1 kB.
for capability, kilobytes, transposed, blocks, dtype, instruction in [
    (80, 164, False, (128, 128, 1), "fp32", "mma.sync"),
    (89, 100, True, (128, 128, 1), "fp16", "mma.sync"),
    (89, 100, False, (64, 32, 4), "fp16", "mma.sync"),
    (90, 228, True, (128, 128, 1), "bf16", "cp.async.bulk.tensor"),
    (100, 228, False, (256, 128, 1), "fp16", "tcgen05.mma"),
    (100, 228, False, (64, 32, 4), "fp16", "tcgen05.mma"),
    (120, 100, False, (256, 128, 1), "bf16", "mma.sync"),
]:
    general_setup.card_of = lambda _: Card(1, kilobytes << 10, capability in (90, 100))
    kind = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
    shape, weight = (2, 128, 64, 64), torch.ones(128, 128, 3, 3, dtype=kind)
    stride = [1 + transposed] * 2
    layer = Layer(shape, shape, weight, None, stride, [1, 1], [1, 1], [0, 0], transposed, 1)
    launch = general_setup.as_general_product(layer, *blocks, True).compute.launch
    constants = {k: v for k, v in launch.constants.items() if k.isupper()} | {"RESIDUAL_SLOPE": 4.0}
    options = {k: v for k, v in launch.constants.items() if k.islower()}
    tiles = f"tensordesc<{dtype}{launch.tile_shape}>" if launch.has_descriptor else "constexpr"
    types = [f"*{dtype}"] * 5 + [tiles, "constexpr"] + ["i32"] * 7 + ["constexpr"] * len(constants)
    types.append("*fp64" if transposed else "constexpr")  # These are a norm's sums.
    constants |= {} if transposed else {"sums_ptr": None}
    constants |= {"later_parts": None} | ({} if launch.has_descriptor else {"x_tiles": None})
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert instruction in binary.asm["ptx"] and "st.global.v4" in binary.asm["ptx"], capability
    # A descriptor's tiles must not pass through registers.
    assert not (launch.has_descriptor and "local_load" in binary.asm["ttgir"]), capability
    assert binary.metadata.shared <= kilobytes - 1 << 10, (capability, binary.metadata.shared)

    narrow = torch.ones(120, 24, 3, 3, dtype=kind)
    grouped = Layer(*[(2, 120, 14, 14)] * 2, narrow, None, stride, [1, 1], [1, 1], [0, 0], False, 5)
    call = rolling.as_rolling_strips(grouped, 1, 64, 3, 264).compute
    constants = {k: v for k, v in call.launch.constants.items() if k.isupper()}
    constants |= {"RESIDUAL_SLOPE": 1.0, "sums_ptr": None}
    types = [f"*{dtype}"] * 5 + ["i32"] + ["constexpr"] * len(constants)
    signature = dict(zip(call.kernel.arg_names, types, strict=True))
    source = ASTSource(call.kernel, signature, constants, aligned)
    ptx = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 4}).asm["ptx"]
    # A group's channels are loaded and stored in whole vectors.
    assert "cp.async.cg" in ptx and "st.global.v4" in ptx, capability
    assert "cp.async.ca" not in ptx and ptx.count("ld.global.b16") < 20, capability

    general_gradient.card_of = general_setup.card_of
    layer = Layer(shape, shape, weight[:, :32], None, [1, 1], [1, 1], [1, 1], [0, 0], False, 4)
    call = general_gradient.as_general_gradient(layer, 256).compute
    constants = {k: v for k, v in call.launch.constants.items() if k.isupper()}
    options = {k: v for k, v in call.launch.constants.items() if k.islower()}
    types = [f"*{dtype}"] * 2 + ["*fp32"] + ["constexpr"] * len(constants)
    signature = dict(zip(call.kernel.arg_names, types, strict=True))
    source = ASTSource(call.kernel, signature, constants, dict([*aligned.items()][:3]))
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert "cp.async.cg" in binary.asm["ptx"] and "mma" in binary.asm["ptx"], capability
    assert binary.metadata.shared <= kilobytes - 1 << 10, (capability, binary.metadata.shared)
"""


def test_its_largest_blocks_compile_for_each_card_and_fit_its_shared_memory():
    variables = environment(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(Path("cache").resolve()))
    done = subprocess.run(
        [sys.executable, "-c", COMPILING], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
