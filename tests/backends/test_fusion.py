"""The fusion report, as far as a CPU can show it."""

import csv
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from tests.support import NETS, TINY, cli, cli_json, reasons

OBSTACLES = ["--input=2x16x16x16", "--device=cpu", "--max-time=0.05"]
NO_FUSER = [] if torch._C._llvm_enabled() else ["no_fuser"]


@pytest.fixture(scope="module")
def obstacles(tmp_path_factory):
    out = tmp_path_factory.mktemp("fusion") / "run"
    options = ["--dtype=float32,float64", "--graph", f"--out={out}"]
    cases = cli_json("model", f"{NETS}:Obstacles", *OBSTACLES, *options)["cases"]
    return out, {(case["variant"], case["params"]["dtype"]): case for case in cases}


@pytest.mark.parametrize(
    ("variant", "dtype", "module", "expected"),
    [
        ("script", "float32", "nothing", ["not_frozen"]),
        ("script", "float32", "in_place", ["not_frozen", "in_place"]),
        ("script", "float32", "shared", ["second_consumer", "not_frozen"]),
        ("frozen", "float32", "gelu", ["onednn"]),
        ("frozen", "float32", "shared", ["second_consumer", "onednn"]),
        ("frozen", "float64", "nothing", ["dtype"]),
    ],
)
def test_each_reason(obstacles, variant, dtype, module, expected):
    assert reasons(obstacles[1][variant, dtype])[module] == expected + NO_FUSER


def test_the_time_at_stake_is_the_traces(obstacles):
    for variant in ("eager", "script"):
        case = obstacles[1][variant, "float32"]
        chains = case["fusion"]["unfused"]
        assert sum(chain["count"] for chain in chains) == 6
        [gelu] = [chain for chain in chains if chain["ops"] == "conv+bias → gelu"]
        [own] = [row["total_us"] for row in case["kernels"] if row["name"] == "aten::gelu"]
        assert own <= gelu["cost_us"] + 1e-6 < sum(row["total_us"] for row in case["kernels"])


def test_the_graph_and_the_costs_of_warming_up(obstacles):
    out, cases = obstacles
    frozen = cases["frozen", "float32"]
    assert "prim::mkldnn_convolution" in frozen["graph"]
    assert min(frozen[key] for key in ("first_call_us", "specialise_us", "new_shape_us")) > 0
    one = ["--variants=frozen", "--set=dtype=float32"]
    assert frozen["graph"].splitlines()[-1] in cli("show", out, *one, "--graph").stdout
    rows = csv.DictReader(cli("show", out, *one, "--by=fusion", "--format=csv").stdout.splitlines())
    assert sum(int(row["count"]) for row in rows if row["kind"] == "unfused") == 6


def test_nnc_groups_are_counted_in_the_graph_and_in_the_trace():
    interpreted_nnc = """
torch._C._jit_override_can_fuse_on_cpu(True)
torch._C._jit_set_te_must_use_llvm_cpu(False)
"""
    Path("nets.py").write_text(NETS.read_text() + interpreted_nnc)
    options = ["--input=1x16x2x2", *OBSTACLES[1:], "--variants=script"]
    [case] = cli_json("model", "nets.py:Obstacles", *options)["cases"]
    report = case["fusion"]
    assert {"ops": "add+relu", "by": "NNC", "in_graph": 2, "in_trace": 2} in report["groups"]
    assert report["agrees"]
    [after] = [chain for chain in report["unfused"] if chain["ops"].endswith("add+relu (NNC)")]
    assert (after["modules"], after["cost_us"] > 0) == (["nothing", "second"], True)


def test_a_loop_is_counted_from_the_trace():
    run = cli_json(
        "scenario",
        "conv_add_relu",
        *TINY[:2],
        "--set=depth=11",
        "--max-time=0.05",
        "--device=cpu",
        "--variants=script",
    )
    for case in run["cases"]:
        [chain] = case["fusion"]["unfused"]
        assert (chain["ops"], chain["count"]) == ("conv → add_ → relu_", 11)
        assert "in_place" in [reason["code"] for reason in chain["reasons"]]
        assert chain["cost_us"] > 0


def test_frozen_attention_keeps_its_modules_through_the_fast_paths_branch():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
            self.mix = nn.Linear(16, 16)

        def forward(self, x):
            return self.mix(self.attention(x, x, x, need_weights=False)[0])

    net, x = nn.Sequential(Block(), Block()), torch.randn(2, 5, 16)
    [case] = profiler.profile(net, x, variants=["frozen"], max_time=0.02).cases
    assert {row.name for row in case.modules} >= {"0.attention", "0.mix", "1.attention", "1.mix"}
