"""The search for a training step, through the API and the command line."""

import copy
import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.errors import InputError
from profiler.tuning.checks.call_check import CallCheck
from profiler.tuning.checks.comparison import Comparison, WrongResult
from profiler.tuning.rewrite import Pass
from profiler.tuning.search import layer_search
from profiler.tuning.snapshot import Snapshot
from profiler.workload.scenario import Workload
from tests.support import TINY, cli, cli_json, refused, save
from tests.training.support import Net, assert_trains_alike, spoil, state_of
from tests.training.test_trainable import steps
from tests.tuning.support import (
    by_name,
    clock,
    is_rewritten,
    setting_the_clock,
    skip_code_generation,
)

pytestmark = pytest.mark.filterwarnings("error:The tuned")

SLOW_LAYER = "Conv2d(16, 16, 25, padding=12, groups=16), BatchNorm2d(16), Dropout()"


def small_net():
    torch.manual_seed(0)
    conv = nn.Conv2d(16, 16, 5, padding=2, groups=16)
    return nn.Sequential(conv, nn.BatchNorm2d(16), nn.Dropout(), nn.BatchNorm2d(16).eval())


def test_tune_returns_a_stand_in_for_the_live_model_and_leaves_that_as_it_was():
    net, x = small_net(), torch.randn(2, 16, 32, 32)
    net(x).sum().backward()
    twin, before = copy.deepcopy(net), copy.deepcopy(state_of(net))
    random_state = torch.get_rng_state()
    with clock():
        tuned = profiler.tune(net, x, backward=True)
    assert type(net) is nn.Sequential and isinstance(tuned, nn.Sequential)
    torch.testing.assert_close(state_of(net), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (tuned[0].weight is net[0].weight, tuned.training, net[3].training) == (
        True,
        True,
        False,
    )
    report = tuned.report.to_dict()
    assert (report["training"], report["reference"], tuned.gain > 1) == (True, "float64", True)
    assert {row["layer"].partition(" of ")[0] for row in report["layers"]} == {
        "output",
        "weight gradient",  # The input needs no gradient.
    }
    assert_trains_alike(twin, tuned, partial(steps, x, count=2), rtol=1e-3, atol=1e-3)


def test_a_saving_that_the_host_takes_back_is_told():
    with clock(by_name("channels_last")):
        tuned = profiler.tune(small_net()[0], torch.randn(2, 16, 8, 8), backward=True)
    assert tuned.report.to_dict()["kept_original"]
    assert "more host time" in " ".join(repr(tuned.report).split())


@pytest.mark.parametrize("winner", ["the recipe", "passes chosen for the compiler"])
def test_a_compiled_step_that_wins_keeps_rewrites_for_other_calls(monkeypatch, winner):
    skip_code_generation(monkeypatch)
    net, x = small_net(), torch.randn(2, 16, 8, 8)
    twin = copy.deepcopy(net)
    with clock(by_name("channels_last", "contiguous", "inductor", winner)):
        tuned = profiler.tune(net, x, backward=True, budget=1000)
    found = tuned.report.to_dict()
    [won] = [it for it in found["tries"] if it["outcome"] == "won" and not it["layer"]]
    assert (won["rewrites"], found["gain"]) == ([winner, "dynamo", "inductor"], 4)
    assert_trains_alike(twin, tuned, partial(steps, x, count=1), rtol=1e-3, atol=1e-3)
    assert is_rewritten(tuned, x[:1])


def test_the_command_reports_both_passes_and_writes_a_file():
    options = ["--input=2x16x32x32", "--variants=eager", "--tune", "--backward", "--budget=35"]
    quick = ["--device=cpu", "--max-time=0.05", "--out=o"]
    _, case = cli_json("layer", SLOW_LAYER, *options, *quick)["cases"]
    tuning = case["tuning"]
    assert (case["status"], case["relative_error"] < 1e-4) == ("ok", True)
    assert "unequal_work" not in str(case["findings"])
    assert 0 < tuning["original_forward_us"] < tuning["original_us"]
    assert min(tuning["original_memory_bytes"], tuning["tuned_memory_bytes"]) > 0
    page = cli("show", "o").stdout
    for part in [
        "For training",
        "forward  backward  peak memory",
        'profiler.apply(module, "plan.json", x)',
    ]:
        assert part in page
    run = json.loads(Path("o/run.json").read_text())
    for after, is_told in [(1000, False), (1500, True)]:
        run["cases"][1]["tuning"] |= {"original_memory_bytes": 1000, "tuned_memory_bytes": after}
        assert ("(50%) more memory" in cli("show", save(run)).stdout) == is_told
    program = f"""
import copy, warnings
warnings.filterwarnings("error", "The tuned")
import torch, tuned
from torch.nn import *
net, x = Sequential({SLOW_LAYER})[:1], torch.randn(2, 16, 32, 32)
twin = copy.deepcopy(net)
with torch.profiler.profile() as recorded:
    tuned.apply(net, x)(x).square().mean().backward()
assert "ByPassesBackward" in {{event.name for event in recorded.events()}}
twin(x).square().mean().backward()
torch.testing.assert_close(net[0].weight.grad, twin[0].weight.grad)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd="o", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_any_scenario_can_be_measured_as_a_training_step():
    options = ["--backward", "--variants=eager", "--tune", "--budget=2"]
    for case in cli_json("scenario", "conv_add_relu", *TINY, *options)["cases"]:
        assert (case["status"], case["params"]["pass"]) == ("ok", "forward_backward")
        assert "backward" in {row["pass"] for row in case["convs"]}
    assert "Leave out one" in refused("scenario", "depthwise", "--backward", "--set=pass=forward")


@pytest.mark.parametrize("name", [Pass.INPUT_GRADIENT, Pass.WEIGHT_GRADIENT])
def test_a_wrong_gradient_never_wins(monkeypatch, name):
    monkeypatch.setattr(layer_search, "candidates", lambda *_: [((spoil, name),)])
    x = torch.randn(2, 4, 9, 9, requires_grad=True)
    with clock():
        tries = profiler.tune(nn.Conv2d(4, 4, 3), x, backward=True).report.to_dict()["tries"]
    wrong = {it["layer"].partition(" of ")[0] for it in tries if it["outcome"] == "wrong"}
    assert wrong == {name}


def faulty(net, fault, x):
    if fault == "input 0":
        x = x + 0.2 * (x - x.detach())
    if fault == "running_var":
        net.stem[1].running_var.data.add_(0.1)
    weights = {
        "mix.0.weight": net.mix[0].weight + 0.2 * (net.mix[0].weight - net.mix[0].weight.data)
    }
    y = torch.func.functional_call(net, weights if fault == "mix.0.weight" else {}, (x,))
    return y + 0.2 * y.detach() if fault == "output 0" else y


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_check_of_a_step_sees_through_dropout_and_names_what_is_wrong(autocast):
    torch.manual_seed(0)
    net, x = Net(), torch.randn(6, 3, 8, 8, requires_grad=True)
    workload = Workload(net, (x,), pass_="forward_backward", autocast=autocast)
    check = CallCheck(workload, Snapshot(net), x.device, [], [torch.float64])
    assert (check.reference_name, check.notes) == ("float64", [])
    assert 0 < check.error(partial(faulty, net, None)) < (5e-2 if autocast else 1e-4)
    for fault in ("output 0", "input 0", "mix.0.weight", "running_var"):
        with pytest.raises(WrongResult, match=fault):
            check.error(partial(faulty, net, fault))


@pytest.mark.parametrize("noise", [0.01, 0.15, 0.5, 1, 3])
def test_however_noisy_gradients_are_zeros_noise_and_the_wrong_sign_fail(noise):
    torch.manual_seed(0)
    truth = {f"the gradient of {n}": torch.randn(500) for n in range(20)}

    def computed(factor):
        return {key: factor * x + noise * torch.randn(500) for key, x in truth.items()}

    comparison = Comparison(computed(1), truth, 5e-2, 0, step=True)
    assert comparison.can_fail and comparison.error(computed(1)) < 1.2 * noise
    for wrong in (computed(-1), computed(0), {key: 0 * x for key, x in truth.items()}):
        with pytest.raises(WrongResult):
            comparison.error(wrong)
    unrelated = {key: torch.randn(500) for key in truth}
    assert not Comparison(unrelated, truth, 5e-2, 0, step=True).can_fail


def test_a_function_is_tuned_with_the_weights_that_it_closes_over():
    net, x = small_net(), torch.randn(2, 16, 32, 32)
    twin = copy.deepcopy(net)
    with clock():
        tuned = profiler.tune(lambda x, scale: scale * net(x), x, scale=2, backward=True)
    torch.testing.assert_close(state_of(net), state_of(twin), rtol=0, atol=0)
    for step in (lambda: tuned(x, scale=2), lambda: 2 * twin(x)):
        torch.manual_seed(0)
        step().square().mean().backward()
    torch.testing.assert_close(state_of(net), state_of(twin), rtol=1e-3, atol=1e-4)
    assert tuned.gain > 1


def test_what_cannot_be_tuned_for_training_is_refused():
    conv, x = nn.Conv2d(2, 2, 3), torch.randn(1, 2, 5, 5)
    for module, options, message in [
        (conv, {"allow": torch.float16}, "autocast"),
        (copy.deepcopy(conv).requires_grad_(False), {}, "no output needs a gradient"),
        (nn.Conv2d(3, 2, 3), {}, "Cannot run Conv2d"),
    ]:
        with pytest.raises(InputError, match=message):
            profiler.tune(module, x, backward=True, **options)


@pytest.mark.gpu
def test_a_deterministic_step_is_compiled_graphed_measured_and_emitted():
    layers = "Conv2d(32, 32, 13, padding=6, groups=32), BatchNorm2d(32), Conv2d(32, 32, 1), GELU()"
    options = ["--input=32x32x56x56", "--autocast=bfloat16", "--backward", "--deterministic"]
    favourites = setting_the_clock("diagonal", "passes chosen", "cuda_graph")
    Path("net.py").write_text(f"{favourites}from torch.nn import *\nnet = Sequential({layers})\n")
    run = cli_json("model", "net.py:net", *options, "--variants=eager", "--tune", "--out=o")
    case = run["cases"][1]
    whole = [it for it in case["tuning"]["tries"] if not it["layer"]]
    assert [it for it in case["tuning"]["tries"] if it["outcome"] in ("wrong", "failed")] == []
    assert sum("cuda_graph" in it["rewrites"] for it in whole) == 2
    assert "fuseprof_diagonal_conv_weight_backward" in {row["main_kernel"] for row in case["convs"]}
    net, x = eval(f"Sequential({layers})", vars(nn)).cuda(), torch.randn(32, 32, 56, 56).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        tuned = runpy.run_path("o/tuned.py")["apply"](copy.deepcopy(net), x.requires_grad_())

    def train(module):
        with torch.autocast("cuda", torch.bfloat16):
            module(x).float().square().mean().backward()

    assert_trains_alike(net, tuned, train, rtol=0.05, atol=2e-3)


def test_a_loop_that_slow_convolutions_dominate_is_pointed_to_tuning():
    net, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 9, 9)
    with profiler.record(out="o"):
        for _ in range(4):
            net(x).sum().backward()
            profiler.step()
    run = json.loads(Path("o/run.json").read_text())
    [case] = run["cases"]
    for share, is_advised in [(0.6, False), (0.05, True)]:
        for row in case["convs"]:
            row |= {
                "roofline_share": share,
                "total_us": 0.4 * (case["mean_us"] or case["median_us"]),
            }
        verdict = "\n".join(cli("show", save(run)).stdout.splitlines()[:12])
        assert ("Tune the slow convolutions: up to" in verdict) == is_advised
        assert ("profiler.tune(module, *inputs, backward=True)" in verdict) == is_advised
        assert is_advised or "--backward" in verdict
