"""Tuning through the command line and the API. The large kernel gains over 10× on any CPU."""

import copy
import csv
import inspect
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.torch_compat import jit_script, jit_trace
from profiler.workload.building import tensors_in
from tests.data import nets
from tests.support import NETS, by_variant, cli, cli_json, refused
from tests.tuning.support import by_name, clock, small_net

SLOW = "Conv2d(8, 8, 31, padding=15, groups=8), BatchNorm2d(8), ReLU()"
QUICK = ["--device=cpu", "--tune", "--max-time=0.1"]


def slow_net():
    net = nn.Sequential(nn.Conv2d(8, 8, 31, padding=15, groups=8), nn.BatchNorm2d(8), nn.ReLU())
    nn.init.normal_(net[1].running_mean)
    return net


def sabotaged(body):
    """A model file that also breaks the FFT rewrite, in the worker that loads it."""
    Path("net.py").write_text(
        "import os, time\nfrom torch import nn\nfrom profiler.tuning.rewrites import fft, layout\n"
        f"{inspect.getsource(slow_net)}\n{textwrap.dedent(body)}"
    )
    return ["model", "net.py:slow_net", "--input=2x8x40x31", "--variants=tuned_fft", *QUICK]


@pytest.fixture(scope="module")
def tuned_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "run"
    options = ["--variants=eager", "--allow=fft,bfloat16", f"--out={folder}", *QUICK]
    return cli_json("layer", SLOW, "--input=2x8x40x31", *options), folder


def test_the_winner_is_one_more_variant(tuned_run):
    run, folder = tuned_run
    eager, tuned, lower = by_variant(run).values()
    assert (tuned["variant"], lower["variant"]) == ("tuned", "tuned_bfloat16_fft")
    assert eager["tuning"] is None
    found = tuned["tuning"]
    assert not found["kept_original"]
    assert found["gain"] == pytest.approx(found["original_us"] / found["tuned_us"])
    assert tuned["relative_error"] < 1e-5
    assert [row["name"] for row in tuned["kernels"]] != [row["name"] for row in eager["kernels"]]
    assert tuned["peak_memory_bytes"] == found["tuned_memory_bytes"]
    assert eager["peak_memory_bytes"] == found["original_memory_bytes"]
    assert {"won", "slower"} == {each["outcome"] for each in found["tries"]}
    files = {path.name for pattern in ("*.py", "plan*") for path in folder.glob(pattern)}
    assert files == {"tuned.py", "plan.json", "tuned_bfloat16_fft.py", "plan_bfloat16_fft.json"}


def test_lower_precision_is_tried_only_where_it_was_allowed(tuned_run):
    _, tuned, lower = by_variant(tuned_run[0]).values()
    assert not re.search("lower_precision|fft", json.dumps(tuned["tuning"]))
    assert "lower_precision bfloat16" in lower["tuning"]["layers"][0]["rewrites"]
    assert 1e-4 < lower["relative_error"] < lower["tolerance"] == 5e-2
    # In channels last, this layer would hang inside oneDNN on a CPU with bfloat16.
    assert {each["outcome"] for each in lower["tuning"]["tries"]} == {"won", "slower"}


@pytest.mark.parametrize("width", [80, 120])
def test_the_page_gives_the_verdict_and_the_tries(tuned_run, width):
    page = cli("show", tuned_run[1], COLUMNS=str(width)).stdout
    for part in ["as fast as the original", "For inference", "Peak memory", '"plan.json", x)']:
        assert part in page
    eager, tuned, _ = (case["median_us"] for case in tuned_run[0]["cases"])
    assert f"tuned:  {eager / tuned:.2f}× as fast" in page
    assert max(map(len, page.splitlines())) <= width
    table = cli("show", tuned_run[1], "--by=tuning", "--variants=tuned", "--format=csv").stdout
    tries = by_variant(tuned_run[0])["tuned"]["tuning"]["tries"]
    assert [row["outcome"] for row in csv.DictReader(table.splitlines())] == [
        each["outcome"] for each in tries
    ]


def test_the_files_apply_in_another_process(tuned_run):
    run, folder = tuned_run
    plan = json.loads((folder / "plan.json").read_text())
    assert (plan["device_name"], plan["torch"]) == (
        run["environment"]["device_name"],
        torch.__version__,
    )
    script = f"""
import sys, warnings
sys.path.insert(0, {str(folder)!r})
sys.dont_write_bytecode = True
import torch, profiler
from torch import nn
from tuned import apply
{inspect.getsource(slow_net)}
warnings.filterwarnings("error", "The tuned")
torch.set_grad_enabled(False)
net, x, other = slow_net().eval(), torch.randn(2, 8, 40, 31), torch.randn(3, 8, 33, 35)
expected = net(x), net(other)
for fast in apply(net, x), profiler.apply(net, {str(folder / "plan.json")!r}):
    found = fast(x), fast(other)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_stride=True)
    with torch.autograd.profiler.profile() as profile:
        fast(x)
    assert "aten::conv2d" not in str([event.name for event in profile.function_events])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_wrong_convolution_is_caught_where_the_output_would_hide_it():
    Path("deep.py").write_text(
        textwrap.dedent("""
        import dataclasses, torch
        from profiler.tuning.rewrites import layout

        right = layout._transform_all_tensors
        layout._transform_all_tensors = lambda layer, transform: right(
            dataclasses.replace(layer, weight=layer.weight.flip(-1)), transform
        )
        WEIGHT = torch.randn(4, 4, 3, 3) * 1e-7

        def chain(x, weight=WEIGHT):
            for _ in range(20):
                x = (torch.conv2d(x, weight, padding=1) + x).relu()
            return x

        x = torch.randn(1, 4, 9, 9)
        assert (chain(x) - chain(x, WEIGHT.flip(-1))).norm() < 1e-4 * chain(x).norm()
        """)
    )
    run = cli_json("model", "deep.py:chain", "--input=1x4x9x9", "--variants=eager", *QUICK)
    case = by_variant(run)["tuned"]
    flipped = [each for each in case["tuning"]["tries"] if "channels_last" in each["rewrites"]]
    assert {each["outcome"] for each in flipped} == {"wrong"}
    assert all("tolerance" in each["reason"] and not each["time_us"] for each in flipped)
    assert (case["tuning"]["kept_original"], case["tuning"]["file"]) == (True, None)
    assert case["relative_error"] == 0
    assert [each["rewrites"] for each in case["tuning"]["tries"] if each["outcome"] == "won"] == [
        []
    ]
    page = cli("show").stdout
    assert "the original is kept" in page
    assert re.search(r"\n tuned .* no gain", page)


def test_the_search_outlives_a_candidate_that_crashes_and_one_that_hangs():
    command = sabotaged("""
        from profiler.tuning.search import tries
        tries._MIN_COMPILE_S = 1000
        fft._multiply_spectra = lambda *_: os.abort()
        layout.to_contiguous = lambda x: time.sleep(300 * (len(x) == 2)) or x.contiguous()
        """)
    [case] = cli_json(*command, "--allow=fft", "--budget=100", "--timeout=200")["cases"]
    reasons = {each["rewrites"][-1]: each["reason"] for each in case["tuning"]["tries"][1:]}
    assert "crashed" in reasons["fft"]
    assert "stopped after" in reasons["contiguous"]
    assert (case["status"], case["worker_lost"]) == ("ok", False)
    # Whole plans are tried last, so the search went on to its end.
    assert (case["tuning"]["tries"][-1]["layer"], case["tuning"]["untried"]) == (None, 0)
    assert any(
        each["time_us"] for each in case["tuning"]["tries"] if "channels_last" in each["rewrites"]
    )


def test_a_scenario_is_tuned_for_each_set_of_parameters_and_each_layer_once():
    Path("repeated.py").write_text(
        textwrap.dedent("""
        import dataclasses, torch
        from profiler import Scenario, Workload

        def build(p, device):
            layers = [torch.nn.Conv2d(8, 8, 31, padding=15, groups=8) for _ in range(p.depth)]
            return Workload(torch.nn.Sequential(*layers), [torch.randn(2, 8, 40, 31)])

        Params = dataclasses.make_dataclass("Params", [("depth", int, 1)])
        scenario = Scenario(params=Params, build=build)
        """)
    )
    page = cli("scenario", "repeated.py", "--set=depth=1,3", "--variants=script", "--out=o", *QUICK)
    assert "Tuned against the original" in page.stdout
    cases = json.loads(Path("o/run.json").read_text())["cases"]
    assert [case["variant"] for case in cases] == ["script", "tuned"] * 2
    one, three = (case["tuning"] for case in cases[1::2])
    assert [[layer["count"] for layer in found["layers"]] for found in (one, three)] == [[1], [3]]
    assert [each["rewrites"] for each in one["tries"] if each["layer"]] == [
        each["rewrites"] for each in three["tries"] if each["layer"]
    ]
    files = ["tuned_002.py", "tuned_004.py"]
    assert [one["file"], three["file"]] == sorted(f.name for f in Path("o").glob("*.py")) == files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--allow=float16"], "Add --tune"),
        (["--budget=5"], "Add --tune"),
        (["--tune", "--budget=0"], "above 0"),
        (["--tune", "--backward", "--allow=float16"], "for inference"),
        (["--tune", "--allow=ftt"], "Did you mean 'fft'"),
        (["--tune", "--allow=float16", "--allow=bfloat16"], "not both"),
        (["--variants=tuned"], "needs --tune"),
        (["--tune", "--variants=tuned", "--dtype=float64"], "cannot take 1x5x9x9"),
    ],
)
def test_bad_options(options, message):
    assert message in refused("model", f"{NETS}:Block", "--input=1x5x9x9", *options)


def test_tune_returns_a_drop_in_and_leaves_the_caller_alone():
    net, x = slow_net(), torch.randn(2, 8, 40, 31)
    before, random_state = copy.deepcopy(net).eval(), torch.get_rng_state()
    with clock():
        tuned = profiler.tune(net, x)
    assert net.training
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert tuned.report.to_dict()["gain"] == tuned.gain
    assert "CPU times" in repr(tuned.report)
    assert "won" in set(tuned.report.to_dataframe()["outcome"])
    nn.init.zeros_(net[0].weight)
    inputs = [torch.randn_like(x), torch.randn_like(x).to(memory_format=torch.channels_last)]
    for y, each in zip([tuned(each) for each in inputs], inputs, strict=True):
        torch.testing.assert_close(y, before(each), atol=1e-4, rtol=0)
    tuned(x.requires_grad_()).sum().backward()
    assert x.grad.any() and tuned[0].weight.grad.any() and net[0].weight.grad is None
    tuned.save("fix.py")
    assert "def apply(" in Path("fix.py").read_text()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "form", ["scripted", "traced", "exported", "function", "autocast", "compiled"]
)
def test_any_form_of_a_module_is_tuned(form):
    net, x = small_net(), torch.randn(2, 4, 9, 9)
    fn = {
        "scripted": lambda: jit_script(net),
        "traced": lambda: jit_trace(net, (x,)),
        "exported": lambda: torch.export.export(net, (x,)).module(),
        "function": lambda: lambda x: net(x),
        "autocast": lambda: net,
        "compiled": lambda: torch.compile(net, backend="eager"),
    }[form]()
    on_clock = clock(by_name("channels_last", "each layer", "dynamo"))
    with torch.autocast("cpu", enabled=form == "autocast"), torch.inference_mode(), on_clock:
        tuned = profiler.tune(fn, x)
        torch.testing.assert_close(
            tuned(x), net(x), atol=0.05 if form == "autocast" else 1e-4, rtol=0
        )
    [layer] = tuned.report.to_dict()["layers"]
    assert ("bfloat16" in layer["layer"]) == (form == "autocast")
    assert ("+batch_norm" in layer["layer"]) == (form not in ("scripted", "traced"))
    assert tuned.gain


def test_the_budget_ends_the_search():
    tuned = profiler.tune(nets.Residual(), x := torch.randn(1, 3, 32, 32), budget=1e-3)
    found = tuned.report.to_dict()
    assert (found["tries"], tuned.gain) == ([], None)
    assert "Raise the budget" in " ".join(repr(tuned.report).split())
    assert tuned(x).shape == (1, 4)
    with pytest.raises(profiler.InputError, match="no file"):
        tuned.save("fix.py")


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        nets.Branching,
        nets.Counting,
        lambda: jit_script(nn.Sequential(nets.Deciding(), nets.conv())),
        lambda: nn.Sequential(nn.ReLU(True), nets.conv()),
        lambda: (lambda net: lambda x: net(x))(nets.Block()),
        lambda: (lambda net: lambda x: nets.Scores(net(x), {}))(nets.conv()),
    ],
    ids=["branching", "sized by values", "scripted", "writing", "training", "dataclass"],
)
@torch.no_grad()
def test_whatever_runs_is_tuned(make):
    torch.manual_seed(0)
    model, x = make(), torch.randn(2, 16, 9, 9)
    kept = x.clone()
    with clock(by_name("channels_last", "each layer", "dynamo")):
        tuned = profiler.tune(model, x)
    assert tuned.gain and torch.equal(x, kept)
    model = model.eval() if isinstance(model, nn.Module) else model
    for each in (x, -x.abs()):
        torch.testing.assert_close(*(tensors_in(it(each.clone())) for it in (tuned, model)))


def test_a_model_that_cannot_run_is_refused():
    with pytest.raises(profiler.InputError, match="needs 3 channels"):
        profiler.tune(nn.Conv2d(3, 3, 1), torch.randn(2, 16, 9, 9))
