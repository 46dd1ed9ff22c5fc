"""Ordinary models that need more than a copy and a call."""

import os
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.torch_compat import jit_freeze, jit_script, jit_trace
from tests.support import by_variant, cli, cli_json, load

QUICK = ["--device=cpu", "--max-time=0.02"]
ALL_OK = dict.fromkeys(["eager", "script", "frozen"], "ok")


def measure(code, shape, *options, status=0):
    Path("net.py").write_text(f"import torch\nfrom torch import nn\n{code}\n")
    run = cli_json("model", "net.py:net", f"--input={shape}", *QUICK, *options, status=status)
    return by_variant(run)


def statuses(cases):
    return {name: case["reason"] or case["status"] for name, case in cases.items()}


def conv_forms(cases):
    return {(row["dtype"], row["layout"]) for case in cases.values() for row in case["convs"]}


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()


def test_lazy_modules():
    code = "net = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.LazyLinear(2))"
    cases = measure(code, "2x3x8x8", "--dtype=float64", "--layout=channels_last")
    assert statuses(cases) == ALL_OK
    assert conv_forms({"eager": cases["eager"]}) == {("float64", "channels_last")}

    net, x = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d()), torch.randn(2, 3, 8, 8)
    [case] = profiler.profile(net, x, variants="eager", backward=True, max_time=0.02).cases
    assert (case.status, case.relative_error) == ("ok", 0)
    assert profiler.tune(net, x, budget=1e-3)(x).shape == (2, 4, 6, 6)
    assert net[0].has_uninitialized_params()


@pytest.mark.parametrize("norm", ["parametrizations.weight_norm", "spectral_norm"])
def test_parametrised_weights_are_traced(norm):
    cases = measure(f"net = nn.Sequential(nn.utils.{norm}(nn.Conv1d(4, 4, 3)))", "2x4x16")
    assert statuses(cases) == ALL_OK
    assert "Traced" in cases["frozen"]["notes"][0]


def test_a_quantised_convolution_has_a_row():
    code = (
        "from torch.ao.nn import quantized, intrinsic\n"
        "net = nn.Sequential(quantized.Quantize(0.1, 64, torch.quint8), "
        "intrinsic.quantized.ConvReLU2d(3, 8, 3), quantized.DeQuantize())"
    )
    cases = measure(code, "2x3x16x16")
    assert statuses(cases) == ALL_OK
    for case in cases.values():
        [row] = case["convs"]
        assert (row["input"], row["dtype"], row["fused"]) == ([2, 3, 16, 16], "quint8", "relu")
        assert (row["calls"], row["flops"]) == (1, None)


def test_the_command_line_overrules_a_files_precision():
    code = (
        "torch.backends.fp32_precision = 'tf32'\n"
        "def net(x):\n"
        "    flags = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]\n"
        "    assert all(flag.fp32_precision != 'tf32' for flag in flags)\n"
        "    return x + 1"
    )
    assert statuses(measure(code, "2", "--tf32=off", "--variants=eager")) == {"eager": "ok"}


@pytest.fixture
def saved():
    with warnings.catch_warnings(action="ignore"):
        jit_trace(block(), (torch.randn(2, 4, 8, 8),)).save("traced.pt")
        jit_freeze(jit_script(block())).save("frozen.pt")
        jit_freeze(jit_script(block().bfloat16())).save("half.pt")


@pytest.mark.parametrize(
    ("args", "form"),
    [
        (["layer", "Conv2d(4, 4, 3), BatchNorm2d(4), ReLU()", "--autocast=bfloat16"], "bfloat16"),
        (["model", "traced.pt", "--autocast=bfloat16"], "bfloat16"),
        (["model", "half.pt"], "bfloat16"),
        (["model", "frozen.pt", "--dtype=float64"], "float64"),
    ],
)
def test_torchscript_runs_in_the_dtype_that_was_asked_for(saved, args, form):
    cases = by_variant(cli_json(*args, "--input=2x4x8x8", *QUICK))
    assert statuses(cases) == ALL_OK
    assert all(case["convs"] for case in cases.values())
    assert conv_forms(cases) == {(form, "contiguous")}


def test_a_frozen_files_weights_take_the_layout(saved):
    options = ["--input=2x4x8x8", "--layout=channels_last", "--variants=eager", "--out=o"]
    [case] = cli_json("model", "frozen.pt", *options, *QUICK)["cases"]
    events = load(Path("o", case["trace"]))["traceEvents"]
    conv = next(event for event in events if event["name"] == "aten::convolution")
    assert conv["args"]["Input Strides"][:2] == [[256, 1, 32, 4], [36, 1, 12, 4]]


def test_an_error_cites_the_users_own_line():
    Path("blocks.py").write_text("def mix(x):\n    return x @ x\n")
    code = "from blocks import mix\ndef net(x):\n    return mix(x)"
    Path("net.py").write_text(code)
    done = cli("model", "net.py:net", "--input=2x3", *QUICK, status=2)
    assert "(blocks.py, line 2)" in done.stderr
    with pytest.raises(profiler.InputError, match=r"\(test_unusual_models.py, line \d+\)"):
        profiler.profile(lambda x: x @ x, torch.ones(2, 3))


def test_another_functions_jit_graph_gives_no_warning():
    with warnings.catch_warnings(action="ignore"):
        unfinished = jit_script(block())
    unfinished(x := torch.randn(2, 4, 8, 8))  # After one call, its graph is still profiling.
    [case] = profiler.profile(block(), x, variants="eager", max_time=0.02).cases
    assert case.specialise_us is None
    assert not any("TorchScript" in warning for warning in case.warnings)


def test_paths_that_are_not_utf8(monkeypatch):
    folder = Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path(name := os.fsdecode(b"r\xe9seau.py")).write_text("import torch\nnet = torch.nn.ReLU()\n")
    out = os.fsdecode(b"r\xe9sultat")
    args = ["model", f"{name}:net", "--input=2", "--variants=eager", *QUICK, f"--out={out}"]
    assert statuses(by_variant(cli_json(*args))) == {"eager": "ok"}
    for command in (
        ["show"],
        ["trace"],
        ["compare", out],
        ["scenario", "--resume"],
        ["report", "-o", "p.html"],
    ):
        cli(*command, out)
    assert cli_json("compare", out, out)["a"]["path"] == "r\ufffdsultat"


@pytest.mark.parametrize(
    ("library", "source"),
    [
        ("timm", "timm:test_resnet.r160_in1k"),
        ("timm", "test_resnet.r160_in1k"),
        ("torchvision", "lraspp_mobilenet_v3_large"),
    ],
)
def test_a_librarys_model_needs_no_download(library, source):
    pytest.importorskip(library)
    options = ["--input=1x3x64x64", "--variants=eager", *QUICK]
    run = cli_json("model", source, *options, TORCH_HOME="downloads", HF_HOME="downloads")
    assert statuses(by_variant(run)) == {"eager": "ok"}
    assert not Path("downloads").exists()
