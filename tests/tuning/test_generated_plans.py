"""Generated kernels inside plans: searched, compiled, saved, and shown in the tables."""

import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.runs.tuning import Allowed, Try
from profiler.torch_compat import all_threads_config
from profiler.tuning.rewrite import is_generated, step_names
from profiler.tuning.search.candidates import candidates
from profiler.tuning.search.generated import SWITCH
from profiler.tuning.search.layer_group import groups_of_matches
from profiler.tuning.search.proposals import propose_plans
from tests.support import DATA, cli_json, environment, explained
from tests.tuning.support import (
    COMPILED,
    GRAPHED,
    TRACED,
    clock,
    matches_in,
    plan_of,
    setting_the_clock,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:The tuned")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {"rtol": 0, "atol": 5e-3 if DEVICE == "cuda" else 1e-5}  # A GPU uses TF32.


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    with torch.no_grad():
        yield


class Net(nn.Module):
    """It has a layer for each family of kernels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU6())
        self.small = nn.Conv2d(6, 6, 3, padding=1, groups=6, bias=False)
        self.large = nn.Conv1d(6, 6, 13, padding=6, groups=6)
        self.stem[1].running_mean.normal_()

    def forward(self, x):
        x = self.stem(x)
        return self.large(nn.functional.leaky_relu(self.small(x) + x).flatten(2))


def example():
    torch.manual_seed(0)
    return Net().to(DEVICE).eval(), torch.randn(2, 3, 13, 18, device=DEVICE)


def first_choices(net, x, *call_rewrites):
    layers = [match.layer for match in matches_in(net, x)]
    return plan_of(layers, [x], call_rewrites or TRACED, lambda it: candidates(it, Allowed())[0])


def ops_run_by(fn, x):
    with torch.profiler.profile() as recorded:
        fn(x)
    return {event.name for event in recorded.events() if event.name.startswith("fuseprof::")}


OPS = {
    "fuseprof::rolling_convolution_hardtanh",
    "fuseprof::depthwise_convolution_add_leaky_relu",
    "fuseprof::rolling_convolution",
}


def test_kernels_come_first_unless_they_are_switched_off(monkeypatch):
    def firsts():
        return [candidates(match.layer, Allowed())[0] for match in matches]

    matches = matches_in(*example())
    names = [step_names(steps)[-1].split()[0] for steps in firsts()]
    assert names == ["rolling_kernel", "depthwise_kernel", "rolling_kernel"]
    monkeypatch.setenv(SWITCH, "0")
    assert not any(map(is_generated, firsts()))


def test_every_candidate_is_right_in_a_whole_plan():
    net, x = example()
    tried = 0
    for match in matches_in(net, x):
        for steps in filter(is_generated, candidates(match.layer, Allowed())):
            tuned = profiler.with_plan(net, plan_of([match.layer], [x], TRACED, steps))
            torch.testing.assert_close(tuned(x), net(x), **TOLERANCE, check_stride=True)
            tried += bool(ops_run_by(tuned, x))
    assert tried >= 12


@pytest.mark.parametrize(
    "call_rewrites",
    [
        COMPILED,
        pytest.param((*TRACED, "cuda_graph"), marks=pytest.mark.gpu),
        pytest.param(GRAPHED, marks=pytest.mark.gpu),
    ],
    ids="+".join,
)
def test_kernels_run_inside_compiled_plans_and_cuda_graphs(call_rewrites):
    net, x = example()
    tuned = profiler.with_plan(net, first_choices(net, x, *call_rewrites), x)
    fresh, state = torch.randn_like(x), Net().state_dict()
    net.load_state_dict(state), tuned.load_state_dict(state)
    torch.testing.assert_close(tuned(fresh), net(fresh), **TOLERANCE)
    assert ops_run_by(tuned, x) == (set() if "cuda_graph" in call_rewrites else OPS)


def test_a_trace_of_all_threads_shows_a_compiled_plans_kernels_on_another():
    net, x = example()
    tuned = profiler.with_plan(net, first_choices(net, x, *COMPILED), x)
    recording = torch.profiler.profile(experimental_config=all_threads_config())
    with recording, ThreadPoolExecutor(1) as thread:
        thread.submit(torch.no_grad()(tuned), x).result()
    assert sum(it.name.startswith("fuseprof::") for it in recording.events()) == len(OPS)


def test_kernels_follow_new_weights_and_new_shapes():
    net, x = example()
    tuned = profiler.with_plan(net, first_choices(net, x), x)
    other, larger = Net().to(DEVICE).eval(), torch.randn(3, 3, 21, 11, device=DEVICE)
    tuned.load_state_dict(other.state_dict())
    torch.testing.assert_close(tuned(larger), other(larger), **TOLERANCE)
    # Nothing is traced for this size, so the kernels go without their epilogues.
    assert ops_run_by(tuned, larger) == {
        name.partition("convolution")[0] + "convolution" for name in OPS
    }
    wide = larger.double()  # No kernel has this dtype.
    torch.testing.assert_close(tuned.double()(wide), other.double()(wide))


def test_the_tables_show_kernels_as_convolutions():
    net, x = example()
    tuned = profiler.with_plan(net, first_choices(net, x), x)
    with torch.profiler.profile(record_shapes=True) as recorded:
        tuned(x)
    recorded.export_chrome_trace("trace.json")
    report = explained("trace.json", "--by=conv")
    assert {(*row["weight"], row["fused"], row["flops"]) for row in report["rows"]} == {
        (8, 4, 3, 3, "hardtanh", 2 * 2 * 7 * 9 * 8 * 4 * 9),  # Its channels are padded.
        (6, 1, 3, 3, "add+leaky_relu", 2 * 2 * 7 * 9 * 6 * 9),
        (6, 1, 13, None, 2 * 2 * 63 * 6 * 13),
    }
    assert {"ops": "conv+add+leaky_relu", "by": "fuseprof"} in report["fused"]


def test_the_search_checks_and_times_kernels():
    layer = nn.Conv2d(4, 4, 3, groups=4).to(DEVICE).eval()
    with clock():
        tries = profiler.tune(
            layer, torch.randn(1, 4, 8, 8, device=DEVICE), budget=9
        ).report.to_dict()
    ours = [it for it in tries["tries"] if "depthwise_kernel" in str(it["rewrites"])]
    assert ours
    assert all(it["outcome"] in ("won", "slower") and it["time_us"] for it in ours)


@pytest.mark.gpu
def test_a_tuned_chain_has_its_kernels_in_the_tables_even_inside_a_cuda_graph(monkeypatch):
    monkeypatch.delenv(SWITCH)
    favourites = setting_the_clock("rolling_kernel", "cuda_graph")
    Path("chain.py").write_text(f"{favourites}from scenarios.conv_add_relu import scenario\n")
    options = ["--set=depth=100", "--set=size=100", "--variants=tuned", "--tune", "--budget=30"]
    [case] = cli_json("scenario", "chain.py", *options)["cases"]
    [row] = case["convs"]
    assert "cuda_graph" in case["tuning"]["rewrites"]
    assert (row["main_kernel"], row["calls"]) == ("fuseprof_rolling_convolution", 100)
    assert row["flops"] == 100 * 2 * 16 * 100**2 * 8 * 8 * 9
    assert 0 < row["roofline_share"] < 1 or row["cached"]


def test_the_plan_without_kernels_has_the_best_of_the_other_tries():
    net, x = example()
    [group] = groups_of_matches(matches_in(net.stem, x))
    options = candidates(group.layer, Allowed())
    for steps in options:
        time_us = 1 if is_generated(steps) else 20 if steps == options[-2] else 30
        group.results[steps] = Try(layer="", rewrites=[], time_us=time_us, converted_us=time_us)
    assert all(is_generated(*plan.values()) for plan in propose_plans([group]).values())
    assert next(iter(propose_plans([group], with_kernels=False).values())) == {group: options[-2]}


def test_a_file_of_the_earlier_release_runs_its_kernels_beside_ours():
    old = runpy.run_path(str(DATA / "released/h200_tuned/tuned.py"))
    weight, x = torch.randn(8, 8, 3, 3, device=DEVICE) / 9, torch.randn(1, 8, 9, 10, device=DEVICE)

    def layer(x):
        return (torch.conv2d(x, weight, padding=1) + x).relu()

    plan = first_choices(layer, x)
    [match] = old["find_layers"](old["capture"](layer, [x]).graph)
    theirs = old["Plan"](
        {match.layer.key: [(old["channels_last"],), (old["rolling_kernel"], 2, 64, 4, 264)]}
    )
    for tuned in (old["apply_plans"](layer, [x], {}, [theirs]), profiler.with_plan(layer, plan, x)):
        torch.testing.assert_close(tuned(x), layer(x), **TOLERANCE)
        assert ops_run_by(tuned, x) == {"fuseprof::rolling_convolution_add_relu"}


@pytest.mark.parametrize(
    "setup", ["sys.modules['triton'] = None", ""], ids=["no Triton", "no card"]
)
def test_where_the_kernels_cannot_run_the_plan_uses_its_other_rewrites(setup):
    Path("plan.json").write_text(json.dumps(first_choices(*example())))
    net, x = (each.cpu() for each in example())
    torch.save((net.stem[0], net.stem[1], net.small, net.large, x, net(x)), "parts.pt")
    program = f"""
import sys, warnings
{setup}
import torch, profiler
warnings.filterwarnings("error", "The tuned")
stem, norm, small, large, x, expected = torch.load("parts.pt", weights_only=False)
def net(x):
    x = torch.nn.functional.hardtanh(norm(stem(x)), 0, 6)
    return large(torch.nn.functional.leaky_relu(small(x) + x).flatten(2))
with torch.no_grad():
    tuned = profiler.with_plan(net, "plan.json", x)
    with torch.autograd.profiler.profile() as profile:
        torch.testing.assert_close(tuned(x), expected)
ops = str([event.name for event in profile.function_events])
assert "batch_norm" not in ops and "fuseprof" not in ops
"""
    variables = environment(TRITON_INTERPRET="0")
    done = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


COMPILING = """
import torch, triton
from profiler.tuning.layer import Layer
from profiler.tuning.rewrites import REWRITES
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

for rewrite, groups, arguments, instruction in [
    ("rolling_kernel", 1, (2, 64, 3, 264), "wgmma"),
    ("tiled_kernel", 8, (2, 32, 128), "wgmma"),
    ("depthwise_kernel", 8, ("channels_last", 4, 8), "ld.global.v4"),
]:
    shape, weight = (2, 8, 64, 64), torch.ones(8, 8 // groups, 3, 3, dtype=torch.bfloat16)
    layer = Layer(
        shape, shape, weight, None, [1, 1], [1, 1], [1, 1], [0, 0], False, groups,
        has_residual=True, activation=(torch.ops.aten.gelu_, (), {}),
    )
    call = REWRITES[rewrite](layer, *arguments).compute
    constants = {it.name: it.default for it in call.kernel.params if it.has_default}
    constants = {k: v for k, v in (constants | call.launch.constants).items() if k.isupper()}
    options = {k: v for k, v in call.launch.constants.items() if k.islower()}
    types = ["*bf16"] * 5 + ["i32"] + ["constexpr"] * len(constants)
    types += ["*fp64"] * (rewrite == "rolling_kernel")  # It also takes a norm's sums.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    signature = dict(zip(call.kernel.arg_names, types, strict=True))
    source = ASTSource(call.kernel, signature, constants, aligned)
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]
    assert instruction in ptx and "st.global.v4" in ptx, rewrite
"""


def test_the_kernels_compile_for_a_card_with_vectors_and_tensor_cores():
    """The interpreter accepts Python that the compiler does not. Compiling needs no card."""
    variables = environment(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(Path("cache").resolve()))
    done = subprocess.run(
        [sys.executable, "-c", COMPILING], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
