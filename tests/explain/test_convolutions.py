import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from profiler.explain.ops.convolution import Convolution
from tests.data.record import ZOO, record_zoo
from tests.support import DATA, PUBLIC, explained, load, recorded, save


def conv_rows(path, *args):
    return explained(path, "--by=conv", *args)["rows"]


def forward_totals(path):
    rows = [row for row in conv_rows(path) if row["pass"] == "forward"]
    return sum(row["calls"] for row in rows), round(sum(row["flops"] for row in rows) / 1e9, 3)


def test_resnet50():
    path = recorded("resnet50_train_amp_nchw")
    assert forward_totals(path) == (106, 523.153)
    rows = conv_rows(path)
    [stem] = [row for row in rows if row["gradients"] == ["weight"]]
    assert stem["input"] == [32, 3, 224, 224]
    backward = sum(row["flops"] for row in rows if row["pass"] == "backward")
    assert backward + stem["flops"] == 2 * sum(r["flops"] for r in rows if r["pass"] == "forward")
    for row in rows:
        assert row["maths_us"] + row["helper_us"] == pytest.approx(row["total_us"])


@pytest.mark.parametrize("path", sorted(DATA.rglob("*c8_h244_k3*")), ids=lambda path: path.name)
def test_every_spelling_of_the_chain_does_the_same_work(path):
    assert forward_totals(path) == (30, 32.921)
    [row] = conv_rows(path)
    assert row["layout"] == ("channels_last" if "nhwc" in path.name else "contiguous")


@pytest.mark.parametrize("device", ["cpu", "recorded on a GPU"])
def test_each_kind_of_layer_against_torchs_own_count(device):
    path = recorded("zoo")
    if device == "cpu":
        record_zoo(path := "zoo.json", "cpu")
    rows = conv_rows(path)
    assert len(rows) == 2 * len(ZOO)
    for make, shape in ZOO:
        layer = make()
        x = torch.zeros(shape if len(shape) == layer.weight.dim() else (1, *shape))
        with FlopCounterMode(display=False) as counter:
            y = layer(x)
        mine = {row["pass"]: row for row in rows if row["weight"] == list(layer.weight.shape)}
        assert mine["forward"]["output"] == list(y.shape)
        assert mine["forward"]["flops"] == counter.get_total_flops()
        assert mine["backward"]["flops"] == 2 * counter.get_total_flops()
        assert (mine["forward"]["groups"], mine["forward"]["bias"]) == (
            layer.groups,
            layer.bias is not None,
        )


@given(st.integers(1, 3), st.integers(1, 3), st.booleans(), st.data())
def test_arithmetic_agrees_with_torch(axes, groups, transposed, data):
    def draw(least, most, count=axes):
        return data.draw(st.tuples(*[st.integers(least, most)] * count))

    inner, outer = draw(1, 4, 2)
    size = (2, groups * (outer if transposed else inner), *draw(8, 14))
    weight = (groups * outer, inner, *draw(1, 3))
    stride, padding, dilation = draw(1, 3), draw(0, 2), draw(1, 3)
    extra = tuple(step - 1 if transposed else 0 for step in stride)
    x, w = torch.empty(size, device="meta"), torch.empty(weight, device="meta")
    with FlopCounterMode(display=False) as counter:
        y = torch.convolution(x, w, None, stride, padding, dilation, transposed, extra, groups)
    assume(y.numel())
    conv = Convolution(
        pass_="forward",
        input=size,
        weight=weight,
        stride=stride,
        padding=padding,
        dilation=dilation,
        output_padding=extra,
        groups=groups,
        transposed=transposed,
    ).completed()
    assert (conv.output, conv.flops_per_call()) == (y.shape, counter.get_total_flops())


def test_roofline_of_a_memory_bound_layer():
    [row] = conv_rows(recorded("depthwise_float16_stride1"))
    moved = 2 * 2 * (16 * 64 * (1024**2 + 1022**2) + 64 * 9)
    assert (row["least_bytes"], row["bound"]) == (moved, "memory")
    assert row["gbps"] == pytest.approx(moved / 5721.933e3)
    assert row["tflops"] == pytest.approx(2 * 2 * 16 * 64 * 1022**2 * 9 / 5721.933e6)
    assert row["roofline_share"] == pytest.approx(row["gbps"] / 3350)


@pytest.mark.parametrize("card", [{"name": "NVIDIA Z9000"}, {"numSms": 16}])
def test_an_unknown_card_or_a_slice_gets_no_share_until_peaks_are_given(card):
    document = load(recorded("depthwise_float16_stride1"))
    document["deviceProperties"][0] |= card
    assert conv_rows(save(document))[0]["roofline_share"] is None
    [row] = conv_rows(save(document), "--peak-tflops=10", "--peak-gbps=5000")
    assert (row["bound"], row["roofline_share"]) == ("compute", pytest.approx(row["tflops"] / 10))


@pytest.mark.parametrize("gone", [["Concrete Inputs", "Input Strides"], ["Input Dims"]])
def test_what_a_trace_lacks_stays_empty(gone):
    path = recorded("depthwise_train_n32_c256_h28")
    document = load(path)
    for item in document["traceEvents"]:
        for key in gone:
            item.get("args", {}).pop(key, None)
    backward, forward = conv_rows(save(document))
    assert [forward[key] for key in ("stride", "output", "flops", "layout", "gbps")] == [None] * 5
    assert forward["total_us"] == conv_rows(path)[1]["total_us"]
    # The gradient's shape is the output's, and the kernels show that both gradients were made.
    assert backward["flops"] == (None if "Input Dims" in gone else conv_rows(path)[0]["flops"])


def test_a_lost_kernel_does_not_flatter_the_rate():
    path = recorded("depthwise_float16_stride1")
    document = load(path)
    document["traceEvents"].remove(
        next(e for e in document["traceEvents"] if e.get("cat") == "kernel")
    )
    assert conv_rows(save(document))[0]["tflops"] == pytest.approx(
        conv_rows(path)[0]["tflops"], rel=0.02
    )


def test_kernels_without_an_op_are_owned_up_to():
    report = explained(recorded("chain_cuda_graph"), "--by=conv")
    assert report["rows"] == []
    assert report["notes"][0].startswith("30 convolution kernels")


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public traces")
def test_a_trace_from_pytorch_1_9():
    rows = conv_rows(PUBLIC / "v100_resnet50_torch1.9.json.gz")
    forward = [row for row in rows if row["pass"] == "forward"]
    assert sum(row["calls"] for row in forward) == 6 * 53
    assert {(row["flops"], row["stride"]) for row in forward} == {(None, None)}
    backward = sum(row["flops"] for row in rows if row["pass"] == "backward")
    stem = 2 * 32 * 64 * 112 * 112 * 3 * 7 * 7
    assert backward / 6 == pytest.approx(523.153e9 - stem, rel=1e-6)
