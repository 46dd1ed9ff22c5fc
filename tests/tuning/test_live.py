"""A tuned model follows whatever the original follows, with nothing to call."""

import copy
import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import profiler
from tests.tuning.support import (
    COMPILED,
    GRAPHED,
    TRACED,
    UNCOMPILED,
    graphs_of,
    is_rewritten,
    plan_for,
    program_of,
    skip_code_generation,
    small_net,
    tuned_copy,
)

SETTINGS = {"shift": 0.0}
KINDS = {"uncompiled": UNCOMPILED, "traced": TRACED, "graphed": GRAPHED}


@pytest.fixture(params=["uncompiled", "traced", pytest.param("graphed", marks=pytest.mark.gpu)])
def pair(request):
    """Returns a function that gives a model in float64, its tuned copy, and an input."""
    device = "cuda" if request.param == "graphed" else "cpu"

    def make(model, shape=(2, 4, 8, 8)):
        model, x = model.to(device, torch.float64), torch.randn(shape).to(device, torch.float64)
        return model, tuned_copy(model, x, call_rewrites=KINDS[request.param]), x

    with torch.no_grad():
        yield make


def assert_same(model, tuned, x, calls=1, **tolerance):
    for _ in range(calls):
        results = []
        for each in (tuned, model):
            torch.manual_seed(1)
            results.append((each(x), each.state_dict(), torch.rand(2, device=x.device)))
        torch.testing.assert_close(*results, **tolerance)


class Config:
    temperature = 1.0


class Block(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.body, self.dropout = small_net(), nn.Dropout()
        self.head = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
        self.config, self.options = Config(), {"flip": False}
        self.eval()

    def forward(self, x):
        y = self.head(self.dropout(self.body(x))) * self.scale / self.config.temperature
        return (y.flip(-1) if self.options["flip"] else y) + SETTINGS["shift"]


def _ema(model):
    for weight in model.parameters():
        weight.data.mul_(0.9).add_(torch.randn_like(weight), alpha=0.1)


def _fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def _new_parameter(model):
    model.body[0].weight = nn.Parameter(torch.randn_like(model.body[0].weight))


def _toggle_hook(model):
    if handle := vars(model).pop("handle", None):
        return handle.remove()
    model.handle = model.body[1].register_forward_hook(lambda module, inputs, y: 2 * y)


CHANGES = [
    _ema,
    _fused_step,
    _new_parameter,
    _toggle_hook,
    lambda it: setattr(it.body[0].weight, "data", torch.randn_like(it.body[0].weight)),
    lambda it: setattr(it.body[0].weight, "data", it.body[0].weight.data.transpose(2, 3)),
    lambda it: it.body[1].running_var.uniform_(0.5, 2),
    lambda it: it.load_state_dict(Block().state_dict()),
    lambda it: setattr(it, "scale", it.scale + 1),
    lambda it: setattr(it.config, "temperature", 2 * it.config.temperature),
    lambda it: it.options.update(flip=not it.options["flip"]),
    lambda it: setattr(it.body[1], "eps", 10 * it.body[1].eps),
    lambda it: it.body.__setitem__(2, nn.Tanh()),
    lambda it: it.dropout.train(not it.dropout.training),
    lambda it: it.train(not it.training),
    lambda it: it.float() if it.body[0].bias.dtype == torch.float64 else it.double(),
    lambda it: SETTINGS.update(shift=torch.rand(()).item()),
]


@pytest.mark.filterwarnings("ignore:The tuned model runs (uncompiled|without its CUDA)")
@pytest.mark.parametrize("seed", range(3))
def test_it_equals_the_original_whatever_changes_between_calls(pair, seed):
    model, tuned, x = pair(Block())
    tolerance = 5e-3 if x.is_cuda else 1e-4  # A GPU uses TF32 for float32.
    assert_same(model, tuned, x)
    for index, change in enumerate(random.Random(seed).sample(CHANGES, len(CHANGES))):
        for each in (model, tuned):
            torch.manual_seed(index)
            change(each)
        x = x.to(model.body[0].bias.dtype)
        assert_same(model, tuned, x, rtol=tolerance, atol=tolerance)
        if index == 9 and not x.is_cuda:  # The later changes meet a program that compiles again.
            tuned.refresh()
    assert is_rewritten(tuned, x)


@pytest.mark.filterwarnings("error:The tuned")
def test_new_values_in_the_weights_need_no_compiling(pair):
    model, tuned, x = pair(Block())
    assert_same(model, tuned, x)
    for change in (_ema, _fused_step, CHANGES[6], CHANGES[7]):
        for each in (model, tuned):
            torch.manual_seed(0)
            change(each)
        assert_same(model, tuned, x)
    assert program_of(tuned).tracer.compiling_calls <= 1
    assert bool(graphs_of(tuned)) == x.is_cuda


@pytest.mark.filterwarnings("ignore:The tuned model runs without its CUDA graph")
@pytest.mark.parametrize(
    "change",
    [lambda w: w.transpose(2, 3), lambda w: w[..., :2, :2], lambda w: w.float()],
    ids=["strides", "shape", "dtype"],
)
def test_a_weight_may_change_its_form_where_it_is(pair, change):
    class Casting(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.to(self.weight.dtype))

    model, tuned, x = pair(Casting(4, 4, 3, bias=False))
    assert_same(model, tuned, x, calls=4)
    for each in (model, tuned):
        each.weight.data = change(each.weight.data)
    assert_same(model, tuned, x, calls=2, rtol=5e-3, atol=5e-3)


@pytest.mark.filterwarnings("ignore:The tuned model runs uncompiled, since a hook")
def test_late_and_global_hooks_fire_and_cost_nothing_once_they_are_gone(pair):
    model, tuned, x = pair(small_net())
    assert_same(model, tuned, x)
    seen = []
    with tuned[0].register_forward_hook(lambda module, inputs, y: seen.append(y)):
        assert_same(model, tuned, x, calls=8)
        assert is_rewritten(tuned, x)
    torch.testing.assert_close(seen, [model[0](x)] * 9)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y + 1):
        assert_same(model, tuned, x)
    tracer = program_of(tuned).tracer
    tracer.runs.clear()
    assert_same(model, tuned, x)
    assert (
        tracer.runs.total() == tracer.compiling_calls == bool(program_of(tuned).plan.call_rewrites)
    )


@dataclasses.dataclass
class Decoded:
    sample: torch.Tensor


class Streaming(nn.Module):
    """It masks its weight in place, keeps state, counts its calls and branches on a value."""

    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.register_buffer("keep", (torch.arange(9) < 5).view(3, 3))
        self.register_buffer("total", torch.zeros(()))
        self.last, self.calls = None, 0

    def forward(self, x):
        self.conv.weight.data.mul_(self.keep)
        y = self.conv(x if self.last is None else x + self.last)
        self.total += y.mean()
        self.last, self.calls = y.tanh(), self.calls + 1
        return Decoded((self.other(y) if y[0, 0, 0, 0] > 0 else y) * self.calls)


@pytest.mark.filterwarnings("ignore:The tuned model runs (uncompiled|without its CUDA)")
def test_state_between_calls_branches_and_dataclasses(pair):
    torch.manual_seed(0)
    model, tuned, x = pair(Streaming().eval())
    for step in range(9):
        ours, theirs = tuned(x := x.roll(step)), model(x)
        assert type(ours) is Decoded
        torch.testing.assert_close(ours.sample, theirs.sample)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict())
    assert tuned.calls == 9
    assert is_rewritten(tuned, x)


class Factorising(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x).flatten(2)
        return torch.linalg.cholesky(y @ y.mT)


@pytest.mark.filterwarnings("ignore:The tuned model runs without its CUDA graph")
def test_an_op_that_raises_still_does(pair):
    model, tuned, x = pair(Factorising(4, 4, 3, bias=False))
    assert_same(model, tuned, x)
    with pytest.raises(torch.linalg.LinAlgError):
        tuned(0 * x)
    with pytest.raises(RuntimeError, match=r"expected input.* to have 4 channels"):
        tuned(x.view(2, 8, 4, 8))


@pytest.mark.filterwarnings("error:The tuned")
def test_an_op_that_raises_still_does_under_inductor():
    model, x = Factorising(4, 4, 3, bias=False), torch.randn(2, 4, 8, 8)
    tuned = tuned_copy(model, x, call_rewrites=COMPILED)
    with torch.no_grad():
        assert_same(model, tuned, x)
        with pytest.raises(torch.linalg.LinAlgError):
            tuned(0 * x)


class Attending(nn.Module):
    """At a batch of 1, tracing and torch's kernels disagree about a layout in it."""

    def __init__(self):
        super().__init__()
        self.first, self.conv, self.norm = (
            nn.Conv2d(4, 4, 1),
            nn.Conv2d(4, 4, 3),
            nn.GroupNorm(2, 4),
        )

    def forward(self, x):
        tokens = self.first(x).flatten(2).transpose(1, 2).contiguous()
        x = tokens.transpose(1, 2).reshape(x.shape) + x
        x = nn.functional.interpolate(x + self.first(self.norm(x)), scale_factor=2.0)
        return self.norm(self.conv(x))


@torch.no_grad()
def test_a_layer_that_is_left_as_written_may_have_another_layout_than_was_traced():
    model, x = Attending(), torch.randn(1, 4, 8, 8)
    tuned = profiler.with_plan(model, plan_for(model, x, call_rewrites=TRACED, steps=()))
    torch.testing.assert_close(tuned(x), model(x))


class Sharing(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x).relu()
        x.add_(1)
        return y, y.permute(0, 2, 3, 1), x


@pytest.mark.filterwarnings("ignore:The tuned model runs without its CUDA graph")
def test_outputs_share_memory_and_inputs_are_written_as_before(pair):
    model, tuned, x = pair(Sharing(4, 4, 1))
    results = []
    for each in (tuned, model):
        y, view, same = each(given := x.clone())
        y.mul_(2)
        assert same is given
        results.append((y, view, given))
    torch.testing.assert_close(*results, check_stride=True)


@pytest.mark.filterwarnings("ignore:The tuned model runs uncompiled, since the call needs grad")
@pytest.mark.filterwarnings("ignore:.*jit.script")  # Forward mode loads its rules with that.
@pytest.mark.parametrize("frozen_stem", [False, True])
def test_derivatives_of_an_inference_plan_are_the_originals(pair, frozen_stem):
    model, tuned, x = pair(Block())
    results = []
    with torch.enable_grad():
        for each in (tuned, model):
            each.body[0].requires_grad_(not frozen_stem)
            weights = [it for it in each.parameters() if it.requires_grad]
            first = torch.autograd.grad(each(x).sin().sum(), weights, create_graph=True)
            second = torch.autograd.grad(sum(it.square().sum() for it in first), weights)
            with forward_ad.dual_level():
                tangent = forward_ad.unpack_dual(each(forward_ad.make_dual(x, x))).tangent
            results.append((first, second, tangent, torch.vmap(each)(x[:, None])))
        assert is_rewritten(tuned, x)
    torch.testing.assert_close(*results)


class Scheduled(nn.Conv2d):
    rate = 0.0

    def forward(self, x):
        return nn.functional.dropout(super().forward(x), self.rate)


def test_a_value_that_keeps_changing_loses_the_compiler_but_not_the_rewrites(monkeypatch):
    skip_code_generation(monkeypatch)
    model, x = Scheduled(4, 4, 3), torch.randn(2, 4, 8, 8)
    tuned = tuned_copy(model, x, call_rewrites=COMPILED, training=True)
    with pytest.warns(UserWarning, match="uncompiled, since a value .* keeps changing") as caught:
        for epoch in range(1, 9):
            model.rate = tuned.rate = epoch / 25
            assert_same(model, tuned, x)
            assert is_rewritten(tuned, x)
    assert len(caught) == 1
    assert program_of(tuned).tracer.compiling_calls == 5


@pytest.mark.filterwarnings("error:The tuned")
@torch.no_grad()
def test_many_models_of_one_class_are_all_compiled():
    class Breaking(nn.Conv2d):
        def forward(self, x):
            torch._dynamo.graph_break()
            return self._conv_forward(x, self.weight, None)

    model, x = Breaking(4, 4, 1), torch.randn(1, 4, 2, 2)
    plan = plan_for(model, x, call_rewrites=TRACED)
    tuned = [profiler.apply(copy.deepcopy(model), plan) for _ in range(10)]
    for each in tuned:
        torch.testing.assert_close(each(x), model(x))
        assert program_of(each).tracer.runs.total() == 1


@pytest.mark.filterwarnings("error")
def test_threads_may_all_meet_new_layers_at_once():
    net, barrier = small_net(), threading.Barrier(4)
    tuned = tuned_copy(net, torch.ones(1, 4, 8, 8))

    def serve(size):
        barrier.wait()
        x = torch.ones(1, 4, size, 8)
        torch.testing.assert_close(tuned(x), net(x))

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(serve, range(8, 20))]


def test_threads_get_their_own_results_and_leave_no_setting_behind(pair):
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    model, tuned, x = pair(small_net())
    settings = [it.get_config_copy() for it in (dynamo, inductor)]
    tuned(x)
    barrier, inputs = threading.Barrier(4), [x + index for index in range(40)]

    @torch.no_grad()
    def serve(start):
        barrier.wait()
        return [*map(tuned, inputs[start::4])]

    with ThreadPoolExecutor(4) as pool:
        for start, outputs in enumerate(pool.map(serve, range(4))):
            torch.testing.assert_close(outputs, [*map(model, inputs[start::4])])
    assert [it.get_config_copy() for it in (dynamo, inductor)] == settings


@pytest.mark.filterwarnings("error:The tuned")
def test_other_shapes_get_the_rewrites_and_are_compiled_if_they_stay(pair):
    model, tuned, x = pair(small_net())
    runner = type(tuned)._fuseprof_runners["forward"]
    for size in (3, 5, 3, 7):
        assert_same(model, tuned, x[..., :size])
    assert len(runner.programs) == 1
    assert_same(model, tuned, x[..., :7])
    assert is_rewritten(tuned, x[..., :7]) and is_rewritten(tuned, x[..., :2])
    example, *others = runner.programs.values()
    # With Inductor, one program serves all these sizes. Without it, the size that stayed is traced.
    compiles = len(others) + runner.any_size.tracer.compiling_calls
    assert compiles == bool(example.plan.call_rewrites)
    assert not any(it.graphs for each in (example, *others, runner.any_size) for it in each.graphed)
