import pytest

from tests.support import NETS, by_variant, cli_json, reasons

pytestmark = pytest.mark.gpu

QUICK = ["--device=cuda", "--max-time=0.05"]


def groups(case):
    return {(g["ops"], g["by"]): (g["in_graph"], g["in_trace"]) for g in case["fusion"]["groups"]}


def test_a_frozen_network_fuses_into_cudnn_and_keeps_its_modules():
    cases = by_variant(cli_json("model", f"{NETS}:Residual", "--input=8x3x64x64", *QUICK))
    frozen = cases["frozen"]
    assert groups(frozen) == {("conv+relu", "cuDNN"): (2, 2), ("conv+add+relu", "cuDNN"): (2, 2)}
    assert (frozen["fusion"]["agrees"], frozen["fusion"]["unfused"]) == (True, [])
    for case in cases.values():
        assert sum(row["total_us"] for row in case["modules"]) == pytest.approx(
            case["device_time_us"]
        )
        assert sum(bool(row["flops"]) for row in case["modules"]) == 6


def test_a_cuda_graph_has_the_modules_and_convolutions_of_the_call_without_it():
    options = ["--input=8x3x64x64", "--variants=eager,cuda_graph", *QUICK]
    for backward in ([], ["--backward"]):
        eager, graph = cli_json("model", f"{NETS}:Residual", *options, *backward)["cases"]
        if backward:  # A replay with dropout first fills in its random seed and offset.
            [own] = [row for row in graph["modules"] if row["name"] == "(unattributed)"]
            assert (own["device_events"], "FillFunctor<long>" in own["main_kernel"]) == (2, True)
            graph["modules"].remove(own)
        assert {row["name"]: row["device_events"] for row in graph["modules"]} == {
            row["name"]: row["device_events"] for row in eager["modules"]
        }
        assert sum(c["flops"] for c in graph["convs"]) == sum(c["flops"] for c in eager["convs"])


def test_compiled_and_tuned_kernels_have_modules():
    options = ["--input=8x3x64x64", "--variants=compile", "--tune", *QUICK]
    for case in cli_json("model", f"{NETS}:Residual", *options)["cases"]:
        names = {row["name"] for row in case["modules"]}
        assert names >= {"stem", "layer1.0.conv1", "layer1.1.conv2", "head"}


def test_the_reasons_that_only_a_gpu_has():
    options = [
        "--variants=script,frozen",
        "--layout=contiguous,channels_last",
        "--input=8x16x32x32",
    ]
    script, frozen, _, last = cli_json("model", f"{NETS}:Obstacles", *options, *QUICK)["cases"]
    assert groups(script)["add+relu", "NNC"] == (2, 2)
    assert reasons(script)["in_place"] == ["not_frozen", "in_place"]
    assert reasons(frozen) == {
        "in_place": ["in_place"],
        "shared": ["second_consumer"],
        "gelu": ["activation"],
        "second": ["operand_order"],
        "transposed": ["convolution"],
    }
    assert reasons(last)["nothing"] == ["layout"]
    assert all(case["fusion"]["agrees"] for case in (script, frozen, last))


def test_training_under_autocast():
    options = ["--backward", "--autocast=float16", "--input=8x3x64x64"]
    cases = by_variant(cli_json("model", f"{NETS}:Residual", *options, *QUICK))
    assert [case["status"] for case in cases.values()] == ["ok", "ok", "skipped", "ok"]
    assert all(row["backward_us"] for row in cases["eager"]["modules"] if row["flops"])


def test_a_layer_too_large_for_the_card():
    big = ["Conv2d(1, 4096, 1)", "--input=64x1x1024x1024", "--variants=eager"]
    [case] = cli_json("layer", *big, *QUICK, status=1)["cases"]
    assert "out of memory on cuda" in case["reason"]
