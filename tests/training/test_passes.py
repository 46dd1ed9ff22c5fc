"""Each way to compute each pass of a convolution, against torch in float64."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import profiler
from profiler.runs.tuning import Allowed
from profiler.torch_compat import TorchDispatchMode
from profiler.tuning.checks.comparison import WrongResult
from profiler.tuning.checks.layer_check import LayerCheck
from profiler.tuning.rewrite import Pass, is_exact, is_generated
from profiler.tuning.rewrites import REWRITES
from profiler.tuning.rewrites.adjoint import adjoint, flip_weight
from profiler.tuning.rewrites.bias import bias_as_channel
from profiler.tuning.rewrites.depth import stack_depth, sum_over_depth
from profiler.tuning.rewrites.dilation import dilation_to_batch
from profiler.tuning.rewrites.fft import fft
from profiler.tuning.rewrites.folding import fold_height, fold_width
from profiler.tuning.rewrites.groups import merge_groups
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.rewrites.matmul import matmul
from profiler.tuning.rewrites.overlap_add import overlap_add
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.rewrites.space_to_depth import space_to_depth
from profiler.tuning.rewrites.subpixel import subpixel
from profiler.tuning.runtime.choosing import check_steps
from profiler.tuning.runtime.convolutions import PlannedConvolution
from profiler.tuning.runtime.host_time import with_less_host_time
from profiler.tuning.runtime.passes import LayerPass
from profiler.tuning.search.candidates import candidates
from profiler.tuning.search.generated import SWITCH
from tests.training.support import site_of_layer, spoil
from tests.tuning.support import DEVICE
from tests.tuning.test_rewrites import chains

LAST = (channels_last,)
REWRITTEN = [
    (nn.Conv2d(2, 3, 3, 2, 1), [LAST]),
    (nn.Conv1d(2, 4, 3, groups=2), [LAST, (contiguous,)]),
    (nn.Conv2d(3, 2, 3, padding=1), [(pad_channels, 4), LAST]),
    (nn.Conv2d(4, 8, 3, groups=4), [(merge_groups, 2), LAST]),
    (nn.Conv2d(1, 4, 3, padding=1), [(bias_as_channel,)]),
    (nn.Conv2d(2, 2, 3, padding=1), [LAST, (fold_width, 2), (fold_height, 3)]),
    (nn.Conv2d(2, 2, 3, 2, 1), [LAST, (space_to_depth,)]),
    (nn.ConvTranspose2d(2, 1, 3, 2, 1, 1), [LAST, (subpixel,)]),
    (nn.ConvTranspose1d(2, 2, 4, 2, groups=2), [(overlap_add,)]),
    (nn.Conv1d(2, 2, 2, dilation=2), [LAST, (dilation_to_batch,)]),
    (nn.Conv3d(1, 2, 2), [(stack_depth,)]),
    (nn.Conv3d(1, 1, 3, padding=1), [(sum_over_depth,)]),
    (nn.Conv2d(2, 3, 2, 2), [(matmul,)]),
    (nn.Conv2d(2, 2, 5, padding=2, groups=2), [(fft,)]),
]


def test_every_rewrite_that_can_train_in_float64_is_listed():
    listed = {step[0].name for _, steps in REWRITTEN for step in steps}
    unlisted = {it.name for it in REWRITES.values() if not it.generated} - listed
    of_one_gradient = {"adjoint", "flip_weight"}
    assert unlisted == of_one_gradient | {"cudnn_fused", "fold_batch_norm", "lower_precision"}


@pytest.mark.parametrize(("conv", "steps"), REWRITTEN, ids=[it[-1][0].name for _, it in REWRITTEN])
def test_gradcheck_holds_a_rewrite(conv, steps):
    torch.manual_seed(0)
    x = torch.randn(2, conv.in_channels, *[5] * len(conv.stride), dtype=torch.float64)
    site = site_of_layer(conv.double(), x)
    planned = PlannedConvolution(site, dict.fromkeys(Pass, tuple(steps)), in_graph=False)
    operands = x.requires_grad_(), conv.weight, conv.bias
    torch.testing.assert_close(planned(*operands), conv(x), check_stride=True)
    assert torch.autograd.gradcheck(planned, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(planned, operands, fast_mode=True)


@settings(max_examples=25)
@given(chains(norm=False), st.sampled_from(Pass), st.integers(0, 99))
def test_any_candidate_of_any_pass_is_right(chain, name, choice):
    conv, x = chain[0].conv, chain[1][0].requires_grad_()
    site = site_of_layer(conv, x)
    layer = site.layer
    options = candidates(layer, Allowed.of("fft"), name)
    if name == Pass.INPUT_GRADIENT:
        options += [((adjoint,),), ((adjoint,), (flip_weight,))] * len(options)
    steps = options[choice % len(options)]
    assume(is_exact(layer, steps))
    planned = PlannedConvolution(site, dict.fromkeys(Pass, ()) | {name: steps}, in_graph=False)
    leaves, grad = [x, *conv.parameters()], torch.randn_like(conv(x))
    ours, theirs = planned(x, conv.weight, conv.bias), conv(x)
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, leaves, grad)],
        [theirs, *torch.autograd.grad(theirs, leaves, grad)],
    )


@pytest.mark.parametrize(
    ("conv", "size"),
    [
        (nn.Conv2d(2, 2, 3, 2, 1, groups=2), (9, 8)),
        (nn.Conv2d(2, 2, 11, padding=5, groups=2, bias=False), (6, 12)),
        (nn.Conv1d(2, 2, 4, padding=3, groups=2), (24,)),
    ],
    ids=["strided", "large", "causal"],
)
def test_generated_kernels_serve_every_pass_of_a_depthwise_layer(monkeypatch, conv, size):
    pytest.importorskip("triton")
    monkeypatch.setenv(SWITCH, "1")
    site = site_of_layer(conv.to(DEVICE), torch.randn(3, 2, *size, device=DEVICE))
    layer = site.layer
    for name in Pass:
        kernels = {
            s[-1][0]: s for s in filter(is_generated, candidates(layer, Allowed.of("fft"), name))
        }
        assert kernels
        for steps in kernels.values():
            check = LayerCheck(layer, name)
            assert check_steps(check, name, steps) <= check.tolerance(steps)


def test_the_tables_show_a_generated_weight_gradient(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv(SWITCH, "1")
    conv, x = nn.Conv2d(2, 2, 3, groups=2).to(DEVICE), torch.randn(3, 2, 6, 6, device=DEVICE)
    site, name = site_of_layer(conv, x), Pass.WEIGHT_GRADIENT
    layer = site.layer
    layer_pass = LayerPass(site, name, candidates(layer, Allowed.of("fft"), name)[0])
    grad = torch.ones(site.y.shape, device=DEVICE)
    with torch.profiler.profile(record_shapes=True) as recorded:
        layer_pass(grad, x)
    [row] = profiler.read_trace(recorded, by="conv").rows
    assert (row.pass_, row.gradients, row.flops) == ("backward", ("weight",), 2 * grad.numel() * 9)


def test_a_gradients_graph_has_no_forward_pass_and_copies_no_unread_operand():
    site = site_of_layer(nn.Conv2d(2, 2, 3), torch.randn(2, 2, 6, 6))
    for name in (Pass.INPUT_GRADIENT, Pass.WEIGHT_GRADIENT):
        code = LayerPass(site, name, (LAST,))._graph.code
        assert ("convolution.default" in code, code.count("aten.clone")) == (False, 1)


def test_gradcheck_holds_the_adjoint_with_a_flipped_weight():
    conv = nn.Conv2d(4, 6, (3, 2), padding=(1, 0), dilation=(2, 1), groups=2).double()
    x = torch.randn(2, 4, 6, 5, dtype=torch.float64, requires_grad=True)
    site, flipped = site_of_layer(conv, x), {Pass.INPUT_GRADIENT: ((adjoint,), (flip_weight,))}
    planned = PlannedConvolution(site, dict.fromkeys(Pass, ()) | flipped, in_graph=False)
    assert torch.autograd.gradcheck(planned, (x, conv.weight, conv.bias), fast_mode=True)


def test_in_a_graph_a_gradient_without_rewrites_still_gets_the_sites_layout():
    conv, x = nn.Conv2d(2, 3, 3, bias=False), torch.randn(2, 2, 6, 6, requires_grad=True)
    weight, last = conv.weight.detach().clone().requires_grad_(), torch.channels_last
    site = site_of_layer(conv.to(memory_format=last), x.contiguous(memory_format=last))
    planned = PlannedConvolution(site, dict.fromkeys(Pass, ()), in_graph=True)
    channel_strides = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.convolution_backward.default:
                channel_strides.extend(it.stride(1) for it in args[:3])
            return op(*args, **kwargs or {})

    y = planned(x, weight, None)
    with Watch():
        y.sum().backward()
    assert channel_strides == [1] * 6


def ops_run_by(layer_pass, operands):
    with torch.no_grad(), torch.profiler.profile() as recorded:
        layer_pass(*operands)
    return [e.name for e in recorded.events() if "::" in e.name and e.cpu_parent is None]


def test_a_small_depthwise_layers_output_and_input_gradient_are_one_op_each(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv(SWITCH, "1")
    conv = nn.Conv2d(2, 2, 3, padding=1, groups=2, bias=False).to(DEVICE)
    site = site_of_layer(conv, x := torch.randn(1, 2, 4, 4, device=DEVICE))
    layer = site.layer
    for name in (Pass.OUTPUT, Pass.INPUT_GRADIENT):
        steps = next(
            it for it in candidates(layer, Allowed.of("fft"), name) if "contiguous" in it[-1]
        )
        ops = ops_run_by(LayerPass(site, name, steps), (x, conv.weight))
        assert ops == ["fuseprof::depthwise_convolution"]


def test_a_chain_of_views_becomes_one_whatever_the_offset_and_layout_of_its_base():
    def views(x):
        return x.t()[1:].unflatten(1, (2, 2)).permute(2, 0, 1)[1] + x.t().t().sum()

    merged = with_less_host_time(make_fx(views, tracing_mode="fake")(torch.empty(4, 3)))
    assert sum(node.op == "call_function" for node in merged.graph.nodes) == 3
    for x in (torch.randn(4, 3), torch.randn(6, 3)[2:], torch.randn(3, 4).t()):
        torch.testing.assert_close(merged(x), views(x))


@pytest.mark.parametrize("name", Pass)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_catches_a_wrong_pass(name, dtype):
    site = site_of_layer(nn.Conv2d(2, 2, 3).to(dtype), torch.randn(8, 2, 6, 6, dtype=dtype))
    check_steps(LayerCheck(site.layer, name), name, (LAST,))
    with pytest.raises(WrongResult, match=r"relative error 0\.2"):
        check_steps(LayerCheck(site.layer, name), name, ((spoil, name),))
