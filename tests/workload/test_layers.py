import re
import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from profiler import InputError
from profiler.explain.ops.convolution import Convolution
from profiler.explain.ops.layer_command import layer_command
from profiler.workload.sources.input_text import parse_inputs
from profiler.workload.sources.layer import load_layers
from tests.support import by_variant, cli, cli_json, explained, recorded, refused

QUICK = ["--device=cpu", "--max-time=0.05"]


def made(text):
    return load_layers(text, parse_inputs("1")).original


@st.composite
def convolutions(draw):
    axes, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.booleans())

    def sizes(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * axes))

    options = {"stride": sizes(1, 3), "padding": sizes(0, 2), "dilation": sizes(1, 2)}
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, s - 1)) for s in options["stride"])
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "reflect", "replicate", "circular"])
        )
        if draw(st.booleans()):
            options |= {"stride": 1, "padding": draw(st.sampled_from(["same", "valid"]))}
    kind = getattr(nn, f"ConvTranspose{axes}d" if transposed else f"Conv{axes}d")
    channels = (groups * draw(st.integers(1, 3)) for _ in range(2))
    return kind(*channels, sizes(1, 4), groups=groups, bias=draw(st.booleans()), **options)


@given(convolutions())
def test_whatever_torch_prints_is_read_back(layer):
    chain = nn.Sequential(
        layer, nn.Sequential(nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True)), nn.GELU()
    )
    assert repr(made(repr(layer))) == repr(layer)
    assert list(map(repr, made(repr(chain)))) == list(map(repr, [layer, *chain[1], chain[2]]))


@given(convolutions().filter(lambda c: isinstance(c.padding, tuple) and c.padding_mode == "zeros"))
def test_the_offered_command_holds_the_same_layer(layer):
    names = ("stride", "padding", "dilation", "output_padding", "groups", "transposed")
    conv = Convolution(
        pass_="forward",
        input=(2, layer.in_channels, *[9] * len(layer.stride)),
        weight=tuple(layer.weight.shape),
        bias=layer.bias is not None,
        dtype="float32",
        **{name: getattr(layer, name) for name in names},
    )
    _, _, text, _, shape = shlex.split(layer_command(conv, {}, on_gpu=True))
    assert (repr(made(text)), parse_inputs(shape)[0].shape) == (repr(layer), conv.input)


@given(st.text("Conv2d()[],=.:*/-'\n 13_", max_size=12), st.integers(0, 22))
def test_a_damaged_layer_is_read_or_refused(junk, at):
    text = "Conv2d(3, 4, 1), ReLU()"
    try:
        assert isinstance(made(text[:at] + junk + text[at:]), nn.Module)
    except InputError as error:
        assert len(str(error)) < 500


@pytest.mark.parametrize(
    "text",
    [
        "self.conv = torch.nn.Conv2d(3, 2 * 4, 3, padding=3 // 2, device='cuda')  # first\n"
        "self.act = nn.ReLU()",
        "nn.Sequential(nn.Conv2d(in_channels=3, out_channels=8, kernel_size=[3, 3], padding=1),\n"
        "nn.ReLU(),)",
        "(conv1): Conv2d(3, 8, 3, 1, 1)\r\n(relu): ReLU()",
    ],
)
def test_source_spellings(text):
    assert repr(made(text)) == repr(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()))


@pytest.mark.parametrize(
    "text",
    [
        "16x64x56x56",
        "16,64,56,56",
        "[16, 64, 56, 56]",
        "torch.Size([16, 64, 56, 56])",
        "16 × 64X56*56",
    ],
)
def test_shapes(text):
    assert [each.shape for each in parse_inputs(f"{text} 3:long:9")] == [(16, 64, 56, 56), (3,)]


def test_a_chain_in_training_under_autocast():
    text = "Conv2d(8, 16, 3, padding='same', padding_mode='reflect'), BatchNorm2d(16), ReLU()"
    options = ["--backward", "--autocast=bf16", "--layout=channels_last", "--variants=eager,frozen"]
    run = cli_json("layer", text, "--input", "[4,", "8,", "16,", "16]", *options, *QUICK)
    eager, frozen = run["cases"]
    assert [
        (c["pass"], c["dtype"], c["layout"])
        for c in sorted(eager["convs"], key=lambda c: c["pass"])
    ] == [(pass_, "bfloat16", "channels_last") for pass_ in ("backward", "forward")]
    assert ["data", "weight"] in [conv["gradients"] for conv in eager["convs"]]
    assert eager["tolerance"] == 5e-2
    assert frozen["reason"] == "freezing is for inference"


def test_a_row_of_a_trace_runs_from_its_command():
    path = recorded("conv_transpose1d")
    [row] = explained(path, "--by=conv")["rows"]
    page = cli("trace", path, "--by=conv", COLUMNS="70").stdout
    assert "\\\n" in page
    assert row["command"] in re.sub(r"\\\n +", "", page)
    run = cli_json(*shlex.split(row["command"])[1:], "--variants=eager", *QUICK)
    [conv] = by_variant(run)["eager"]["convs"]
    assert all(conv[key] == row[key] for key in Convolution.__struct_encode_fields__)


@pytest.mark.parametrize(
    ("text", "shape", "cause"),
    [
        ("Conv2d(3, 8, 3)", "1x4x9x9", "needs 3 channels, not 4"),
        ("Conv3d(3, 8, 3)", "1x3x9", "needs 5 sizes (batch, channels, depth, height, width)"),
        ("Conv2d(3, 8, 11)", "1x3x9x9", "Kernel size can't be greater"),
        ("Conv2d(3, 8, 3), BatchNorm2d(4)", "1x3x9x9", "BatchNorm2d (1) cannot take 1x8x7x7"),
        ("Conv2d(3, 8, 3, groups=2)", "1x3x9x9", "divisible by groups"),
        ("Conv2d(3, 8, 3)", "99999x3x9999x9999", "out of memory"),
        ("Conv2d(3, 8, 3)", "1x3x0x9", "sizes above 0"),
        ("Conv2d(3, 8, 3)", "1x3x9x9:flaot16", "Did you mean 'float16'"),
        ("Conv2D(3, 8, 3)", "1x3x9x9", "Did you mean 'Conv2d'"),
        ("Conv2d(3, 8, 3", "1x3x9x9", "Cannot read the layer"),
        ("Conv2d(3, width, 3)", "1x3x9x9", "width is not a plain value"),
        ("Conv2d(3, 8, open('ran', 'w').write('1'))", "1x3x9x9", "not a plain value"),
        ("__import__('os').mkdir('ran')", "1x3x9x9", "Unknown layer"),
    ],
)
def test_bad_layers(text, shape, cause):
    assert cause in refused("layer", text, "--input", shape, "--variants=script", "--device=cpu")
    assert [path for path in Path().rglob("*") if path.name != "traces"] == []


def test_a_dtype_in_the_text_is_the_default():
    assert made("Conv1d(1, 1, 1, dtype=torch.float16)").weight.dtype == torch.float16
    assert load_layers("Conv1d(1, 1, 1)", parse_inputs("1:half")).original.bias.dtype == torch.half
