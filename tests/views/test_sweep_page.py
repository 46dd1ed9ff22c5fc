"""Sweeps that were measured on an H200."""

import json
from itertools import product

import pytest

from tests.support import HOSTILE, cli, cli_json, recorded_run, save


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize("name", ["grid", "grid_sample"])
def test_a_summary_fits_a_screen(name, width):
    lines = cli("show", recorded_run(name), COLUMNS=str(width)).stdout.splitlines()
    assert len(lines) <= 48
    assert max(map(len, lines)) <= width
    assert not any("geometric mean" in line for line in lines)


def test_it_finds_seven_channels_against_eight():
    page = cli("show", recorded_run("grid")).stdout
    worst = page.partition("no less work")[2].splitlines()[2].split()
    assert worst == ["512", "11", "7", "channels_last", "1.01", "s", "5.2×", "channels=8"]
    assert "channels 7 → 8" in page.partition("kernel changes")[2].splitlines()[2]
    assert "!1.01 s" in page
    everything = cli("show", recorded_run("grid"), "--top=0").stdout
    assert everything.partition("GPU time")[2].count("channels_last") >= 45


def test_a_large_grid_is_averaged_and_its_names_stay_text():
    run = json.loads(recorded_run("grid").read_text())
    axes = {"a": range(1, 7), "b": range(1, 7), "c": range(1, 6), HOSTILE[1]: HOSTILE[1:3]}
    run["cases"] = [
        {"params": dict(zip(axes, values, strict=True)), "variant": "eager", "status": "ok"}
        | {"median_us": 400 if values[3] == HOSTILE[1] else 100}
        for values in product(*axes.values())
    ]
    page = cli("show", save(run), COLUMNS="80").stdout
    assert len(page.splitlines()) <= 48
    assert "geometric mean over" in page
    assert f"4.0× {HOSTILE[1]}={HOSTILE[2]}" in page


def test_host_time_does_not_hide_the_quickest_algorithm():
    page = cli("show", recorded_run("conv_algorithms")).stdout
    assert "not the least median: FFT_TILING (pass=forward)" in page


def test_the_gate_on_real_runs():
    sample, again, deeper = map(recorded_run, ["sample", "again", "deeper"])
    assert not cli_json("compare", sample, again, "--fail-above=5")["failed"]
    assert not cli_json("compare", again, recorded_run("grid"), "--fail-above=5")["failed"]
    rows = cli_json("compare", sample, deeper, "--fail-above=5", status=1)["rows"]
    assert all(row["unequal_work"] for row in rows)
    assert sum("100 → 110 calls" in row["cause"] for row in rows if row["fails"]) == 17
