import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from profiler.explain.ops.onednn import read_primitives
from tests.support import DATA, PUBLIC, codes, event, explained, fused, load, recorded, save

# Exact sets: a false alarm fails as surely as a miss.
FINDINGS = {
    "chain_script_c8_h244_k3_nchw": "layout_transposes not_fused",
    "chain_script_c8_h244_k3_nhwc": "far_from_roofline not_fused",
    "chain_script_oop_c8_h244_k3_nhwc": "far_from_roofline",
    "chain_frozen_c8_h244_k3_nchw": "layout_transposes",
    "chain_frozen_c8_h244_k3_nhwc": "far_from_roofline not_fused",
    "chain_script_c7_h244_k7_nhwc": "no_tensor_cores",
    "chain_script_c3_h100_k3_nhwc": "host_bound channel_padding far_from_roofline not_fused",
    "chain_script_c64_h56_k3_nhwc": "not_fused",
    "chain_cuda_graph": "channel_padding not_fused",
    "depthwise_bfloat16_stride1": "native_fallback",
    "depthwise_float16_stride1": "",
    "depthwise_float16_stride1_nhwc": "",
    "depthwise_k31": "native_fallback",
    "stem_bias_nhwc": "separate_bias",
    "conv1d_depthwise_k31": "separate_bias",
    "conv3d_patch_bf16": "no_tensor_cores",
    "resnet50_train_amp_nchw": "host_bound layout_transposes",
    "resnet18_nocudnn": "host_bound native_fallback",
    "grid_sample_cudnn1_align0": "",
}


def finding(path, code):
    return next(found for found in explained(path)["findings"] if found["code"] == code)


@pytest.mark.parametrize(("name", "expected"), FINDINGS.items())
def test_findings_in_order_of_cost(name, expected):
    report = explained(recorded(name))
    assert codes(report) == set(expected.split())
    costs = [found["cost_us"] for found in report["findings"] if found["cost_us"] is not None]
    assert costs == sorted(costs, reverse=True)
    assert all(0 < cost <= report["device_time_us"] for cost in costs)


def test_a_cost_is_the_time_of_the_kernels_to_blame():
    path = recorded("chain_script_c8_h244_k3_nchw")
    kernels = [e for e in load(path)["traceEvents"] if e.get("cat") == "kernel"]
    for code, marks in [
        ("layout_transposes", ("ToNhwc", "ToNchw")),
        ("not_fused", ("at::native",)),
    ]:
        blamed = sum(e["dur"] for e in kernels if any(mark in e["name"] for mark in marks))
        assert finding(path, code)["cost_us"] == pytest.approx(blamed)


def test_advice_owns_up_to_where_it_can_lose():
    path = recorded("chain_script_c8_h244_k3_nchw")
    assert "slower" in finding(path, "layout_transposes")["advice"]
    assert "slower" in finding(path, "not_fused")["advice"]
    assert (
        "contiguous weights"
        in finding(recorded("chain_frozen_c8_h244_k3_nhwc"), "not_fused")["advice"]
    )
    assert "1-d" in finding(recorded("conv_transpose1d"), "layout_transposes")["advice"]


def test_host_bound_from_a_trace_has_no_cost():
    found = finding(recorded("chain_script_c3_h100_k3_nhwc"), "host_bound")
    assert found["cost_us"] is None
    assert "inflates idle time" in found["message"]


def test_a_card_without_tensor_cores_for_the_dtype_is_not_blamed():
    document = load(recorded("chain_script_c7_h244_k7_nhwc"))
    document["deviceProperties"][0] |= {"name": "Tesla V100-SXM2-16GB", "computeMajor": 7}
    assert "no_tensor_cores" not in codes(explained(save(document)))


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public traces")
@pytest.mark.parametrize("name", ["distributed_training", "cpu_only"])
def test_healthy_public_traces_raise_no_alarm(name):
    assert explained(PUBLIC / f"{name}.json.gz")["findings"] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chain_script_c8_h244_k3_nhwc", []),
        ("chain_frozen_c8_h244_k3_nhwc", []),
        ("chain_cuda_graph", []),
        ("chain_frozen_c8_h244_k3_nchw", [("conv+add+relu", "cuDNN")]),
        ("chain_script_oop_c8_h244_k3_nhwc", [("add+relu", "NNC")]),
        ("chain_compile_c8_h244_k3_nhwc", [("add+relu", "Inductor")]),
        ("resnet18_frozen", [("conv+relu", "cuDNN"), ("conv+add+relu", "cuDNN")]),
    ],
)
def test_what_was_fused(name, expected):
    assert fused(explained(recorded(name))) == expected


def test_inductor_is_not_credited_with_the_convolution():
    groups = fused(explained(recorded("resnet18_compile")))
    assert ("batch_norm+add+relu", "Inductor") in groups
    assert not any("conv" in ops for ops, _ in groups)


def test_fusion_is_unknown_where_no_op_shows():
    assert explained(recorded("algo_implicit_gemm"))["fused"] is None


def test_onednn_post_ops():
    line = (
        "onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_inference,"
        "src:f32:a:blocked:acdb::f0 dst:f32:a:blocked:acdb::f0,attr-scratchpad:user "
        "attr-post-ops:sum+eltwise_relu:0,alg:convolution_direct,mb4_ic8oc8,0.25\n"
    )
    [primitive] = read_primitives("a stray print\n" + line * 6, repeats=3)
    assert (primitive.post_ops, primitive.calls, primitive.total_us) == (["add", "relu"], 2, 500)


@pytest.mark.parametrize("between", ["nothing", "autocast", "relu", "stride", "bilinear"])
def test_an_upsampled_input_costs_the_upsampling_and_the_repeated_products(between):
    x, weight = torch.randn(1, 16, 32, 32), torch.randn(16, 16, 3, 3)
    with (
        torch.profiler.profile(record_shapes=True) as recording,
        torch.autocast("cpu", enabled=between == "autocast"),
    ):
        x = F.interpolate(
            x, scale_factor=2, mode="bilinear" if between == "bilinear" else "nearest"
        )
        F.conv2d(x.relu() if between == "relu" else x, weight, stride=1 + (between == "stride"))
    recording.export_chrome_trace("trace.json")
    if between in ("nothing", "autocast"):
        events = json.loads(Path("trace.json").read_text())["traceEvents"]
        last = {e["name"]: e.get("dur") for e in sorted(events, key=lambda e: e.get("ts", 0))}
        expected = last["aten::upsample_nearest2d"] + 5 / 9 * last["aten::convolution"]
        assert finding("trace.json", "upsampled_input")["cost_us"] == pytest.approx(
            expected, abs=0.1
        )
    else:
        assert "upsampled_input" not in codes(explained("trace.json"))


@pytest.mark.parametrize("is_convolved", [True, False])
def test_a_concatenation_before_a_convolution_costs_its_copy(is_convolved):
    x, weight = torch.randn(1, 8, 8, 8), torch.randn(4, 16, 3, 3)
    with torch.profiler.profile(record_shapes=True) as recording:
        joined = torch.cat([x, x], 1)
        F.conv2d(joined if is_convolved else joined.relu(), weight)
    recording.export_chrome_trace("trace.json")
    trace = json.loads(Path("trace.json").read_text())
    for op in [e for e in trace["traceEvents"] if e["name"] in ("aten::cat", "aten::_convolution")]:
        link = {"External id": op["args"]["External id"]}
        trace["traceEvents"].append(event("kernel", "work", op["ts"], 7, device=0, **link))
    found = explained(save(trace))["findings"]
    costs = [it["cost_us"] for it in found if it["code"] == "concatenated_input"]
    assert costs == [7] * is_convolved


def test_slow_norms_cost_the_kernels_of_their_statistics():
    path = DATA / "h200_unet_tuned.pt.trace.json.gz"
    kernels = [e for e in load(path)["traceEvents"] if e.get("cat") == "kernel"]
    blamed = [e["dur"] for e in kernels if "group_norm" in e["name"] and "_poi_" not in e["name"]]
    assert finding(path, "slow_norms")["cost_us"] == pytest.approx(sum(blamed))
