"""Traces that invite a wrong figure, and the right answer for each."""

import copy
import gzip
import json
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from profiler.explain.kernels.names import decode_kernel
from profiler.trace.reader import parse_trace
from tests.support import DATA, cli, codes, explained, load, recorded, save

WHOLE = recorded("chain_script_c64_h56_k3_nhwc")
TFLOPS = pytest.approx(156, abs=1)


def case(name):
    [path] = DATA.glob(f"cases/{name}.*")
    return path


def convs(path):
    return explained(path, "--by=conv")["rows"]


def kernels_of(document):
    return [event for event in document["traceEvents"] if event.get("cat") == "kernel"]


def advice(path):
    return {finding["code"]: finding["advice"] for finding in explained(path)["findings"]}


def test_kernels_with_no_time_are_lost_and_raise_no_rate():
    document = load(WHOLE)
    for kernel in kernels_of(document)[::3]:
        kernel["dur"] = 0
    for path in (case("zero_time_kernels"), save(document)):
        report = explained(path, "--by=conv")
        assert "kernels_lost" in codes(report)
        assert "host_bound" not in codes(report)
        assert report["rows"][0]["tflops"] in (TFLOPS, None)


def test_merged_ranks_keep_their_own_ops():
    report = explained(case("merged_ranks"), "--by=conv")
    assert [(row["calls"], row["tflops"]) for row in report["rows"]] == [(60, TFLOPS)]
    [alone] = explained(WHOLE)["devices"]
    assert report["devices"] == [alone | {"device": f"rank{n} 0"} for n in (0, 1)]


@pytest.mark.parametrize("shift_us", [0, 1, -3, 10_000])
def test_merged_ranks_with_numbers_for_pids(shift_us):
    document = load(WHOLE)
    other = [copy.deepcopy(event) for event in document["traceEvents"] if event["ph"] == "X"]
    for event in other:
        event["pid"] = event["pid"] + 10_000 if isinstance(event["pid"], int) else event["pid"]
        event["ts"] += shift_us
    document["traceEvents"] += other
    report = explained(save(document), "--by=conv")
    assert [(row["calls"], row["tflops"]) for row in report["rows"]] == [(60, TFLOPS)]
    assert "kernels_lost" not in codes(report)


@pytest.mark.parametrize("name", ["correlation_zero", "source_in_name"])
def test_harmless_damage_changes_nothing(name):
    assert explained(case(name), "--by=conv") | {"path": ""} == (
        explained(WHOLE, "--by=conv") | {"path": ""}
    )
    cli("compare", WHOLE, case(name), "--fail-above=1")


@pytest.mark.parametrize("size", [7, 64, 1000])
def test_source_in_a_name_may_be_cut_between_chunks(size):
    text = gzip.decompress(case("source_in_name").read_bytes())
    text = text.replace(b"sizes = [", b'print("]", \'"\')\n]}, {\nsizes = [')
    trace = parse_trace(text[start : start + size] for start in range(0, len(text), size))
    assert (trace.truncated, trace.damaged) == (False, 0)
    assert sum(event.duration for event in trace.events) == 1_093_417


def test_the_dtype_and_the_layout_are_those_that_ran():
    [row] = convs(case("autocast"))
    assert (row["calls"], row["dtype"]) == (2, "float16")
    assert 0.1 < row["roofline_share"] < 1
    [row] = convs(case("weight_layout"))
    assert row["layout"] == "channels_last"
    assert "--layout channels_last" in row["command"]


def test_tf32_is_not_assumed_from_its_flag():
    document = load(WHOLE)
    for kernel in kernels_of(document):
        if "fprop" in kernel["name"]:
            kernel["name"] = "sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_tilesize64x64x8_ffma"
    assert [convs(path)[0]["peak_tflops"] for path in (WHOLE, save(document))] == [494.7, 66.9]


def test_products_and_attention_have_flops():
    rows = explained(case("attention_block"), "--by=matmul")["rows"]
    flops = {
        kind: sum(r["flops"] for r in rows if r["kind"] == kind) for kind in ("matmul", "attention")
    }
    assert flops == {"matmul": 2 * 238_370_684_928, "attention": 2 * 51_539_607_552}
    assert {(row["calls"], row["pass"], row["dtype"]) for row in rows} == {
        (2, "forward", "bfloat16")
    }
    assert all(100 < row["tflops"] < 989 for row in rows)
    assert (
        "16384x768; 768x3072"
        in cli("trace", case("attention_block"), "--by=matmul", "--format=csv").stdout
    )


def test_products_are_counted_once_and_as_torch_counts_them():
    a, b = torch.randn(3, 5, 7, requires_grad=True), torch.randn(3, 7, 2, requires_grad=True)
    layer, square = torch.nn.Linear(2, 9), torch.randn(4, 4)

    def step():
        with torch.autocast("cpu"):
            y = torch.addmm(layer.bias, (a @ b).flatten(0, 1), layer.weight.T)
        torch.baddbmm(torch.ones(2), a, b).sum().add(y.sum()).backward()
        torch.mm(torch.randn(4, 6), torch.randn(6, 4), out=square)

    with FlopCounterMode(display=False) as counter:
        step()
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    profile.export_chrome_trace("t.json")
    rows = explained("t.json", "--by=matmul")["rows"]
    assert sum(row["flops"] for row in rows) == counter.get_total_flops()
    assert {row["pass"] for row in rows} == {"forward", "backward"}


@pytest.mark.parametrize(("bias", "trained"), [(True, True), (True, False), (False, False)])
def test_a_backward_row_keeps_its_bias_and_the_weights_layout(bias, trained):
    conv = torch.nn.Conv2d(4, 4, 1, bias=bias).to(memory_format=torch.channels_last)
    if bias:
        conv.bias.requires_grad_(trained)
    with torch.profiler.profile(record_shapes=True) as profile:
        conv(torch.randn(2, 4, 8, 8)).sum().backward()
    profile.export_chrome_trace("t.json")
    commands = {row["pass"]: row["command"] for row in convs("t.json")}
    assert commands["backward"].replace(" --backward", "") == commands["forward"]
    assert ("bias=False" in commands["forward"]) == (not bias)
    assert "channels_last" in commands["forward"]


def with_kernel(path, name):
    document = load(path)
    for kernel in kernels_of(document):
        if "fprop" in kernel["name"]:
            kernel["name"] = name
    return document


@pytest.mark.parametrize(
    ("kernel", "code"),
    [
        ("implicit_convolve_sgemm<float>(float)", "no_tensor_cores"),
        ("at::native::conv_depthwise2d_forward_kernel<float>(int)", "native_fallback"),
    ],
)
def test_channels_last_is_not_advised_for_a_layer_that_has_it(kernel, code):
    assert "channels last" not in advice(save(with_kernel(WHOLE, kernel)))[code]


def test_channels_last_is_not_advised_for_a_conv1d():
    document = with_kernel(WHOLE, "implicit_convolve_sgemm<float>(float)")
    for event in document["traceEvents"]:
        if "conv" in event["name"] and "Input Dims" in event.get("args", {}):
            args = event["args"]
            args["Input Dims"] = [dims[:3] for dims in args["Input Dims"]]
            args["Input Strides"] = [[] for _ in args["Input Dims"]]
    assert "channels last" not in advice(save(document))["no_tensor_cores"]


@pytest.mark.parametrize("name", ["Device 74a1", "0x74a1", "AMD Instinct MI300X"])
def test_a_rocm_card_is_named_and_its_advice_applies(name):
    document = load(recorded("chain_script_c8_h244_k3_nchw"))
    document["deviceProperties"] = [{"id": 0, "name": name, "numSms": 304}]
    for kernel in kernels_of(document):
        kernel["args"]["device"] = 2
    report = explained(path := save(document), "--by=conv")
    assert report["devices"][0]["name"] == "AMD Instinct MI300X"
    assert report["rows"][0]["peak_gbps"] == 5300
    assert "PYTORCH_MIOPEN_SUGGEST_NHWC=1" in advice(path)["layout_transposes"]


def mangled(function, arguments="t"):
    return f"_ZN2ck{len(function)}{function}I{arguments * 400}EEvT_"


@pytest.mark.parametrize(
    ("name", "label", "role"),
    [
        (mangled("kernel_grouped_conv_fwd_xdl_cshuffle"), "implicit GEMM bf16", "forward"),
        (
            mangled("kernel_grouped_conv_bwd_data_xdl", "DF16_"),
            "implicit GEMM dgrad fp16",
            "data gradient",
        ),
        (
            mangled("kernel_batched_gemm_xdlops_bwd_weight", "f"),
            "implicit GEMM wgrad fp32",
            "weight gradient",
        ),
        (mangled("kernel_gemm_xdl_cshuffle_v3"), "GEMM bf16", "matrix product"),
        (mangled("kernel_grouped_conv_fwd_xdl")[:300], "implicit GEMM", "forward"),
        ("_Z9my_kernelPfi", "my_kernel", None),
    ],
    ids=range(6),
)
def test_mangled_names_are_decoded(name, label, role):
    info = decode_kernel(name)
    assert (info.label, info.role) == (label, role)


def test_a_label_is_cut_short():
    Path("t.json").write_text(json.dumps(with_kernel(WHOLE, "_Z" + "x" * 2000)))
    assert max(len(row["label"]) for row in explained("t.json")["rows"]) == 200
