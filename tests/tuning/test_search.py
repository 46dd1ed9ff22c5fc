"""The search, on a clock that the tests set: its checks, its examples, its race and its budget."""

import csv
import random
import runpy
from pathlib import Path
from resource import RLIMIT_FSIZE, getrlimit, setrlimit

import pytest
import torch
from torch import nn

import profiler
from profiler.runs.tuning import Try
from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.bias import bias_as_channel
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.runtime.program import Program
from profiler.tuning.search.layer_group import groups_of_matches
from profiler.tuning.search.log import SearchLog
from profiler.tuning.search.proposals import CompilerCosts
from profiler.tuning.search.race import Side, race
from tests.support import by_variant, cli, cli_json, refused
from tests.tuning.support import by_name, clock, is_rewritten, matches_in, skip_code_generation

SLOW = "Conv2d(8, 8, 31, padding=15, groups=8)"


def slow_layer():
    return nn.Conv2d(8, 8, 5, padding=2, groups=8).eval()


def tune(*args, seconds_of=None, **keywords):
    with clock(seconds_of):
        return profiler.tune(*args, **keywords)


def whole_tries(tuned):
    return [each for each in tuned.report.to_dict()["tries"] if each["layer"] is None]


def spoil_plans(monkeypatch, spoil):
    def spoilt(program, function, module, args, keywords, run=Program.__call__):
        y = run(program, function, module, args, keywords)
        return spoil(y, *args) if program.plan.sites else y

    monkeypatch.setattr(Program, "__call__", spoilt)


@pytest.fixture
def underflowing():
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Conv2d(8, 8, 5, padding=2, groups=8, bias=False) for _ in range(3)))
    for conv in net:
        conv.weight.detach().mul_(0.01)
    net, x = net.half(), torch.randn(1, 8, 24, 24).half()
    assert net(x).abs().max() < 2e-6
    return net, x


def test_an_output_that_underflows_does_not_make_every_plan_wrong(underflowing):
    tuned = tune(*underflowing)
    assert {each["outcome"] for each in whole_tries(tuned)} <= {"won", "slower"}
    assert tuned.gain
    assert "rescaled weights" in tuned.report.to_dict()["notes"][0]
    torch.testing.assert_close(tuned.state_dict(), underflowing[0].state_dict(), rtol=0, atol=0)


def test_a_wrong_plan_is_caught_although_the_output_underflows(underflowing, monkeypatch):
    spoil_plans(monkeypatch, lambda y, x: 1.2 * y)
    tuned = tune(*underflowing, budget=2)
    assert tuned.gain is None
    assert whole_tries(tuned)[0]["reason"].endswith("tolerance 0.01, on rescaled weights")


def test_a_plan_is_checked_on_the_users_own_example(monkeypatch):
    example = torch.randn(2, 8, 9, 9)
    spoil_plans(monkeypatch, lambda y, x: y + torch.equal(x, example))
    reasons = [each["reason"] for each in whole_tries(tune(slow_layer(), example))]
    assert reasons
    assert all("on the example" in reason for reason in reasons)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda y, kept: y * 1.01, "error 0.01 in output 0"),
        (lambda y, kept: y.double(), "other shapes, types"),
        (lambda y, kept: y.to(memory_format=torch.channels_last), "or layouts"),
        (lambda y, kept: kept.copy_(y), "in output 0"),
    ],
    ids=["values", "dtype", "layout", "overwritten"],
)
def test_a_plan_of_right_layers_is_still_checked_as_a_whole(monkeypatch, spoil, reason):
    x, kept = torch.randn(2, 2, 8, 9, 9)
    spoil_plans(monkeypatch, lambda y, x: spoil(y, kept))
    tuned = tune(slow_layer(), x, budget=5)
    assert {(it["outcome"], reason in it["reason"]) for it in whole_tries(tuned)} == {
        ("wrong", True)
    }
    assert tuned.gain is None


def test_a_model_that_magnifies_rounding_gets_no_wide_tolerance():
    class Chaotic(nn.Conv2d):
        def forward(self, x):
            return (1e7 * super().forward(x)).sin()

    tuned = tune(Chaotic(8, 8, 5), torch.randn(2, 8, 9, 9), seconds_of=by_name("fold", "each"))
    assert tuned.gain is None
    assert {it["reason"].partition("tolerance ")[2][:6] for it in whole_tries(tuned)} == {"0.0001"}


def test_state_that_no_copy_holds_leaves_only_plans_whose_layers_are_checked():
    conv, counter = slow_layer(), iter(range(1, 10**6))
    tuned = tune(lambda x: conv(x) * next(counter), torch.randn(1, 8, 9, 9))
    found = tuned.report.to_dict()
    assert (found["gain"], found["rewrites"], found["relative_error"]) == (2, [], None)
    assert "give different results" in " ".join(repr(tuned.report).split())


def test_a_dropout_that_was_left_on_stays_on():
    net, x = nn.Sequential(slow_layer(), nn.Dropout()).eval(), torch.randn(1, 8, 9, 9)
    net[1].train()
    tuned = tune(net, x, seconds_of=by_name("channels_last", "dynamo"))
    assert (tuned.report.to_dict()["rewrites"], tuned.training, tuned[1].training) == (
        ["dynamo"],
        False,
        True,
    )


def test_the_report_names_the_convolutions_that_were_left_as_written():
    class Breaking(nn.Conv2d):
        def forward(self, x):
            torch._dynamo.graph_break()
            return self._conv_forward(x, self.weight, self.bias)

    class Unbatched(nn.Conv2d):
        def forward(self, x):
            return super().forward(x[0])[None]

    def left(*layers, winner):
        tuned = tune(nn.Sequential(*layers), x, seconds_of=by_name("channels_last", winner))
        assert "Left as written: 1 of 1x8x9x9 * 8x8x1x1" in " ".join(repr(tuned.report).split())
        [row] = tuned.report.to_dict()["left_as_written"]
        return row["reason"]

    x = torch.randn(1, 8, 9, 9)
    assert "outside the graphs" in left(
        Breaking(8, 8, 3, 1, 1), nn.Conv2d(8, 8, 1), winner="dynamo"
    )
    assert "no batch" in left(slow_layer(), Unbatched(8, 8, 1), winner="by itself")


@pytest.mark.parametrize(
    ("allow", "lowered"), [(None, False), ("fft", False), (["fft", torch.bfloat16], True)]
)
def test_inexact_rewrites_are_tried_only_where_they_are_allowed(allow, lowered):
    tuned = tune(
        slow_layer(), torch.randn(1, 8, 9, 9), allow=allow, seconds_of=by_name("fft", "each")
    )
    used = str(tuned.report.to_dict()["tries"])
    assert ("fft" in used, "lower_precision" in used) == (bool(allow), lowered)
    assert ("Not exact: fft" in repr(tuned.report)) == bool(allow)


@torch.no_grad()
def test_each_example_gets_a_plan_of_its_own():
    net, inputs = slow_layer(), [torch.randn(batch, 8, 40, 31) for batch in (1, 4)]
    tuned = tune(net, inputs[0], also=inputs[1:], budget=10)
    found = tuned.report.to_dict()
    searches = [found, *found["also"]]
    assert [it["inputs"] for it in searches] == ["1x8x40x31 float32", "4x8x40x31 float32"]
    assert [it["kept_original"] for it in searches] == [False, False]
    assert "for 4x8x40x31 float32" in repr(tuned.report)
    tuned.save("fix.py")
    saved, limits = Path("fix.py").read_bytes(), getrlimit(RLIMIT_FSIZE)
    setrlimit(RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        with pytest.raises(profiler.InputError, match="File too large"):
            tuned.save("fix.py")
    finally:
        setrlimit(RLIMIT_FSIZE, limits)
    assert (Path("fix.py").read_bytes(), [*Path().glob(".*")]) == (saved, [])
    for fast in (tuned, runpy.run_path("fix.py")["apply"](net, inputs[1])):
        for x in (*inputs, torch.randn(3, 8, 40, 31)):
            torch.testing.assert_close(fast(x), net(x), atol=1e-4, rtol=0)
            assert is_rewritten(fast, x)


def test_a_list_can_be_an_input():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = slow_layer()

        def forward(self, tensors):
            return self.conv(sum(tensors))

    net, (a, b) = Summing(), ([torch.randn(n, 8, 24, 24)] * 2 for n in (1, 2))
    tuned = tune(net, a, also=[b], budget=5)
    assert [each["inputs"].count("2x8") for each in tuned.report.to_dict()["also"]] == [2]
    torch.testing.assert_close(tuned(b), net(b), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("also", "message"),
    [
        (torch.ones(1, 8, 9, 9), "list of examples"),
        ([torch.ones(1, 3, 9, 9)], "needs 8 channels"),
        ([(torch.ones(1, 8, 9, 9),) * 2], "takes 1 input"),
    ],
)
def test_a_bad_further_example_is_refused(also, message):
    with pytest.raises(profiler.InputError, match=message):
        profiler.tune(slow_layer(), torch.ones(1, 8, 9, 9), also=also)


def test_further_examples_on_the_command_line():
    command = ["layer", SLOW, "--input=1x8x40x31", "--device=cpu", "--max-time=0.1"]
    run = cli_json(*command, "--variants=tuned", "--tune", "--also=4x8x24x24")
    [further] = by_variant(run)["tuned"]["tuning"]["also"]
    assert (further["inputs"], further["kept_original"]) == ("4x8x24x24 float32", False)
    table = cli("show", "--by=tuning", "--format=csv").stdout.splitlines()
    assert {row["example"] for row in csv.DictReader(table)} == {
        "",
        further["inputs"],
        "sizes that vary",
    }
    assert "Add --tune" in refused(*command, "--also=4x8x24x24")
    assert "Cannot read the input" in refused(*command, "--tune", "--also=big")
    failed = cli(*command, "--variants=eager", "--tune", "--also=4x3x9x9", "--by=tuning", status=1)
    assert "needs 8 channels" in failed.stderr
    assert "Measure with --tune" not in failed.stdout


def three_second_calls(name):
    return 0.1 if "channels_last" in name or "each" in str(name) else 3


@pytest.mark.parametrize("budget", [2, 8, 14, 20, 40, None])
def test_a_slow_call_leaves_time_for_tries_or_gives_the_true_reason(budget):
    tuned = tune(
        slow_layer(), torch.randn(1, 8, 24, 24), budget=budget, seconds_of=three_second_calls
    )
    found = tuned.report.to_dict()
    assert found["seconds"] <= max(1.5 * found["budget_s"], found["budget_s"] + 3)
    if budget and budget < 10:
        assert "budget" in repr(tuned.report).partition("For inference")[0]
    else:
        assert found["layers"][0]["rewrites"] == ["channels_last"]


def test_the_cost_of_a_transposed_layers_zeros_is_foreseen():
    found = tune(nn.ConvTranspose1d(65, 1, 4096, 1024), torch.randn(12, 65, 40)).report.to_dict()
    tried = {each["rewrites"][-1] for each in found["tries"] if each["layer"] and each["rewrites"]}
    assert "overlap_add" in tried
    assert "channels_last" not in tried


def test_a_long_search_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("profiler.views.progress.monotonic", iter(range(0, 10**6, 3)).__next__)
    tune(slow_layer(), torch.randn(1, 8, 24, 24), budget=5)
    assert "Tuning Conv2d: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gain", "spread", "budget_s", "won", "goes_on"),
    [
        (1.1, 0.01, 60, True, False),
        (1.02, 0, 60, False, False),
        (1.1, 0.3, 60, True, True),
        (1.1, 0.3, 0.3, False, False),
        (1, 0.3, 60, False, True),
    ],
)
def test_a_race_that_cannot_tell_goes_on_while_there_is_time(gain, spread, budget_s, won, goes_on):
    chance = random.Random(0)
    with clock(lambda name: 0.02 * chance.uniform(1 - spread, 1 + spread) / (gain if name else 1)):
        log = SearchLog()
    log.budget_s = budget_s
    outcome = race([Side(print, [], 0.02), Side(print, ["tuned"], 0.02)], torch.device("cpu"), log)
    assert (outcome.won, log.elapsed_s > 0.6) == (won, goes_on)


def test_one_disturbed_timing_does_not_hand_the_win_to_the_recipe(monkeypatch):
    skip_code_generation(monkeypatch)
    usual, disturbed = by_name("fold_width", "inductor", "layers chosen"), iter(range(5))

    def seconds_of(name):
        is_disturbed = "layers chosen" in str(name) and next(disturbed, None) is not None
        return usual(name) * (3 if is_disturbed else 1)

    # With this many layers, only that plan and the recipe are compiled.
    model = nn.Sequential(*(nn.Conv2d(8, 8, size, padding=size // 2) for size in (1, 3, 5, 7)))
    tuned = tune(model.eval(), torch.randn(1, 8, 8, 8), seconds_of=seconds_of, budget=1000)
    tries = {each["rewrites"][0]: each for each in whole_tries(tuned)}
    ours, recipe = tries["layers chosen for the compiler"], tries["the recipe"]
    assert ours["time_us"] > 1.4 * recipe["time_us"]
    assert (ours["outcome"], tuned.gain) == ("won", pytest.approx(4))


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.shortcut = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


def test_a_shortcut_pays_for_its_bias_since_the_next_layer_reads_it_from_memory():
    groups = groups_of_matches(matches_in(Shortcut().eval(), torch.randn(2, 8, 8, 8)))
    [shortcut] = [it for it in groups if not it.layer.has_residual]
    plain, with_bias = ((channels_last,),), ((bias_as_channel,), (channels_last,))
    for steps, bare_us in [(plain, 100), (with_bias, 190)]:
        shortcut.results[steps] = Try(layer=shortcut.name, rewrites=[], bare_us=bare_us)
    costs = CompilerCosts(groups, timer=lambda call, name: 100 * 2)
    assert costs.propose()[shortcut] == with_bias


@pytest.mark.parametrize("is_written", [True, False])
def test_a_norm_is_left_to_the_compiler_only_where_it_needs_a_pass_anyway(is_written):
    last = nn.Conv2d(8, 4, 1) if is_written else nn.AdaptiveAvgPool2d(1)
    net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), last).eval()
    first, *_ = groups = groups_of_matches(matches_in(net, torch.randn(2, 8, 8, 8)))
    folded = ((fold_batch_norm,), (channels_last,))
    first.results[folded] = Try(layer=first.name, rewrites=[], bare_us=100)
    proposed = CompilerCosts(groups, timer=lambda call, name: 10).propose()
    assert proposed[first] == (folded[1:] if is_written else folded)
