"""Every page opens with the answer."""

import json
import shlex
from pathlib import Path

import msgspec
import pytest

from profiler.explain.evidence import Evidence
from profiler.explain.findings import find_causes
from profiler.trace.reader import read_trace
from tests.support import DATA, HOSTILE, NETS, TINY, cli, cli_json, recorded, recorded_run, save


def next_command(*args):
    page = cli(*args, "--format=markdown").stdout
    return shlex.split(page.partition("### Next\n\n```\n")[2].partition("\n")[0])


def test_a_script_is_advised_to_tune_unless_it_waits_for_its_data():
    folder = DATA / "released/h200_lightning_script"
    assert next_command("show", folder) == ["fuseprof", "run", "--tune", "train_pl.py"]
    run = json.loads((folder / "run.json").read_text())
    [case] = run["cases"]
    case["breakdown"] = cli_json("trace", folder / case["trace"])["traces"][0]["breakdown"]
    assert "--tune" in next_command("show", save(run))
    case["findings"][0] |= {"code": "input_bound", "cost_us": 0.4 * case["mean_us"]}
    assert "tune" not in cli("show", save(run)).stdout.lower()


@pytest.mark.parametrize("width", [80, 120])
def test_a_models_page_fits_50_lines_with_the_verdict_in_the_first_ten(width):
    """The run is given a roofline, a fourth variant and more findings than fit."""
    run = json.loads(recorded_run("resnet50").read_text())
    run["job"]["settings"]["device"] = "auto"
    run["cases"].append(run["cases"][0] | {"variant": "cuda_graph"})
    roofline = Evidence(read_trace(recorded("resnet50_train_amp_nchw"))).roofline
    others = ("chain_script_c3_h100_k3_nhwc", "chain_script_c8_h244_k3_nchw")
    findings = [it for name in others for it in find_causes(Evidence(read_trace(recorded(name))))]
    findings = [finding for finding in findings if finding.cost_us]
    assert len({finding.code for finding in findings}) > 3
    for case in run["cases"]:
        case |= msgspec.to_builtins({"roofline": roofline, "findings": findings})
    lines = cli("show", save(run), COLUMNS=str(width)).stdout.splitlines()
    assert len(lines) <= 50
    labels = [line[:8].strip() for line in lines[:10]]
    assert labels[labels.index("Time") :][:7] == [
        *("Time", "Where", "Limit"),
        *("Do 1", "Do 2", "Do 3", "Next"),
    ]


def test_a_faster_variant_is_advised_only_beyond_the_noise():
    run = json.loads(recorded_run("resnet50").read_text())
    assert "Use frozen: saves 1.24 ms (1.26×), as measured" in cli("show", save(run)).stdout
    run["cases"][2]["iqr_us"] = 1300
    assert "Use frozen" not in cli("show", save(run)).stdout


@pytest.mark.parametrize("noisy", ["eager", "frozen"])
def test_a_gain_from_a_noisy_median_is_not_claimed(noisy):
    run = json.loads(recorded_run("resnet50").read_text())
    for case in run["cases"]:
        case["steady"] = case["variant"] != noisy
    page = cli("show", save(run)).stdout
    assert "Measure frozen again: 1.24 ms faster, but the timing was noisy" in page
    assert "Use frozen" not in page


def test_a_gain_far_beyond_the_noise_is_claimed():
    run = json.loads(recorded_run("resnet50").read_text())
    eager, _, frozen = run["cases"][:3]
    eager |= {"steady": False, "iqr_us": 0.09 * eager["median_us"]}
    frozen |= {"steady": False, "median_us": eager["median_us"] / 22, "iqr_us": 25}
    assert "(22.00×), as measured" in cli("show", save(run)).stdout


def test_a_trace_leads_with_its_costliest_cause():
    lines = cli("trace", DATA / "loops/slow_loader.pt.trace.json.gz").stdout.splitlines()
    assert any(line.startswith(" Do 1   Load data faster (input_bound)") for line in lines[:10])


@pytest.mark.parametrize(
    "args",
    [
        ["scenario", "conv_add_relu", *TINY[:3], "--set=dtype=float64"],
        ["layer", "Conv1d(2, 2, 3, padding='same')", "--input=1x2x9", "--dtype=float64"],
        ["model", "my nets.py:Block", "--input=1x16x5x5", "--layout=channels_last", "--threads=1"],
    ],
    ids=lambda args: args[0],
)
def test_the_next_command_measures_the_same_case(args):
    Path("my nets.py").write_text(NETS.read_text())
    quick = ["--variants=eager", "--max-time=0.01"]
    first = cli_json(*args, *quick, "--out=o")
    program, *words, tune = next_command("show", "o")
    assert (program, tune) == ("fuseprof", "--tune")
    again = cli_json(*words, *quick)
    assert again["cases"][0]["params"] == first["cases"][0]["params"]
    assert again["environment"] == first["environment"]


def test_the_next_command_of_a_grid_shows_its_slowest_case():
    cases = json.loads(recorded_run("grid").read_text())["cases"]
    [case] = cli_json(*next_command("show", "grid.json")[1:])["cases"]
    assert case["median_us"] == max(each["median_us"] for each in cases)


@pytest.mark.parametrize("text", HOSTILE[:4])
def test_a_source_stays_one_word_of_the_command(text):
    run = json.loads(recorded_run("resnet50").read_text())
    run["job"]["source"] = f"{text}; echo 'x --y'"
    assert next_command("show", save(run))[2] == run["job"]["source"]
    page = cli("show", save(run), COLUMNS="40").stdout.partition(" Next ")[2]
    command = page.partition("--tune")[0].replace("\\\n", "")
    assert shlex.split(command)[2] == run["job"]["source"]


def test_a_report_opens_with_the_verdict(page):
    cli("report", recorded("resnet50_train_amp_nchw"), "-o", "page.html")
    page.goto(Path("page.html").resolve().as_uri())
    assert page.locator("header dt").all_inner_texts()[:4] == ["Time", "Where", "GPU", "Limit"]
