"""Plans that are built directly, and a clock on which the winner of a search is known."""

import copy
from collections import Counter
from contextlib import contextmanager

import msgspec
import torch
from torch import nn

import profiler
from profiler.runs.tuning import Allowed
from profiler.tuning.plan import ExamplePlan, Plan, SitePlan, sorted_shapes
from profiler.tuning.rewrite import Pass, is_generated
from profiler.tuning.rewrites import REWRITES
from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.runtime.in_place import runners_of
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.runtime.program import Program
from profiler.tuning.search.candidates import candidates
from profiler.tuning.search.clock import MAKE_CLOCK, Clock
from profiler.tuning.survey import survey
from profiler.workload.building import tensors_in
from profiler.workload.scenario import Workload
from tests.support import ROOT

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAST = ((fold_batch_norm,), (channels_last,))
UNCOMPILED, TRACED, COMPILED = (), ("dynamo",), ("dynamo", "inductor")
GRAPHED = (*COMPILED, "cuda_graph")


def call_module(module, *args):
    return module(*args)


@torch.no_grad()
def matches_in(module, *inputs, blocks=()):
    """Returns the layers of the graphs that Dynamo makes of a call."""
    program = Program(
        ExamplePlan(input_shapes=(), call_rewrites=TRACED, blocks=blocks), False, print
    )
    program(call_module, copy.deepcopy(module), copy.deepcopy(inputs), {})
    return [
        it for region in program.tracer.regions for it in find_layers(region.aten_graph(blocks))
    ]


@torch.no_grad()
def sites_in(module, *inputs):
    """Returns the convolutions that a call makes, each by itself."""
    return [*survey(Workload(copy.deepcopy(module), inputs)).sites.values()]


def plan_of(layers, inputs, call_rewrites=(), steps=LAST, training=False, method="forward"):
    """`steps` may be a function of the layer, or a dict by pass. The plan is as JSON has it."""
    sites = []
    for layer in layers:
        chosen = steps(layer) if callable(steps) else steps
        for name, each in (chosen if isinstance(chosen, dict) else {Pass.OUTPUT: chosen}).items():
            options = candidates(layer, Allowed(), name) if is_generated(each) else []
            others = next((it for it in options if not is_generated(it)), ())
            sites.append(SitePlan.of(layer, name, each, each, others))
    shapes = sorted_shapes(x.shape for x in tensors_in(inputs))
    example = ExamplePlan(input_shapes=shapes, call_rewrites=call_rewrites, sites=tuple(sites))
    plan = Plan(training=training, method=method, examples=(example,))
    return msgspec.json.decode(msgspec.json.encode(plan))


def plan_for(module, *inputs, **options):
    return plan_of([site.layer for site in sites_in(module, *inputs)], inputs, **options)


def tuned_copy(module, *inputs, **options):
    """Returns a copy with a plan for each of its convolutions. Nothing is prepared yet."""
    return profiler.apply(copy.deepcopy(module), plan_for(module, *inputs, **options))


def program_of(tuned):
    return next(iter([*runners_of(tuned).values()][-1].programs.values()))


def graphs_of(tuned):
    return [it for each in program_of(tuned).graphed for it in each.graphs.values()]


def ops_run_by(fn, *inputs):
    with torch.autograd.profiler.profile() as profile:
        fn(*inputs)
    return Counter(event.name for event in profile.function_events)


def is_rewritten(fn, *inputs):
    """A rewritten layer calls the op beneath `conv2d`, or a kernel."""
    ops = ops_run_by(fn, *inputs)
    return not any(ops[f"aten::conv{rank}d"] for rank in (1, 2, 3))


def register(monkeypatch, rewrite):
    """Lets plans name a test's own rewrite."""
    monkeypatch.setitem(REWRITES, rewrite.name, rewrite)
    return rewrite


def skip_code_generation(monkeypatch):
    """Leaves Dynamo and AOTAutograd to compile, which saves many seconds of C++."""
    backend = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr("torch._inductor.compile", lambda graph, inputs, _: backend(graph, inputs))
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda graph, *_, **__: graph)


def by_name(*favourites, original_s=0.01):
    """Returns times on which each of these words in a call's name halves it."""
    favourites = favourites or ("channels_last", "each layer", "each pass")

    def seconds_of(name):
        conversion = 1e-3 if name == ["one pass"] else 1
        return conversion * original_s * 0.5 ** sum(word in str(name) for word in favourites)

    return seconds_of


@contextmanager
def clock(seconds_of=None):
    """Searches inside it time nothing. `seconds_of` gets the rewrites that a call uses."""
    seconds_of = seconds_of or by_name()

    class Set(Clock):
        time_s = 0

        def now(self):
            return self.time_s

        def seconds(self, call, count, device, name):
            seconds = seconds_of(name)
            self.time_s += count * seconds
            return seconds

        def replay_seconds(self, graph, count, name):
            return self.seconds(None, count, None, name)

    token = MAKE_CLOCK.set(Set)
    try:
        yield
    finally:
        MAKE_CLOCK.reset(token)


def setting_the_clock(*favourites):
    """Returns the first lines of a model's file, which set the clock of its worker."""
    return (
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nfrom tests.tuning import support\n"
        f"(kept := support.clock(support.by_name(*{favourites}))).__enter__()\n"
    )


def small_net():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4), nn.ReLU())
    nn.init.normal_(net[1].running_mean, 0, 0.1)
    return net.eval()
