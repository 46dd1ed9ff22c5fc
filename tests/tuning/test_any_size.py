"""Plans for sizes that vary."""

import copy
import json

import pytest
import torch
from torch import nn

import profiler
from profiler.measure.environment import describe_environment
from profiler.tuning.plan_files import to_json
from profiler.tuning.rewrites.folding import fold_width
from profiler.tuning.rewrites.general import general_kernel
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.runtime.in_place import runners_of
from profiler.tuning.search.any_size_layers import NEW_SIZE
from profiler.tuning.search.examples import tune_workload
from profiler.tuning.search.log import SearchLog
from profiler.tuning.sizes import Sizes
from profiler.workload.scenario import Workload
from tests.training.support import assert_trains_alike
from tests.tuning.support import (
    COMPILED,
    DEVICE,
    clock,
    is_rewritten,
    ops_run_by,
    plan_for,
    skip_code_generation,
    small_net,
)

pytestmark = pytest.mark.filterwarnings("error:The tuned")


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.last = nn.ConvTranspose1d(4, 3, 2, 2), nn.Conv1d(3, 3, 3, 1, 2, 2, groups=3)

    def forward(self, x, mask):
        y = self.up(x * mask[:, None]).tanh()
        return (y + self.last(y)).view(len(x), -1)


def inputs(batch, length):
    return torch.randn(batch, 4, length, device=DEVICE), torch.ones(batch, length, device=DEVICE)


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def planning_is_slow(name):
    """A kernel is slower than the library, but for a new size the library plans for long."""
    whole = "each layer" in str(name) or "chosen" in str(name)
    has_kernel = whole or "general_kernel" in str(name)
    planning_s = 0.1 * (NEW_SIZE in name and not has_kernel)
    return (0.02 if has_kernel else 0.01) * (0.9 if "inductor" in name else 1) + planning_s


@pytest.fixture
def kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("FUSEPROF_GENERATED_KERNELS", "1")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


def test_sizes_that_go_together_stay_together_and_none_comes_twice():
    sizes = Sizes([(*inputs(1, 10), 7), (*inputs(4, 16), 7)])
    made = [*sizes.between(2)]
    assert (sizes.varying, sizes.count) == ([(1, 4), (10, 16)], 28)
    assert all(x.shape[::2] == mask.shape and (x.size(1), n) == (4, 7) for x, mask, n in made)
    assert sorted(x.shape[::2] for x, *_ in made) == [(3, length) for length in (10, 12, 14, 16)]
    assert not [*Sizes([inputs(1, 5), inputs(2, 5)]).between(1)]
    assert not Sizes([inputs(1, 10), inputs(1, 10)[:1]]).varying


def tuned_for_sizes(model, first, last, **options):
    """The examples' own searches are left out, which saves their time."""
    device = torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device(DEVICE)
    environment = describe_environment(device, None, cold=False)
    with clock(planning_is_slow):
        return tune_workload(
            Workload(model, first),
            device,
            environment,
            SearchLog(),
            None,
            further_inputs=[last],
            only_any_size=True,
            **options,
        )


@torch.no_grad()
def test_a_kernel_wins_where_new_sizes_keep_coming_and_no_size_compiles(kernels, monkeypatch):
    skip_code_generation(monkeypatch)
    model = Vocoder().to(DEVICE)
    record, runner = tuned_for_sizes(model, inputs(1, 4), inputs(3, 50), budget_s=1000)
    assert (record.rewrites, "general_kernel" in str(record.layers)) == ([*COMPILED], True)
    assert record.gain == pytest.approx(0.11 / 0.018)
    assert record.original_new_size_us > record.tuned_new_size_us == pytest.approx(record.tuned_us)

    plan = json.loads(to_json(runner.plan))
    tuned = profiler.apply(copy.deepcopy(model), plan, *inputs(3, 50))
    compiled = graphs()
    for batch, length in [(1, 2), (1, 33), (2, 1), (4, 4), (2, 60)]:
        call = inputs(batch, length)
        torch.testing.assert_close(tuned(*call), model(*call), atol=5e-3, rtol=0, check_stride=True)
    for call in inputs(2, 2), inputs(3, 50):  # An example has no plan of its own here.
        assert ops_run_by(tuned, *call)["fuseprof::general_convolution_tanh"] == 1
    assert (graphs(), len(runners_of(tuned)["forward"].programs)) == (compiled, 2)


def test_among_few_sizes_the_library_stays_where_it_is_faster_at_a_known_one(kernels):
    record, runner = tuned_for_sizes(Vocoder().to(DEVICE), inputs(2, 4), inputs(9, 4), budget_s=20)
    assert any("general_kernel" in str(it.rewrites) for it in record.tries)
    assert (record.kept_original, runner.plan.any_size) == (True, None)


class Halving(nn.Sequential):
    """It takes only multiples of 4."""

    def forward(self, x):
        return x + nn.functional.interpolate(super().forward(x), scale_factor=4)


@torch.no_grad()
def test_the_report_has_both_times_and_sizes_are_those_that_the_model_takes():
    model, small, large = (
        Halving(nn.Conv2d(2, 2, 4, 4)),
        torch.randn(1, 2, 8, 8),
        torch.randn(1, 2, 24, 32),
    )
    with clock():
        tuned = profiler.tune(model, small, also=[large], budget=9)
    found = tuned.report.to_dict()["any_size"]
    assert (found["gain"], found["layers"][0]["rewrites"]) == (2, ["channels_last"])
    assert all(text in repr(tuned.report) for text in ("for sizes that vary", "at a new size"))
    for x in (torch.randn(2, 2, 12, 40), torch.randn(1, 2, 16, 4).mT):
        torch.testing.assert_close(tuned(x), model(x), check_stride=True)
        assert is_rewritten(tuned, x)
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        tuned(torch.ones(1, 2, 3, 3))


@torch.no_grad()
def test_a_graph_of_any_size_has_live_weights_and_the_same_random_numbers():
    net = nn.Sequential(*small_net(), nn.Upsample(scale_factor=2), nn.Dropout(), nn.Flatten(1))
    net.to(DEVICE).eval()[-2].train()
    plan = plan_for(net, torch.ones(1, 4, 8, 8, device=DEVICE), call_rewrites=COMPILED)
    plan["any_size"] = plan["examples"][0] | {"input_shapes": []}
    tuned, before = profiler.apply(copy.deepcopy(net), plan), graphs()
    for shape in [(1, 4, 9, 6), (1, 4, 5, 31)]:
        for module in (net, tuned):
            module[1].running_var.data.mul_(2)
        x = torch.randn(shape, device=DEVICE)
        outputs = [(torch.manual_seed(0), module(x))[1] for module in (tuned, net)]
        torch.testing.assert_close(*outputs, atol=5e-3, rtol=0, check_stride=True)
    assert graphs() - before == 1


@torch.no_grad()
def test_a_size_that_changes_unannounced_costs_one_compile():
    net, x = small_net(), torch.randn(2, 4, 8, 8)
    steps = (channels_last,), (fold_width, 2)
    tuned = profiler.apply(
        copy.deepcopy(net), plan_for(net, x, call_rewrites=COMPILED, steps=steps)
    )
    runners_of(tuned)["forward"]._has_served, before = True, graphs()
    for shape in [(3, 4, 8, 8), (3, 4, 9, 9), (3, 4, 9, 9), (2, 4, 300, 70), (19, 4, 8, 8)]:
        x = torch.randn(shape)
        torch.testing.assert_close(tuned(x), net(x), check_stride=True)
    assert (graphs() - before, is_rewritten(tuned, x)) == (1, True)
    assert "aten::relu" not in ops_run_by(tuned, x)
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        tuned(x[:, :2].contiguous())


@torch.no_grad()
def test_the_backend_takes_sizes_that_vary_and_follows_the_flag_for_tf32(kernels, monkeypatch):
    if DEVICE == "cpu":
        skip_code_generation(monkeypatch)
    net = nn.Sequential(nn.Conv1d(4, 2, 1)).to(DEVICE)
    steps = (channels_last,), (general_kernel, 64, 16, 1, "plain")
    plan = plan_for(net, inputs(2, 5)[0], call_rewrites=COMPILED, steps=steps)
    plan["examples"][0]["sites"][0]["steps_uncompiled"] = []
    compiled = torch.compile(net, backend="fuseprof", dynamic=True, options={"plan": plan})
    for length, tf32 in [(7, True), (9, True), (9, False)]:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
        x, _ = inputs(3, length)
        torch.testing.assert_close(compiled(x), net(x), atol=5e-3, rtol=0)
        assert ops_run_by(compiled, x)["fuseprof::general_convolution"] == tf32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_each_change_to_the_weights_shows_at_any_size(device, monkeypatch):
    if device == "cpu":
        skip_code_generation(monkeypatch)
    net = small_net().to(device, torch.float64)
    plan = plan_for(net, torch.ones(2, 4, 5, 5).to(net[0].weight), call_rewrites=COMPILED)
    plan["any_size"] = plan["examples"][0] | {"input_shapes": []}
    tuned = profiler.apply(copy.deepcopy(net), plan)

    def assert_follows(change, compiles):
        before = graphs()
        for module in (net, tuned):
            change(module)
        for size in (7, 9, 6):
            x = torch.randn(3, 4, size, size + 1).to(net[0].weight)
            torch.testing.assert_close(tuned(x), net(x))
        assert graphs() - before == compiles
        replayed = runners_of(tuned)["forward"].any_size.replayed
        assert any(it.graphs for it in replayed) == (device == "cuda")

    assert_follows(lambda module: None, compiles=1)
    assert_follows(lambda module: module[1].running_var.data.mul_(3), compiles=0)
    assert_follows(lambda module: setattr(module[0].weight, "data", -module[0].weight), compiles=0)
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_follows(lambda module: module[0].bias.add_(1), compiles=0)
        torch.cuda.synchronize()
    assert_follows(
        lambda module: setattr(module[0].weight, "data", module[0].weight.mT), compiles=1
    )


@pytest.mark.parametrize("call_rewrites", [(), COMPILED])
def test_a_training_plan_follows_sizes_without_a_compile_for_each(kernels, call_rewrites):
    net = Vocoder().to(DEVICE)

    def steps(layer):
        kernel = (pad_channels, 8), (channels_last,), (general_kernel, 64, 16, 1, "plain")
        return kernel if layer.transposed else kernel[1:2]

    plan = plan_for(net, *inputs(2, 5), call_rewrites=call_rewrites, steps=steps, training=True)
    plan["any_size"] = plan["examples"][0] | {"input_shapes": []}
    for site in plan["any_size"]["sites"]:
        site["steps_without_kernels"] = []
    tuned, before = profiler.apply(copy.deepcopy(net), plan), graphs()

    def train(module):
        for length in (6, 9, 4):
            x, mask = inputs(2, length)
            loss = module(x.requires_grad_(), mask).square().mean()
            if length == 9:
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
        return x.grad

    assert_trains_alike(net, tuned, train, atol=5e-3, rtol=0)
    assert graphs() - before == bool(call_rewrites)
    x, mask = inputs(2, 7)
    assert ops_run_by(tuned, x.requires_grad_(), mask)["fuseprof::general_convolution"] == 1


def test_a_plan_that_claims_any_size_for_a_rewrite_of_one_size_is_refused():
    plan = plan_for(small_net(), torch.ones(1, 4, 8, 8), steps=((fold_width, 2),))
    plan["any_size"] = plan["examples"][0]
    with pytest.raises(profiler.InputError, match="fold_width does not hold at any size"):
        profiler.apply(small_net(), plan)
