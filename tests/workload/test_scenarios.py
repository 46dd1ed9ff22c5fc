from itertools import product
from pathlib import Path

import pytest
import torch

from profiler import Variant
from profiler.workload.building import build_workload
from profiler.workload.grids import parameter_sets
from profiler.workload.sources.scenario_file import load_scenario
from tests.support import ROOT, cli, cli_json, refused, scenario_file

CHAIN = load_scenario(ROOT / "scenarios/conv_add_relu.py")


def test_list():
    scenarios = {each["name"]: each for each in cli_json("list")["scenarios"]}
    chain, precision = scenarios["conv_add_relu"], scenarios["depthwise_precision"]
    assert {p["name"]: (p["default"], p["cpu_default"]) for p in chain["params"]} == {
        "batch": (16, 4),
        "size": (244, 100),
        "kernel": (3, 3),
        "channels": (8, 8),
        "depth": (10, 10),
        "dtype": ("float32",) * 2,
        "layout": ("contiguous",) * 2,
    }
    assert {p["name"]: p["default_grid"] for p in precision["params"]}["stride"] == [1, 3]
    assert "compile (on request)" in cli("list", "conv_add_relu").stdout


def test_the_grid_and_narrowing_it():
    grid = parameter_sets(CHAIN, {}, on_cpu=True, sweep=True)
    assert len(grid) == 90
    assert {(params["batch"], params["depth"]) for params in grid} == {(16, 100)}
    assert len(parameter_sets(CHAIN, {"size": ["100"]}, on_cpu=False, sweep=True)) == 30


@pytest.mark.parametrize(
    ("kernel", "channels", "depth"), list(product([1, 3, 11], [3, 8], [1, 100]))
)
def test_outputs_stay_finite_and_depend_on_the_convolution(kernel, channels, depth):
    params = {"batch": 1, "size": 24, "kernel": kernel, "channels": channels, "depth": depth}
    workload = build_workload(CHAIN.scenario, Variant(), params, torch.device("cpu"))
    [x] = workload.inputs
    y = workload.fn(x)
    assert y.isfinite().all()
    assert (y != 0).float().mean() > 0.5
    assert (y - x).norm() / y.norm() > 0.1


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["conv_ad_relu"], "Did you mean 'conv_add_relu'?"),
        (["nowhere.py"], "no file nowhere.py"),
        (["conv_add_relu", "--set=chanels=3"], "Did you mean 'channels'?"),
        (["conv_add_relu", "--variants=eager,scirpt"], "Did you mean 'script'?"),
        (["conv_add_relu", "--set=layout=channel_last"], "Did you mean 'channels_last'?"),
        (["conv_add_relu", "--set=size=big"], "size must be a whole number"),
        (["conv_add_relu", "--set=depth=0"], "at least 1"),
        (["conv_add_relu", "--set=kernel=3,4"], "kernel must be odd"),
        (["conv_add_relu", "--set=kernel"], "KEY=VALUE"),
        (["conv_add_relu", "--device=gpu"], "Unknown device"),
        (["conv_add_relu", "--max-time=nan"], "above 0"),
        (["conv_add_relu", "--set=batch=100000000"], "out of memory"),
    ],
)
def test_bad_input_leaves_no_run(args, expected):
    assert expected in refused("scenario", *args)
    assert list(Path().glob("traces/*")) == []


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero (mine.py, line 12)"),
        ("def (", "SyntaxError"),
        ("os._exit(3)", "exited with status 3"),
        ("Scenario = dict", "defines no scenario"),
        ("def build(p, device): raise KeyError('oops')", "KeyError: 'oops' (mine.py, line 12)"),
        ("build = lambda p, device: fn", "must return profiler.Workload"),
        ("build = lambda p, d: Workload(fn, [torch.ones(1, device='meta')])", "is on meta"),
    ],
)
def test_a_bad_scenario_file(extra, expected):
    assert expected in refused("scenario", scenario_file("return x", extra), "--variants=eager")
    assert list(Path().glob("traces/*")) == []
