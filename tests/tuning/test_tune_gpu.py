"""Tuning on a GPU: cuDNN's rewrites, and CUDA graphs that harm nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.runs.tuning import Allowed
from profiler.tuning.rewrites.fused import cudnn_fused
from profiler.tuning.runtime.capturing import CannotCapture, card_for
from profiler.tuning.search.candidates import candidates
from profiler.tuning.search.generated import SWITCH
from tests.data import nets
from tests.support import by_variant, cli_json
from tests.tuning.support import (
    COMPILED,
    GRAPHED,
    TRACED,
    by_name,
    clock,
    graphs_of,
    matches_in,
    plan_of,
    program_of,
    setting_the_clock,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The tuned")]
CAPTURED = (*TRACED, "cuda_graph")


@pytest.fixture(autouse=True)
def without_generated_kernels(monkeypatch):
    """These tests are about the rewrites that end in cuDNN, which a kernel would often beat."""
    monkeypatch.setenv(SWITCH, "0")
    with torch.no_grad():
        yield


def first_choice(layer):
    return candidates(layer, Allowed())[0]


def tuned_with(net, x, call_rewrites=CAPTURED, prepared=True, training=False):
    layers = [] if training else [match.layer for match in matches_in(net, x)]
    plan = plan_of(layers, [x], call_rewrites, first_choice, training)
    return profiler.with_plan(net, plan, *[x] * prepared)


def residual(*shape):
    return nets.Residual().cuda().eval(), torch.randn(shape or (2, 3, 35, 35), device="cuda")


@pytest.mark.parametrize(
    "call_rewrites",
    [
        TRACED,
        (*TRACED, "cudnn_benchmark"),
        CAPTURED,
        COMPILED,
        (*COMPILED, "cudnn_benchmark", "cuda_graph"),
    ],
    ids="+".join,
)
def test_outputs_are_right_outlive_the_next_call_and_follow_the_weights(call_rewrites):
    net, x = residual()
    assert sum((cudnn_fused,) in first_choice(it.layer) for it in matches_in(net, x)) >= 2
    tuned, state = tuned_with(net, x, call_rewrites), nets.Residual().state_dict()
    assert len(graphs_of(tuned)) == ("cuda_graph" in call_rewrites)
    torch.cuda.empty_cache()
    for module in (tuned, net):
        module.load_state_dict(state)
        next(module.parameters()).data.mul_(-3)
    inputs = [torch.randn_like(x) for _ in range(3)]
    with torch.inference_mode():
        outputs = [tuned(each.clone()) for each in inputs]
    outputs += map(tuned, inputs)
    torch.testing.assert_close(outputs, [*map(net, inputs)] * 2, atol=5e-3, rtol=5e-3)
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("tf32", ["on", "off"])
def test_a_narrow_chain_is_folded_within_the_flags(tf32):
    values = ["--set=channels=7", "--set=kernel=7", "--set=layout=channels_last"]
    options = ["--variants=script", "--tune", "--budget=30", f"--tf32={tf32}", "--out=o"]
    tuned = by_variant(cli_json("scenario", "conv_add_relu", *values, *options))["tuned"]
    assert tuned["status"] == "ok", tuned["reason"]
    tries = tuned["tuning"]["tries"]
    assert not [each for each in tries if each["outcome"] in ("wrong", "failed")]
    assert [each for each in tries if "fold_width 4" in each["rewrites"] and each["time_us"]]
    assert tuned["device_time_us"]
    on_tf32 = any(row["dtype"] == "tf32" for row in tuned["kernels"])
    moved = any(layer["moved_to_tf32"] for layer in tuned["tuning"]["layers"])
    assert moved == (tf32 == "on") >= on_tf32
    assert tuned["relative_error"] < (5e-3 if tf32 == "on" else 1e-5)
    assert tf32 == "off" or torch.cuda.get_device_name() in Path("o/plan.json").read_text()


def test_tuning_leaves_the_callers_kernels_alone():
    options = ["--input=16x8x244x244", "--layout=channels_last", "--variants=eager"]
    [untouched] = cli_json("layer", "Conv2d(8, 8, 3, padding=1)", *options)["cases"]
    net = nn.Conv2d(8, 8, 3, padding=1).cuda().to(memory_format=torch.channels_last)
    x = torch.randn(16, 8, 244, 244, device="cuda").to(memory_format=torch.channels_last)
    with clock(by_name("channels_last", "cudnn_benchmark")):
        tuned = profiler.tune(net, x, budget=20)
    assert "cudnn_benchmark" in tuned.report.to_dict()["rewrites"]
    [case] = profiler.profile(net, x, variants=["eager"], max_time=0.1).cases
    assert {row.name for row in case.kernels} == {row["name"] for row in untouched["kernels"]}
    torch.testing.assert_close(tuned(x), net(x), atol=5e-3, rtol=0, check_stride=True)


def test_the_graphs_of_other_tries_and_of_the_caller_are_not_its_memory():
    def peak():
        return profiler.profile(net, x, variants=["eager"], max_time=0.1).cases[0].peak_memory_bytes

    net, x = nn.Conv2d(64, 64, 3).cuda().eval(), torch.randn(16, 64, 128, 128, device="cuda")
    alone, tuned = peak(), tuned_with(net, x)
    assert graphs_of(tuned) and peak() == pytest.approx(alone, rel=0.05)
    del tuned

    options = ["--input=16x64x512x128", "--variants=eager", "--tune", "--budget=20"]
    Path("net.py").write_text(f"{setting_the_clock('nothing')}from torch.nn import ReLU\n")
    cases = by_variant(cli_json("model", "net.py:ReLU", *options))
    assert cases["tuned"]["tuning"]["kept_original"]
    assert cases["tuned"]["peak_memory_bytes"] == cases["eager"]["peak_memory_bytes"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_every_try_runs_and_the_recipe_is_shown_beside_the_winner(dtype):
    net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU()).to(
        "cuda", dtype
    )
    with clock(by_name("bias_as_channel", "inductor", "cuda_graph", "layers chosen")):
        tuned = profiler.tune(net, torch.randn(2, 1, 16, 16, device="cuda", dtype=dtype))
    found = tuned.report.to_dict()
    assert [it for it in found["tries"] if it["outcome"] not in ("won", "slower")] == []
    assert any("bias_as_channel" in it["rewrites"] for it in found["tries"])
    assert (found["rewrites"], len(graphs_of(tuned))) == ([*GRAPHED], 1)
    assert "over the recipe" in repr(tuned.report)


def test_threads_and_streams_take_turns_with_a_graph():
    net, x = residual(8, 3, 96, 96)
    tuned, inputs = tuned_with(net, x), [torch.randn_like(x) + index for index in range(64)]
    torch.cuda.synchronize()

    @torch.no_grad()
    def call(each):
        with torch.cuda.stream(torch.cuda.Stream()):
            return tuned(each)

    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(call, inputs))
    torch.cuda.synchronize()
    torch.testing.assert_close(outputs, [net(each) for each in inputs], atol=2e-2, rtol=5e-3)


def test_a_weight_that_has_moved_runs_without_the_graph_until_a_refresh():
    net, x = residual()
    tuned = tuned_with(net, x)
    for _ in range(3):
        tuned(x)
    old = [next(module.parameters()).data for module in (tuned, net)]
    for module, weight in zip((tuned, net), old, strict=True):
        next(module.parameters()).data = -2 * weight
    with pytest.warns(
        UserWarning, match="without its CUDA graph, since a weight has moved"
    ) as caught:
        for _ in range(3):
            torch.testing.assert_close(tuned(x), net(x), atol=5e-3, rtol=5e-3)
    assert (len(caught), len(graphs_of(tuned))) == (1, 1)
    tuned.refresh()
    torch.testing.assert_close(tuned(x), net(x), atol=5e-3, rtol=5e-3)
    with pytest.warns(UserWarning, match="none was captured"):
        for _ in range(3):
            tuned(x)
        torch.testing.assert_close(
            tuned.half()(x.half()), net.half()(x.half()), atol=2e-2, rtol=2e-2
        )
    torch.testing.assert_close(
        tuned.float().cpu()(x.cpu()), net.float().cpu()(x.cpu()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("work", [lambda: torch.randn(4, device="cuda"), torch.cuda.synchronize])
def test_nothing_is_captured_while_it_serves_other_sizes(work):
    net, x = residual(1, 3, 16, 16)
    tuned, done = tuned_with(net, x), threading.Event()

    def other():
        while not done.wait(1e-4):
            work()

    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(other)
        try:
            for batch in (1, 2, 2, 2, 3, 1, 1, 1, 1):
                tuned(x.repeat(batch, 1, 1, 1))
        finally:
            done.set()
        neighbour.result()
    runner = type(tuned)._fuseprof_runners["forward"]
    programs = [*runner.programs.values(), runner.any_size]
    assert [sum(len(it.graphs) for it in each.graphed) for each in programs] == [1, 0]


class DrawingOnTheCpu(nn.Conv2d):
    def forward(self, x):
        return x + super().forward(x) * torch.rand(())


class Waiting(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x).flatten(2)
        return torch.linalg.eigvalsh(y @ y.mT)


@pytest.mark.parametrize("training", [False, True])
def test_a_call_that_draws_on_the_cpu_is_not_captured(training):
    net, x = DrawingOnTheCpu(8, 8, 1).cuda(), torch.randn(4, 8, 16, 16, device="cuda")
    with pytest.warns(UserWarning, match="not on the card"), torch.set_grad_enabled(training):
        tuned = tuned_with(net, x, GRAPHED if training else CAPTURED, training=training)
        found = []
        for each in (tuned, net):
            torch.manual_seed(0)
            found.append([each(x) for _ in range(5)])
    torch.testing.assert_close(*found, atol=5e-3, rtol=0)


def test_a_call_that_waits_for_the_host_gets_a_plan_without_a_graph():
    net, x = Waiting(8, 8, 3).cuda(), torch.randn(8, 8, 16, 16, device="cuda")
    with clock(by_name("channels_last", "dynamo", "cuda_graph")):
        tuned = profiler.tune(net, x, budget=20)
    found = tuned.report.to_dict()
    assert found["rewrites"] == ["dynamo"]
    reasons = {it["reason"] for it in found["tries"] if "cuda_graph" in it["rewrites"]}
    assert {reason.partition(",")[0] for reason in reasons} == {"no CUDA graph could be captured"}
    assert torch.randn(2, device="cuda").isfinite().all()
    torch.testing.assert_close(tuned(x), net(x), atol=0, rtol=1e-2)


def test_a_capture_that_fails_leaves_the_process_usable():
    net, x = residual()
    with pytest.raises(CannotCapture), card_for(x.device).capturing():
        torch.randn(4, device="cuda").sum().item()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(2, device="cuda").isfinite().all() and x.cpu().pin_memory().is_pinned()
    torch.cuda.empty_cache()
    tuned = tuned_with(net, x)
    assert graphs_of(tuned)
    torch.testing.assert_close(tuned(x), net(x), atol=5e-3, rtol=0)


def test_a_tuned_module_can_be_part_of_the_callers_graph():
    net, x = residual()
    tuned, graph = tuned_with(net, x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tuned(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, net(x), atol=5e-3, rtol=0)


def long_product():
    """So long a sum needs cuBLAS's workspace."""
    return nn.Linear(32768, 64).cuda().bfloat16(), torch.randn(64, 32768, device="cuda").bfloat16()


def test_a_graph_that_the_caller_captured_earlier_still_replays():
    (net, x), graph, stream = long_product(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = net(x)
    with torch.cuda.graph(graph, stream=stream):
        y = net(x)
    tuned = tuned_with(net, x)
    assert graphs_of(tuned)
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):  # These would get the workspace's memory, if it had been freed.
        neighbours = [torch.ones(1 << 20, device="cuda") for _ in range(16)]
    torch.cuda.synchronize()
    graph.replay()
    torch.testing.assert_close([y, tuned(x)], [expected] * 2, atol=0.05, rtol=0)
    assert all((each == 1).all() for each in neighbours)


@pytest.mark.parametrize("training", [False, True])
def test_a_graph_survives_the_callers_own_reduce_overhead_compile(training):
    """That mode frees cuBLAS's workspaces."""
    net, x = long_product()
    with torch.set_grad_enabled(training):
        tuned = tuned_with(
            net, x, GRAPHED if training else CAPTURED, prepared=False, training=training
        )
        other = torch.compile(lambda x: x @ x.T, mode="reduce-overhead")
        for _ in range(3):
            torch.testing.assert_close(y := tuned(x), net(x), atol=0.05, rtol=0)
            if training:
                y.sum().backward()
            other(x)
            torch.cuda.empty_cache()
    assert len(graphs_of(tuned)) == program_of(tuned).tracer.compiling_calls == 1
