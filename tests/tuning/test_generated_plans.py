"""Generated kernels inside plans: searched, compiled, emitted, and shown in the tables."""

import runpy
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from torch import nn

import profiler
from profiler.backends.interface import Target
from profiler.measure.accuracy import tolerance_of
from profiler.runs.records import Run
from profiler.runs.tuning import Try, Tuning
from profiler.tuning.backend import emitted_backend
from profiler.tuning.candidates import candidates, step_names
from profiler.tuning.emitting import emit
from profiler.tuning.generated import SWITCH, is_generated
from profiler.tuning.layer_group import group_layers
from profiler.tuning.proposals import (
    close_rival_without_kernels,
    propose_plans,
    propose_without_kernels,
)
from profiler.tuning.rewrites.cuda_graph import cuda_graph
from profiler.tuning.rewrites.inductor import inductor
from profiler.tuning.runtime.capture import capture
from profiler.tuning.runtime.drop_in import apply_plans
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.runtime.plan import Plan
from profiler.workload.scenario import Workload
from tests.support import SAMPLE, cli_json, environment, explained

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:.*([Tt]uned)")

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
    layers = [match.layer for match in find_layers(capture(net, [x]).graph)]
    options = {layer.key: candidates(layer, None) for layer in layers}
    others = {key: next(s for s in each if not is_generated(s)) for key, each in options.items()}
    firsts = {key: each[0] for key, each in options.items()}
    return Plan(firsts, call_rewrites, [x.shape], tolerance_of(x.dtype, x.is_cuda), others)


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
    plan = first_choices(*example())
    names = [step_names(steps)[-1].split()[0] for steps in plan.layers.values()]
    assert names == ["rolling_kernel", "depthwise_kernel", "rolling_kernel"]
    monkeypatch.setenv(SWITCH, "0")
    assert not first_choices(*example()).has_generated_kernels


def test_every_candidate_is_right_in_a_whole_plan():
    net, x = example()
    tried = 0
    for match in find_layers(capture(net, [x]).graph):
        for steps in filter(is_generated, candidates(match.layer, None)):
            tuned = apply_plans(net, [x], {}, [Plan({match.layer.key: steps}, (), [x.shape])])
            torch.testing.assert_close(tuned(x), net(x), **TOLERANCE, check_stride=True)
            tried += 1
    assert tried >= 12


@pytest.mark.parametrize(
    "call_rewrites",
    [
        [inductor],
        pytest.param([cuda_graph], marks=pytest.mark.gpu),
        pytest.param([inductor, cuda_graph], marks=pytest.mark.gpu),
    ],
    ids=lambda rewrites: "+".join(each.name for each in rewrites),
)
def test_kernels_run_inside_compiled_plans_and_cuda_graphs(call_rewrites):
    net, x = example()
    tuned = apply_plans(net, [x], {}, [first_choices(net, x, *call_rewrites)])
    fresh = torch.randn_like(x)
    torch.testing.assert_close(tuned(fresh), net(fresh), **TOLERANCE)
    assert ops_run_by(tuned, x) == (set() if cuda_graph in call_rewrites else OPS)


def test_kernels_follow_new_weights_and_new_shapes():
    net, x = example()
    tuned = apply_plans(net, [x], {}, [first_choices(net, x)])
    other, larger = Net().to(DEVICE).eval(), torch.randn(3, 3, 21, 11, device=DEVICE)
    tuned.load_state_dict(other.state_dict())
    torch.testing.assert_close(tuned(larger), other(larger), **TOLERANCE)
    assert ops_run_by(tuned, larger) == OPS
    wide = larger.double()  # No kernel has this dtype.
    torch.testing.assert_close(tuned.double()(wide), other.double()(wide))


def test_the_tables_show_kernels_as_convolutions():
    net, x = example()
    tuned = apply_plans(net, [x], {}, [first_choices(net, x)])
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
    tries = profiler.tune(layer, torch.randn(1, 4, 8, 8, device=DEVICE), budget=5).report.to_dict()
    ours = [it for it in tries["tries"] if "depthwise_kernel" in str(it["rewrites"])]
    assert ours
    assert all(it["outcome"] in ("won", "slower") and it["time_us"] for it in ours)


@pytest.mark.gpu
def test_a_tuned_chain_has_its_kernels_in_the_tables_even_inside_a_cuda_graph(monkeypatch):
    monkeypatch.delenv(SWITCH)
    options = ["--set=depth=100", "--set=size=100", "--variants=tuned", "--tune", "--budget=15"]
    [case] = cli_json("scenario", "conv_add_relu", *options)["cases"]
    [row] = case["convs"]
    assert "cuda_graph" in case["tuning"]["rewrites"]
    assert (row["main_kernel"], row["calls"]) == ("fuseprof_rolling_convolution", 100)
    assert row["flops"] == 100 * 2 * 16 * 100**2 * 8 * 8 * 9
    assert 0 < row["roofline_share"] < 1 or row["cached"]


def test_the_plan_without_kernels_has_the_best_of_the_other_tries():
    net, x = example()
    [group] = group_layers(find_layers(capture(net.stem, [x]).graph))
    options = candidates(group.layer, None)
    for steps in options:
        time_us = 1 if is_generated(steps) else 20 if steps == options[-2] else 30
        group.results[steps] = Try(layer="", rewrites=[], time_us=time_us, converted_us=time_us)
    assert all(is_generated(*plan.values()) for plan in propose_plans([group]).values())
    assert propose_without_kernels([group], compiled=False) == {group.layer.key: options[-2]}
    assert close_rival_without_kernels([group]) == {}
    group.results[options[-2]] = Try(layer="", rewrites=[], time_us=1.1, converted_us=1.1)
    assert close_rival_without_kernels([group]) == {group.layer.key: options[-2]}


def write_emitted_file(plan):
    run = msgspec.json.decode((SAMPLE / "run.json").read_bytes(), type=Run)
    record = Tuning(allow=None, budget_s=1, kept_original=False, gain=2, relative_error=0)
    Path("tuned.py").write_text(emit([record], [plan], run.environment, None))


def test_the_emitted_file_runs_its_own_kernels():
    net, x = example()
    write_emitted_file(first_choices(net, x))
    tuned = runpy.run_path("tuned.py")["apply"](net, x)
    torch.testing.assert_close(tuned(x), net(x), **TOLERANCE)
    assert ops_run_by(tuned, x) == OPS
    assert "BLOCK_M: tl.constexpr" in Path("tuned.py").read_text()


def test_a_further_timing_process_can_apply_the_text_of_a_file_with_kernels(monkeypatch):
    net, x = example()
    write_emitted_file(plan := first_choices(net, x))
    apply_plans(net, [x], {}, [plan])  # This defines the ops, with kernels that can run here.
    backend = emitted_backend(Path("tuned.py").read_text())
    Path("tuned.py").unlink()
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # Only the compiler insists on a kernel's source.
    call = backend.prepare(Workload(net, (x,)), Target(x.device)).call
    torch.testing.assert_close(call(), net(x), **TOLERANCE)
    assert ops_run_by(lambda _: call(), x) == OPS


@pytest.mark.parametrize(
    ("setup", "reason"),
    [("sys.modules['triton'] = None", "Triton is not installed"), ("", "They failed")],
    ids=["no Triton", "no card"],
)
def test_the_emitted_file_says_when_its_kernels_cannot_run(setup, reason):
    net, x = (each.cpu() for each in example())
    write_emitted_file(first_choices(*example()))
    torch.save((net.stem[0], net.stem[1], net.small, net.large, x, net(x)), "parts.pt")
    program = f"""
import sys
sys.modules["profiler"] = None
{setup}
import torch, tuned
stem, norm, small, large, x, expected = torch.load("parts.pt", weights_only=False)
def net(x):
    x = torch.nn.functional.hardtanh(norm(stem(x)), 0, 6)
    return large(torch.nn.functional.leaky_relu(small(x) + x).flatten(2))
with torch.no_grad():
    torch.testing.assert_close(tuned.apply(net, x)(x), expected)
"""
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=environment(TRITON_INTERPRET="0"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("runs without its generated kernels") == 1
    assert reason in done.stderr


COMPILING = """
import torch, triton, tuned
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

for rewrite, groups, arguments, instruction in [
    (tuned.rolling_kernel, 1, (2, 64, 3, 264), "wgmma"),
    (tuned.tiled_kernel, 8, (2, 32, 128), "wgmma"),
    (tuned.depthwise_kernel, 8, ("channels_last", 4, 8), "ld.global.v4"),
]:
    shape, weight = (2, 8, 64, 64), torch.ones(8, 8 // groups, 3, 3, dtype=torch.bfloat16)
    layer = tuned.Layer(
        shape, shape, weight, None, [1, 1], [1, 1], [1, 1], [0, 0], False, groups,
        has_residual=True, activation=(torch.ops.aten.gelu_, (), {}),
    )
    call = rewrite(layer, *arguments).compute
    constants = {k: v for k, v in call.launch.constants.items() if k.isupper()}
    options = {k: v for k, v in call.launch.constants.items() if k.islower()}
    types = ["*bf16"] * 5 + ["i32"] + ["constexpr"] * len(constants)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    signature = dict(zip(call.kernel.arg_names, types, strict=True))
    source = ASTSource(call.kernel, signature, constants, aligned)
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]
    assert instruction in ptx and "st.global.v4" in ptx, rewrite.name
"""


def test_the_emitted_kernels_compile_for_a_card_with_vectors_and_tensor_cores():
    """The interpreter accepts Python that the compiler does not. Compiling needs no card."""
    write_emitted_file(first_choices(*example()))
    variables = environment(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(Path("cache").resolve()))
    done = subprocess.run(
        [sys.executable, "-c", COMPILING], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
