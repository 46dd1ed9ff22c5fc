import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.runs.tuning import Try
from profiler.tuning.candidates import candidates
from profiler.tuning.generated import SWITCH
from profiler.tuning.layer_group import group_layers
from profiler.tuning.rewrites.autotune import cudnn_benchmark
from profiler.tuning.rewrites.cuda_graph import cuda_graph
from profiler.tuning.rewrites.fused import cudnn_fused
from profiler.tuning.rewrites.inductor import inductor
from profiler.tuning.rewrites.recipe import recipe
from profiler.tuning.runtime.capture import capture
from profiler.tuning.runtime.drop_in import apply_plans
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.training_runtime.step import compile_step, graph_step
from profiler.tuning.training_runtime.trainable import apply_training_plans
from tests.data import nets
from tests.support import by_variant, cli_json

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*([Tt]uned)")]


@pytest.fixture(autouse=True)
def without_generated_kernels(monkeypatch):
    """These tests are about the rewrites that end in cuDNN, which a kernel would often beat."""
    monkeypatch.setenv(SWITCH, "0")


@pytest.mark.parametrize(
    "wrappers",
    [
        [],
        [cudnn_benchmark],
        [cuda_graph],
        [cudnn_benchmark, cuda_graph],
        [inductor],
        [inductor, cudnn_benchmark, cuda_graph],
        [recipe, cuda_graph],
        [recipe, cudnn_benchmark, cuda_graph],
    ],
    ids=lambda wrappers: "+".join(each.name for each in wrappers),
)
@torch.no_grad()
def test_outputs_are_right_and_outlive_the_next_call(wrappers):
    net, x = nets.Residual().cuda().eval(), torch.randn(2, 3, 35, 35, device="cuda")
    layers = [match.layer for match in find_layers(capture(net, [x]).graph)]
    plan = {layer.key: candidates(layer, None)[0] for layer in layers}
    assert sum((cudnn_fused,) in steps for steps in plan.values()) == 2
    tuned = apply_plans(net, [x], {}, [Plan(plan, wrappers, [x.shape])])
    torch.cuda.empty_cache()
    inputs = [torch.randn_like(x) for _ in range(3)]
    for y, each in zip([*map(tuned, inputs)], inputs, strict=True):
        torch.testing.assert_close(y, net(each), atol=2e-3, rtol=0)
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("tf32", ["on", "off"])
def test_a_narrow_chain_is_folded_within_the_flags(tf32):
    values = ["--set=channels=7", "--set=kernel=7", "--set=layout=channels_last"]
    options = ["--variants=script", "--tune", f"--tf32={tf32}", "--out=o"]
    cases = by_variant(cli_json("scenario", "conv_add_relu", *values, *options))
    tuned = cases["tuned"]
    tries = tuned["tuning"]["tries"]
    assert not [each for each in tries if each["outcome"] == "wrong"]
    assert [each for each in tries if "fold_width 4" in each["rewrites"] and each["time_us"]]
    assert tuned["device_time_us"]
    [layer] = tuned["tuning"]["layers"]
    on_tf32 = any(row["dtype"] == "tf32" for row in tuned["kernels"])
    assert layer["moved_to_tf32"] == (tf32 == "on") >= on_tf32
    assert tuned["relative_error"] < (5e-3 if tf32 == "on" else 1e-5)
    assert "cuDNN 9" in " ".join(Path("o/tuned.py").read_text().split())


@torch.no_grad()
def test_the_emitted_file_applies_to_other_weights():
    text, shape = "Conv2d(7, 7, 7, padding=3), ReLU()", (16, 7, 244, 244)
    options = [f"--input={list(shape)}", "--layout=channels_last", "--variants=eager", "--tune"]
    tuned = by_variant(cli_json("layer", text, *options, "--out=o"))["tuned"]
    assert tuned["status"] == "ok", tuned["reason"]
    assert tuned["tuning"]["file"], f"No rewrite won. Is the card shared? {tuned['tuning']}"
    net = nn.Sequential(nn.Conv2d(7, 7, 7, padding=3), nn.ReLU()).cuda().eval()
    x, other = (torch.randn(shape, device="cuda") for _ in "ab")
    fast = runpy.run_path("o/tuned.py")["apply"](net, x)
    torch.testing.assert_close(fast(other), net(other), atol=5e-3, rtol=0, check_stride=True)


@torch.no_grad()
def test_a_move_onto_tf32_by_cudnn_benchmark_alone_is_told():
    net = nn.Conv2d(7, 7, 7, padding=3, bias=False).cuda().to(memory_format=torch.channels_last)
    x = torch.randn(16, 7, 243, 243, device="cuda").to(memory_format=torch.channels_last)
    [layer] = group_layers(find_layers(capture(net, [x]).graph))
    exact = torch.conv2d(x.double(), net.weight.double(), padding=3)
    before, after = (
        float((y - exact).norm() / exact.norm())
        for y in (net(x), *cudnn_benchmark(lambda x: [net(x)], [x])(x))
    )
    if not before < 5e-5 < after:
        pytest.skip("cuDNN's autotuner makes no such move here")
    layer.results[()] = Try(layer=layer.name, rewrites=[], relative_error=before)
    assert [layer.summary((), each).moved_to_tf32 for each in (False, True)] == [False, True]


@torch.no_grad()
def test_tuning_leaves_the_callers_kernels_alone():
    options = ["--input=16x8x244x244", "--layout=channels_last", "--variants=eager"]
    [untouched] = cli_json("layer", "Conv2d(8, 8, 3, padding=1)", *options)["cases"]
    net = nn.Conv2d(8, 8, 3, padding=1).cuda().to(memory_format=torch.channels_last)
    x = torch.randn(16, 8, 244, 244, device="cuda").to(memory_format=torch.channels_last)
    tuned = profiler.tune(net, x)
    [case] = profiler.profile(net, x, variants=["eager"], max_time=0.1).cases
    assert {row.name for row in case.kernels} == {row["name"] for row in untouched["kernels"]}
    torch.testing.assert_close(tuned(x), net(x), atol=5e-3, rtol=0, check_stride=True)


def test_the_graphs_of_other_tries_and_of_the_caller_are_not_its_memory():
    def peak():
        return profiler.profile(net, x, variants=["eager"], max_time=0.1).cases[0].peak_memory_bytes

    net, x = nn.Conv2d(64, 64, 3).cuda().eval(), torch.randn(16, 64, 128, 128, device="cuda")
    alone = peak()
    with torch.no_grad():
        replay = cuda_graph(lambda x: [net(x)], [x])
    assert peak() == pytest.approx(alone, rel=0.05)
    del replay

    options = ["--input=16x64x512x128", "--variants=eager", "--tune"]
    cases = by_variant(cli_json("layer", "ReLU()", *options))
    assert cases["tuned"]["tuning"]["kept_original"]
    assert cases["tuned"]["peak_memory_bytes"] == cases["eager"]["peak_memory_bytes"]


def test_float64_gets_candidates_that_run():
    net = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.ReLU()).cuda().double()
    report = profiler.tune(net, torch.randn(2, 2, 16, 16, device="cuda").double()).report
    assert {each["outcome"] for each in report.to_dict()["tries"]} | {"won"} == {"won", "slower"}


def test_a_widening_layer_takes_its_bias_as_a_channel():
    options = ["--input=10x3x256x256", "--layout=channels_last", "--variants=eager", "--tune"]
    tuned = by_variant(cli_json("layer", "Conv2d(3, 128, 3, 1, 1)", *options))["tuned"]
    tries = [each for each in tuned["tuning"]["tries"] if "bias_as_channel" in each["rewrites"]]
    assert {each["outcome"] for each in tries} in ({"won", "slower"}, {"slower"})


def graphed(net, x, *compilers):
    layers = [match.layer for match in find_layers(capture(net, [x]).graph)]
    steps = {layer.key: candidates(layer, None)[0] for layer in layers}
    return apply_plans(net, [x], {}, [Plan(steps, [*compilers, cuda_graph], [x.shape])])


@torch.no_grad()
def test_threads_and_streams_take_turns_with_a_graph():
    net, x = nets.Residual().cuda().eval(), torch.randn(8, 3, 96, 96, device="cuda")
    tuned, inputs = graphed(net, x), [torch.randn_like(x) + index for index in range(64)]
    torch.cuda.synchronize()

    def call(each):
        with torch.cuda.stream(torch.cuda.Stream()):
            return tuned(each)

    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(call, inputs))
    torch.cuda.synchronize()
    torch.testing.assert_close(outputs, [net(each) for each in inputs], atol=2e-2, rtol=5e-3)


@pytest.mark.parametrize("compiler", [inductor, recipe], ids=lambda each: each.name)
@torch.no_grad()
def test_a_compiled_graph_follows_weights_shapes_dtypes_and_devices(compiler):
    net, x = nets.Residual().cuda().eval(), torch.randn(2, 3, 35, 35, device="cuda")
    tuned = graphed(net, x, compiler)

    def assert_same(x):
        for _ in range(3):
            torch.testing.assert_close(tuned(x), net(x), atol=5e-3, rtol=5e-3)

    state = nets.Residual().state_dict()
    for module in (tuned, net):
        module.load_state_dict(state)
    assert_same(x)
    for module in (tuned, net):
        next(module.parameters()).mul_(-3)
    with torch.inference_mode():
        assert_same(x)
    assert_same(x[:1])
    tuned.half(), net.half()
    assert_same(x.half())
    if compiler is inductor:
        tuned = graphed(net, x.half())
        tuned.float().cpu(), net.float().cpu()
        assert_same(x.cpu())


@torch.no_grad()
def test_a_tuned_module_can_be_part_of_the_callers_graph():
    net, x = nets.Residual().cuda().eval(), torch.randn(2, 3, 35, 35, device="cuda")
    tuned, other = graphed(net, x), torch.randn_like(x)
    [y] = cuda_graph(lambda x: [tuned(x)], [x])(other)
    torch.testing.assert_close(y, net(other), atol=5e-3, rtol=0)


def test_the_recipe_is_shown_beside_the_winner():
    net, x = nets.Residual().cuda().half(), torch.randn(2, 3, 35, 35, device="cuda").half()
    report = profiler.tune(net, x).report
    found = report.to_dict()
    assert found["tuned_us"] <= 1.01 * found["recipe_us"]
    assert "over the recipe" in repr(report)
    compiled = [each for each in found["tries"] if "inductor" in each["rewrites"]]
    assert {each["outcome"] for each in compiled} - {"won"} <= {"slower"}
    assert compiled


@pytest.mark.parametrize("training", [False, True])
def test_a_graph_survives_the_callers_own_reduce_overhead_compile(training):
    """That mode frees cuBLAS's workspaces, which a product with so long a sum needs."""
    net = nn.Linear(32768, 64).cuda().bfloat16().train(training)
    x = torch.randn(64, 32768, device="cuda", dtype=torch.bfloat16)
    with torch.set_grad_enabled(training):
        if training:
            tuned = apply_training_plans(net, [Plan({}, (compile_step, graph_step), [x.shape])])
        else:
            tuned = apply_plans(net, [x], {}, [Plan({}, [cuda_graph], [x.shape])])
        other = torch.compile(lambda x: x @ x.T, mode="reduce-overhead")
        for _ in range(3):
            torch.testing.assert_close(tuned(x), net(x), atol=0.05, rtol=0)
            other(x)
            torch.cuda.empty_cache()
