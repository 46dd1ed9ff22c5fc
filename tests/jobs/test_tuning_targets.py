"""Which modules of a script are tuned, and what keeps a search from harming the script."""

import copy
import io
import threading

import pytest
import torch
from torch import nn

from profiler.jobs.loops.model_calls import ModuleCalls
from profiler.jobs.loops.tuning import rehearsal
from profiler.jobs.loops.tuning.modules import ModuleSet
from profiler.jobs.loops.tuning.targets import CallLog, Targets
from profiler.tuning.runtime.in_place import runners_of
from tests.tuning.support import (
    by_name,
    clock,
    is_rewritten,
    ops_run_by,
    program_of,
    skip_code_generation,
)

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3))


def calls_in(step):
    log = CallLog()
    targets = Targets(ModuleCalls(), log.add)
    try:
        step()
    finally:
        targets.close()
    return log.main_calls()


def searched(step):
    modules, calls = ModuleSet(lambda _: None), calls_in(step)
    with clock():
        modules.search(calls, torch.device("cpu"), budget_s=1)
    modules.apply()
    return modules


def test_a_model_is_found_beneath_its_head_and_wrappers_with_its_keywords_and_autocast():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(depths=[1], hidden_sizes=[16], embedding_size=8, num_labels=2)
    model = ResNetForImageClassification(config)
    wrapped, teacher = nn.Sequential(nn.Identity(), model), convolutions()

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            wrapped(X)
        with torch.inference_mode():
            teacher(input=X)

    first, second = sorted(calls_in(step), key=lambda call: call.training)
    assert (second.module, second.name.path) == (model.resnet, "wrapped.1.resnet")
    assert (second.training, second.example.autocast) == (True, torch.bfloat16)
    assert (first.module, first.training, first.example.autocast) == (teacher, False, None)
    assert torch.equal(first.example.inputs[0]["input"], X)


def test_a_call_inside_a_model_is_no_target_while_other_threads_serve():
    class Waiting(nn.Sequential):
        def forward(self, x):
            inside.set()
            other.join()
            return super().forward(x)

    class Other(nn.Module):
        def forward(self):
            begun.set()
            inside.wait()

    def step():
        other.start()
        begun.wait()
        net(X)  # This call is missed, since the other is under way.
        net(X)

    net, begun, inside = Waiting(*convolutions()), threading.Event(), threading.Event()
    other = threading.Thread(target=Other())
    assert [call.module for call in calls_in(step)] == [net]


def test_a_module_whose_sizes_vary_gets_one_plan_for_them_all():
    net = convolutions().eval().requires_grad_(False)
    modules = searched(lambda: [net(torch.ones(2, 3, 8, size)) for size in (12, 30, 9, 20)])
    [row] = modules.rows()
    assert {it.input_shapes[0][-1] for it in modules.plan.examples} == {9, 30}
    assert (row.tuning.inputs, bool(modules.plan.any_size)) == ("sizes that vary", True)
    assert is_rewritten(net, torch.ones(2, 3, 8, 77))


def test_twins_share_a_search_and_a_small_module_gets_none():
    first, second, small = convolutions(), convolutions(), nn.Conv2d(3, 1, 1)
    modules = searched(lambda: (first(X), second(X), small(X[:1, :, :1, :1])))
    assert [bool(row.tuning) for row in modules.rows()] == [True, False]
    assert [bool(runners_of(it)) for it in (first, second, small)] == [True, True, False]
    assert len(modules.plan.parts) == 1


class Reaching(nn.Module):
    """Copying it does not copy what `outside` holds."""

    def __init__(self, outside):
        super().__init__()
        self.conv, self.outside = nn.Conv2d(3, 3, 1), outside

    def forward(self, x):
        return self.outside(self.conv(x))


def test_a_module_that_reaches_outside_itself_is_left_alone_before_it_does():
    other, total = convolutions(), torch.zeros(3)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    models = [
        Reaching(lambda y: other(y)),
        Reaching(lambda y: y + total[:1].add_(1)),
        Reaching(lambda y: torch.distributed.all_reduce(y.detach().clone()) or y),
    ]
    try:
        modules = searched(lambda: [it(X) for it in models])
    finally:
        torch.distributed.destroy_process_group()
    reasons = [row.reason for row in modules.rows()]
    assert ["from outside it" in it for it in reasons] == [True, True, False]
    assert "other ranks" in reasons[2]
    assert (total[0], other[1].num_batches_tracked, other[0].weight.grad) == (1, 1, None)


@pytest.mark.parametrize(("free", "single_layers"), [(1_000_000, True), (100_000, None)])
def test_with_little_memory_it_takes_single_layers_or_gives_up(monkeypatch, free, single_layers):
    monkeypatch.setattr(rehearsal, "free_bytes", lambda _: rehearsal.RESERVE_BYTES + free)
    net = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(8)))
    x = torch.randn(4, 3, 32, 32)
    expected, modules = net(x), searched(lambda: net(x))
    [row] = modules.rows()
    assert (row.tuning and row.tuning.single_layers) == single_layers
    assert is_rewritten(net, x) == bool(single_layers)
    assert single_layers or "and 269 MB is free" in row.reason
    torch.testing.assert_close(net(x), expected)


@pytest.mark.parametrize("training", [False, True])
def test_the_script_compiles_nothing_again_after_a_search_or_a_check(training, monkeypatch):
    skip_code_generation(monkeypatch)
    net = convolutions().train(training)

    def step():
        casting = torch.autocast("cpu", enabled=training, cache_enabled=not training)
        with torch.set_grad_enabled(training), casting:
            return net(X)

    def compiles_in_a_step():
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        step()
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] - before

    modules, calls = ModuleSet(lambda _: None), calls_in(step)
    with clock(by_name("inductor")):
        modules.search(calls, torch.device("cpu"), 1000)
    modules.apply()
    assert ("inductor" in modules.plan.examples[0].call_rewrites, compiles_in_a_step()) == (True, 0)
    modules.undo()
    following = ModuleSet(lambda _: None)
    assert following.follow(calls, modules.plan)
    following.apply()
    assert (compiles_in_a_step(), "aten::conv2d" in ops_run_by(step)) == (0, False)


def test_our_calls_inside_the_scripts_autocast_keep_no_cast_of_a_weight():
    net = nn.Conv2d(3, 1, 1, bias=False)
    [call] = calls_in(lambda: net(X))
    with torch.autocast("cpu"), rehearsal.own_calls(call), torch.enable_grad():
        for value in (1, 0):
            nn.init.constant_(net.weight, value)
            with torch.autocast("cpu"):
                assert bool(net(X).any()) == bool(value)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_compiled_model_is_raced_as_it_is():
    torch._dynamo.reset()  # Other tests may have used up Dynamo's limit for a `Sequential`.
    graphs = []
    compiled = torch.compile(convolutions(), backend=lambda graph, _: graphs.append(1) or graph)
    compiled(X)
    [call] = calls_in(lambda: compiled(X))
    assert (call.module, graphs) == (compiled, [1])
    [row] = searched(lambda: compiled(X)).rows()
    assert (row.type, bool(row.tuning.original_us)) == ("OptimizedModule", True)


def test_a_plan_that_fails_gives_way_to_the_original_and_is_in_no_copy():
    net = convolutions().eval()
    expected, modules = net(X), searched(lambda: net(X))
    torch.save(net, file := io.BytesIO())
    assert (b"profiler" in file.getvalue(), type(copy.deepcopy(net))) == (False, nn.Sequential)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        net(X[:, :2])
    assert is_rewritten(net, X)
    program_of(net).uncompiled = lambda *_: 1 / 0
    assert torch.equal(net(X), expected)
    assert "ZeroDivisionError" in modules.failure()
