"""A tuned module in a user's training loop, beside a twin that runs as it was written.

On a GPU, every test also runs compiled and with CUDA graphs.
"""

import copy
import pickle
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import profiler
from profiler.tuning.rewrite import LayerRewrite, Pass
from tests.support import ROOT, environment
from tests.training.support import assert_trains_alike, plan_for, spoil, state_of, twins
from tests.tuning.support import (
    COMPILED,
    GRAPHED,
    graphs_of,
    program_of,
    register,
    skip_code_generation,
)

pytestmark = pytest.mark.filterwarnings("error:The tuned")


def expect(reason):
    """On a GPU, the test goes on to make calls that cannot be replayed."""
    warnings.filterwarnings("ignore", f"The tuned model runs .*, since {reason}")


@pytest.fixture(params=["uncompiled", pytest.param("graphs", marks=pytest.mark.gpu)])
def make(request):
    if request.param == "uncompiled":
        return twins
    return partial(twins, *GRAPHED, device="cuda")


@pytest.fixture(params=["compiled", pytest.param("graphs", marks=pytest.mark.gpu)])
def make_compiled(request, monkeypatch):
    if request.param == "graphs":
        return partial(twins, *GRAPHED, device="cuda")
    skip_code_generation(monkeypatch)
    return partial(twins, *COMPILED)


def uses_its_plan(tuned, x):
    if program_of(tuned).plan.call_rewrites:
        return bool(graphs_of(tuned))
    with torch.profiler.profile() as recorded:
        copy.deepcopy(tuned)(x)
    return "aten::_fft_r2c" in {event.name for event in recorded.events()}


def steps(x, module, count=3):
    """Trains with accumulation, clipping and a fused optimiser, and keeps every output."""
    optimiser, outputs = torch.optim.AdamW(module.parameters(), 0.01, eps=1e-3, fused=True), []
    for step in range(count):
        optimiser.zero_grad(set_to_none=step % 2)
        for part in (x, x.flip(0) * step):
            outputs.append(module(part + 1))
            outputs[-1].square().mean().backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimiser.step()
    return outputs


def test_it_trains_the_users_own_parameters(make):
    net, tuned, twin, x = make()
    assert all(a is b for a, b in zip(tuned.parameters(), twin.parameters(), strict=True))
    assert_trains_alike(net, tuned, partial(steps, x))
    assert uses_its_plan(tuned, x)
    torch.testing.assert_close(twin.state_dict(), net.state_dict())
    expect("none was captured")
    torch.testing.assert_close(tuned.eval()(x), net.eval()(x))
    assert not twin.training


def test_it_follows_checkpoints_moved_weights_and_other_shapes(make):
    net, tuned, _, x = make()
    expect("a weight has moved")
    saved = {name: it + 0.5 * it.is_floating_point() for name, it in net.state_dict().items()}

    def train(module):
        outputs = steps(x, module, 1)
        module.load_state_dict(saved)
        outputs += steps(x, module, 1)
        module.head.weight.data = 2 * module.head.weight.data
        return outputs + steps(x, module, 1) + steps(x[:4], module, 1) + steps(x, module, 1)

    assert_trains_alike(net, tuned, train)
    assert uses_its_plan(tuned, x)


def test_forward_passes_may_wait_for_their_backward_passes_or_have_several(make):
    net, tuned, _, x = make()

    def train(module):
        first, dropped, second = module(x), module(2 * x).detach(), module(x + 1)
        first.sum().backward(retain_graph=True)
        third = module(x - 1)
        (first * second * third).sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.sum().backward()
        with torch.no_grad():
            return first, dropped, module(x)

    assert_trains_alike(net, tuned, train)
    assert uses_its_plan(tuned, x)


def test_a_retained_graph_serves_any_number_of_backward_passes(make):
    net, tuned, _, x = make()

    def train(module):
        for step in range(3):
            y = module(x + step)
            y.sum().backward(retain_graph=True)
            torch.full((1 << 16,), torch.nan, device=x.device)  # It takes any memory that is free.
            y.square().sum().backward(retain_graph=True)
            y.sin().sum().backward()
            module.head.weight.data.mul_(0.5)
        return y

    assert_trains_alike(net, tuned, train)
    assert uses_its_plan(tuned, x)


@pytest.mark.gpu
def test_the_backward_graph_reuses_the_memory_of_the_activations():
    """Each weight's gradient is as large as its layer's input, and can take that one's place."""
    layers = (it for _ in range(24) for it in (nn.Conv1d(2048, 2048, 1, bias=False), nn.ReLU()))
    net, x = nn.Sequential(*layers).cuda(), torch.randn(1, 2048, 2048, device="cuda")
    tuned = profiler.with_plan(net, plan_for(net, x, *GRAPHED, steps={}))
    tuned(x).sum().backward()
    [graphs] = graphs_of(tuned)
    assert graphs.pool_bytes < (24 + 24) * x.nbytes


@pytest.mark.parametrize("kind", ["reentrant", "plain"])
def test_activation_checkpointing_inside_it_and_around_it(make, kind):
    net, tuned, _, x = make(checkpoints=kind)
    assert_trains_alike(net, tuned, partial(steps, x, count=2))

    def train(module):
        leaf = x.clone().requires_grad_()
        checkpoint(module, leaf, use_reentrant=kind == "reentrant").square().sum().backward()
        return leaf.grad

    assert_trains_alike(*make()[:2], train)


def test_hooks_and_frozen_layers_take_effect_at_any_time(make):
    expect("a hook")
    net, tuned, _, x = make()

    def train(module):
        steps(x, module, 1)
        module.mix.register_forward_hook(lambda module, inputs, y: 3 * y)
        module.head.weight.register_hook(lambda grad: -grad)
        module.stem.requires_grad_(False).eval()
        return steps(x, module, 2)

    assert_trains_alike(net, tuned, train)


def test_autocast_with_a_grad_scaler(make):
    net, tuned, _, x = make(dtype=torch.float32)

    def train(module):
        scaler = torch.amp.GradScaler(x.device.type, init_scale=2.0**30, backoff_factor=2.0**-22)
        optimiser = torch.optim.SGD(module.parameters(), 0.01)
        for _ in range(3):  # The first step overflows, and is skipped.
            optimiser.zero_grad()
            with torch.autocast(x.device.type, torch.float16):
                y = module(x)
            scaler.scale(y.float().square().mean()).backward()
            scaler.step(optimiser)
            scaler.update()
        assert scaler.get_scale() == 2**8
        return y

    assert_trains_alike(net, tuned, train, rtol=0, atol=5e-3)


@pytest.mark.filterwarnings("ignore:.*jit.script")  # Forward mode loads its rules with that.
def test_derivatives_in_forward_mode_are_right(make):
    net, tuned, _, x = make()

    def train(module):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.flip(0)))).tangent

    assert_trains_alike(net, tuned, train)


def jacobian(x, module):
    return torch.autograd.functional.jacobian(module, x, vectorize=True)


def gradient_penalty(x, module):
    leaf = x.clone().requires_grad_()
    [grad] = torch.autograd.grad(module(leaf).sum(), leaf, create_graph=True)
    grad.square().sum().backward()
    return grad


@pytest.mark.parametrize("train", [gradient_penalty, jacobian])
def test_a_second_derivative_or_a_batch_of_gradients_is_right_when_not_compiled(train):
    net, tuned, _, x = twins()
    assert_trains_alike(net, tuned, partial(train, x))


def test_a_compiled_step_trains_alike_and_has_a_second_derivative():
    net, _, twin, x = twins()
    tuned = profiler.with_plan(twin, plan_for(net, x, *COMPILED), x.requires_grad_())
    torch.testing.assert_close(state_of(twin), state_of(net), rtol=0, atol=0)
    assert_trains_alike(net, tuned, partial(steps, x))
    assert_trains_alike(net, tuned, partial(gradient_penalty, x.detach()))
    assert [len(it.compiled) for it in program_of(tuned).tracer.regions] == [1]


def test_a_compiled_step_notices_a_layer_that_is_unfrozen(make_compiled):
    expect("none was captured")
    net, tuned, _, x = make_compiled()

    def train(module):
        module.head.requires_grad_(False)
        steps(x, module, 1)
        module.head.requires_grad_(True)
        return steps(x, module, 1)

    assert_trains_alike(net, tuned, train)


@pytest.mark.gpu
def test_a_graphed_step_has_a_second_derivative_and_refuses_a_changed_weight():
    net, tuned, twin, x = twins(*GRAPHED, device="cuda")
    assert_trains_alike(net, tuned, partial(gradient_penalty, x))
    y = tuned(x)
    with torch.no_grad():
        twin.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_copy_trains_its_own_parameters():
    net, tuned, twin, x = twins()
    steps(x, copy.deepcopy(tuned))
    torch.testing.assert_close(twin.state_dict(), net.state_dict())
    assert_trains_alike(net, pickle.loads(pickle.dumps(tuned)), partial(steps, x))


def test_a_pass_that_fails_its_check_is_not_used(monkeypatch):
    @LayerRewrite
    def spoilt(layer):
        return spoil(layer, Pass.WEIGHT_GRADIENT)

    net, _, twin, x = twins()
    plan = plan_for(net, x, steps=dict.fromkeys(Pass, ((register(monkeypatch, spoilt),),)))
    with pytest.warns(UserWarning, match="runs the weight gradient of .* in a slower way"):
        assert_trains_alike(net, profiler.with_plan(twin, plan), partial(steps, x))


def miscompile(monkeypatch, factor):
    def compile_wrongly(graph, examples, _):
        return lambda *inputs: [y.detach() + factor * (y - y.detach()) for y in graph(*inputs)]

    monkeypatch.setattr("torch._inductor.compile", compile_wrongly)


def test_a_step_that_is_compiled_wrongly_is_not_used(monkeypatch):
    miscompile(monkeypatch, 0.9)
    net, _, twin, x = twins()
    with pytest.warns(UserWarning, match="runs uncompiled: error 0.1 in the gradient of"):
        tuned = profiler.with_plan(twin, plan_for(net, x, *COMPILED), x)
    assert_trains_alike(net, tuned, partial(steps, x))


def test_negated_gradients_are_refused_where_rounding_is_magnified(monkeypatch):
    miscompile(monkeypatch, -1)
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(24)]
    net, x = nn.Sequential(*sum(blocks, ())).bfloat16(), torch.randn(4, 8, 8, 8).bfloat16()
    with pytest.warns(UserWarning, match="runs uncompiled"):
        tuned = profiler.apply(net, plan_for(net, x, *COMPILED, steps=()), x)
    assert not program_of(tuned).plan.call_rewrites


def test_a_short_training_run_ends_where_the_original_does():
    for seed in range(2):
        net, tuned, _, _ = twins(dtype=torch.float32)
        data = torch.randn(12, 6, 3, 8, 8, generator=torch.Generator().manual_seed(seed))

        def train(module, data=data):
            optimiser, losses = torch.optim.SGD(module.parameters(), 0.05, 0.9), []
            for x in data.repeat(3, 1, 1, 1, 1):
                optimiser.zero_grad()
                losses.append(nn.functional.cross_entropy(module(x), x[:, 0, 0, :5].argmax(1)))
                losses[-1].backward()
                optimiser.step()
            assert sum(losses[-12:]) < 0.7 * sum(losses[:12])
            return losses

        assert_trains_alike(net, tuned, train, rtol=1e-3, atol=1e-3)


DISTRIBUTED = """
import os, sys, warnings, profiler, pytest, torch
from torch.nn.parallel import DistributedDataParallel
from tests.tuning.support import GRAPHED, skip_code_generation
from tests.training.support import compiling_rewrites, twins, twins_of
from tests.training.test_outputs import Heads, train_each_head
from tests.training.test_trainable import assert_trains_alike, steps, uses_its_plan

warnings.filterwarnings("error", "The tuned model runs (?!without its CUDA graph)")
rank, device = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
net, tuned, _, x = twins(*GRAPHED * (device == "cuda"), device=device)
assert_trains_alike(*map(DistributedDataParallel, (net, tuned)), lambda it: steps(x + rank, it))
assert uses_its_plan(tuned, x)
with pytest.raises(profiler.InputError, match="Tune the module first"):
    profiler.tune(DistributedDataParallel(net), x, backward=True)
if device == "cpu":
    skip_code_generation(pytest.MonkeyPatch())
for rewrites in [], compiling_rewrites(device):
    *pair, image = twins_of(Heads(), *rewrites, device=device)
    wrapped = (DistributedDataParallel(it, find_unused_parameters=True) for it in pair)
    assert_trains_alike(*wrapped, lambda it: train_each_head(it, image + rank))
print(float(tuned.head.weight.detach().sum()))
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_processes_under_distributed_data_parallel(device):
    variables = environment(GLOO_SOCKET_IFNAME="lo")
    variables["PYTHONPATH"] = f"{ROOT}:{variables.get('PYTHONPATH', '')}"
    command = [sys.executable, "-c", DISTRIBUTED]
    ranks = [
        subprocess.Popen([*command, rank, device], env=variables, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        sums = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert sums[0] == sums[1]
