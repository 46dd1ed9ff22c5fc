"""A compiled step's outputs, which must share memory and get gradients as in eager mode."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.training.support import (
    assert_trains_alike,
    compiling_rewrites,
    twins_of,
)
from tests.tuning.support import COMPILED, program_of, skip_code_generation

# A graph whose outputs share memory is not captured.
pytestmark = pytest.mark.filterwarnings("error:The tuned model runs (?!without its CUDA graph)")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tune(request, monkeypatch):
    """Returns a function that gives a model, its tuned twin and an input."""
    device = request.param
    if device == "cpu":
        skip_code_generation(monkeypatch)
    return lambda net: twins_of(net, *compiling_rewrites(device), device=device)


class Heads(nn.Module):
    """It returns its features too. Its probe sends them no gradient."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
        self.first, self.second, self.probe = (nn.Conv2d(2, 1, 3) for _ in range(3))

    def forward(self, x):
        features = self.body(x)
        return features, self.first(features), self.second(features), self.probe(features.detach())


def train_each_head(module, x):
    optimiser = torch.optim.AdamW(module.parameters(), 0.1, eps=1e-3)
    for head in (1, 2, 0, 1, 3):
        optimiser.zero_grad()
        module(x)[head].square().sum().backward()
        optimiser.step()


def test_a_head_that_the_loss_skips_is_not_moved_by_its_optimiser(tune):
    net, tuned, x = tune(Heads())
    assert_trains_alike(net, tuned, lambda module: train_each_head(module, x))
    assert tuned.body[0].weight.grad is None


def test_an_output_gets_the_gradient_of_those_that_were_made_from_it(tune):
    net, tuned, x = tune(Heads())

    def train(module):
        module.kept = {}  # A hook that belongs to the model is compiled with it.
        module.body[1].register_forward_hook(lambda _, inputs, y: module.kept.update(y=y))
        features, first, second, _ = module(x)
        loss = first.square().sum() + features.sum() + second.sum()
        found = torch.autograd.grad(loss, [features, module.kept["y"]], retain_graph=True)
        features.register_hook(torch.neg)
        loss.backward()
        return found

    assert_trains_alike(net, tuned, train)


def test_a_graph_is_cut_only_where_an_output_goes_into_another(tune):
    class Leaves(Heads):
        def forward(self, x):
            _, first, *others = super().forward(x)
            return first, first.argmax(), *others

    for kind, parts in [(Leaves, 1), (Heads, 2)]:
        _, tuned, x = tune(kind())
        tuned(x)
        assert [len(it.compiled) for it in program_of(tuned).tracer.regions] == [parts]


class Filled(nn.Module):
    """It takes a view of a feature map, and writes through it later."""

    def __init__(self, breaks):
        super().__init__()
        self.breaks, self.convs = breaks, nn.ModuleList(nn.Conv2d(2, 2, 1) for _ in range(3))

    def forward(self, x):
        features, y = self.convs[0](x), self.convs[1](x)
        half = y[:, :1]
        if self.breaks:
            torch._dynamo.graph_break()
        half.mul_(2 if self.breaks else self.convs[2](features).sum())
        return features, y


@pytest.mark.parametrize("breaks", [False, True])
def test_a_view_keeps_its_base_across_a_cut_or_a_graph_break(tune, breaks):
    net, tuned, x = tune(Filled(breaks))
    assert_trains_alike(net, tuned, lambda module: sum(module(x)).square().sum().backward())


def _added_through_a_view(y):
    y.view(len(y), -1).add_(1)
    return [y * y]


def _changed_after_flattening(y):
    flat = y.flatten(1)
    y.mul_(2)
    return [flat * flat]


def _changed_in_a_copy(y):
    return [y.permute(0, 2, 3, 1).contiguous().relu_().sum() + y]


def _returned_twice(y):
    view = y.flatten(1).unflatten(1, y.shape[1:])
    return [view, view.add_(1)]


SHARING = {
    "a write through a view": _added_through_a_view,
    "a write under a view": _changed_after_flattening,
    "a write to a copy": _changed_in_a_copy,
    "a write to a copy in a checkpoint": lambda y: checkpoint(
        _changed_in_a_copy, y, use_reentrant=False
    ),
    "a write to a reshaped copy": lambda y: [y.movedim(1, 3).reshape(2, -1).relu_().sum() + y],
    "a write to a converted copy": lambda y: [y.to(memory_format=torch.channels_last).relu_() + y],
    "explicit strides": lambda y: [y.as_strided((8, 4), (4, 1)) * 2],
    "one tensor twice": lambda y: [y, y.add_(1)],
    "one view twice": _returned_twice,
    "two copies": lambda y: [y.movedim(1, 3).contiguous(), y.movedim(1, 3).contiguous()],
}


@pytest.mark.parametrize("case", SHARING)
def test_channels_last_does_not_change_which_tensors_share_memory(tune, case):
    class Sharing(nn.Sequential):
        def forward(self, x):
            return SHARING[case](self[0](x))

    net, tuned, x = tune(Sharing(nn.Conv2d(2, 2, 1)))

    def train(module):
        outputs = module(x)
        found = torch.autograd.grad(
            outputs[-1].sin().sum(), [*outputs, *module.parameters()], allow_unused=True
        )
        return outputs, found, outputs[0].data_ptr() == outputs[-1].data_ptr()

    assert_trains_alike(net, tuned, train)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def _written_through_a_view(conv, a, b):
    y = torch.zeros_like(a.detach())
    y[:, :1].add_(conv(a)[:, 1:])
    y[:, 1] = b[:, 0]
    return y


def _without_gradients(conv, a, b):
    with torch.no_grad():
        scale = a.tanh()
    return scale * conv(b)


def _without_autocast(conv, a, b):
    with torch.autocast(a.device.type, enabled=False):
        return conv(a) + b


OPS = [
    lambda conv, a, b: conv(a),
    lambda conv, a, b: conv(a).add_(b).relu_(),
    lambda conv, a, b: a.contiguous(),
    lambda conv, a, b: a.transpose(2, 3),
    lambda conv, a, b: conv(a.detach()) * b,
    lambda conv, a, b: torch.cat([a.chunk(2, 1)[0], b.chunk(2, 1)[1]], 1),
    lambda conv, a, b: checkpoint(conv, a, use_reentrant=False),
    lambda conv, a, b: _Reversed.apply(conv(a)),
    lambda conv, a, b: nn.functional.dropout(a) + b,
    _written_through_a_view,
    _without_gradients,
    _without_autocast,
]


class RandomProgram(nn.Module):
    """Each op reads two earlier values, and some of the values are returned."""

    def __init__(self, chance):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(6))
        self.ops = [(chance.choice(OPS), *chance.choices(range(n + 1), k=2)) for n in range(5)]
        self.returned = chance.sample(range(6), 3)

    def forward(self, x):
        values = [self.convs[-1](x)]
        for index, (op, a, b) in enumerate(self.ops):
            values.append(op(self.convs[index], values[a], values[b]))
        return [values[index] for index in self.returned]


@pytest.mark.parametrize("seed", range(4))
def test_any_outputs_gradients_flow_as_in_eager_mode(tune, seed):
    torch.manual_seed(seed)
    net, tuned, x = tune(RandomProgram(random.Random(seed)))

    def train(module):
        found = []
        for used in ([0], [1], [2], [0, 2], [0, 1, 2]):
            outputs = module(x)
            loss = sum(outputs[index].sin().sum() for index in used)
            wanted = [*outputs, *module.parameters()]
            found.append(torch.autograd.grad(loss, wanted, retain_graph=True, allow_unused=True))
        outputs, weights = module(x), [*module.parameters()]
        loss = sum(y.sin().sum() for y in outputs)
        first = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
        (loss + sum(it.square().sum() for it in first if it is not None)).backward()
        return found, first

    assert_trains_alike(net, tuned, train)


class Critic(nn.Module):
    """Each call changes its spectral norms' vectors and its statistics, and draws numbers."""

    def __init__(self):
        super().__init__()
        # Before a batch norm, a bias would get a gradient that is all rounding error.
        first = nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 4, 3, padding=1, bias=False))
        nn.init.normal_(first.parametrizations.weight.original)
        self.body = nn.Sequential(first, nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout())
        self.head = nn.utils.spectral_norm(nn.Conv2d(4, 3, 3))

    def forward(self, x):
        y = self.head(self.body(x))
        return y[:, :2], y[:, 1:].transpose(2, 3), y[:, :1].expand(-1, 3, -1, -1)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_penalty_on_the_gradient_is_that_of_its_own_forward_pass(tune, autocast):
    torch.manual_seed(0)
    net, tuned, x = tune(Critic())
    dtype = torch.float32 if autocast else torch.float64

    def train(module):
        real, fake = (it.to(dtype).clone().requires_grad_() for it in (x, x.flip(0)))
        seen = []
        real.register_hook(lambda grad: seen.append(grad.shape))
        with torch.autocast(x.device.type, torch.float16, autocast):
            scores = [sum(y.float().sin().sum() for y in module(it)) for it in (real, fake)]
        [grad] = torch.autograd.grad(scores[0], real, create_graph=True)
        (sum(scores) + grad.square().sum()).backward()
        return grad, seen

    tolerance = {"atol": 0.1, "rtol": 0.02} if autocast else {}
    assert_trains_alike(net.to(dtype), tuned.to(dtype), train, **tolerance)


class Normalised(nn.Module):
    """Its vectors are far from converged, so each call changes them by much."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.spectral_norm(nn.Conv2d(2, 3, 1))

    def forward(self, x):
        return self.layer(x)


def test_inductor_computes_gradients_from_what_the_forward_pass_read():
    torch.manual_seed(0)
    plain = Normalised().double()
    net, tuned, x = twins_of(plain, *COMPILED)

    def train(module):
        module(x).sin().sum().backward()
        first = [it.grad.clone() for it in module.parameters()]
        sum(module(it).sin().sum() for it in (x, x.flip(0))).backward()
        return first

    assert_trains_alike(net, tuned, train)


def test_a_batch_of_gradients_is_right_and_a_changed_input_is_noticed(tune):
    net, tuned, x = tune(nn.Sequential(nn.Conv2d(2, 1, 3), nn.BatchNorm2d(1), nn.Tanh()))
    jacobian = torch.autograd.functional.jacobian
    assert_trains_alike(net, tuned, lambda module: jacobian(module, x, vectorize=True))
    y = tuned(changed := x.clone().requires_grad_())
    changed.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), changed, create_graph=True)
