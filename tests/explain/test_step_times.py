"""A step's time and parts follow the work that it launched, and a page has one unit."""

import re

import pytest

import profiler
from tests.support import DATA, cli, codes, event, explained, load, recorded, save

CLEAN, SLOW_LOADER = (DATA / f"loops/{name}.pt.trace.json.gz" for name in ("clean", "slow_loader"))


def micros(text):
    figure, unit = text.split()
    return float(figure) * {"µs": 1, "ms": 1e3, "s": 1e6}[unit]


def idle_share(step):
    return sum(us for name, us in step["parts"].items() if "idle" in name) / step["total_us"]


def test_a_steady_loop_has_steady_steps_and_one_of_them_is_busy():
    steps = explained(CLEAN)["breakdown"]
    first, *later = (step["total_us"] for step in steps)
    assert later == pytest.approx([16_400] * 3, rel=0.01)
    assert 16_400 < first < 18_000  # It begins with a GPU that has nothing to do.
    [alone] = explained(CLEAN, "--steps=4")["breakdown"]
    assert alone == steps[2]
    assert idle_share(alone) < 0.02
    assert "busy 16.2 ms (99%)" in cli("trace", CLEAN, "--steps=4").stdout


@pytest.mark.parametrize("backlog_us", [0, 30_000], ids=["an idle GPU", "unrecorded earlier work"])
@pytest.mark.parametrize("marked", [True, False], ids=["ProfilerStep", "updates"])
def test_a_host_that_runs_ahead_does_not_shorten_the_step(marked, backlog_us):
    events = []
    for step in range(5):
        at, number = 1000 * step, {"correlation": step + 1}
        events += [
            event("user_annotation", f"ProfilerStep#{step}" if marked else "step", at, 995),
            event("cpu_op", "aten::mm", at + 10, 200),
            event("cuda_runtime", "cudaLaunchKernel", at + 20, 10, **number),
            event("kernel", "gemm", backlog_us + 40 + 10_000 * step, 9999, pid=0, **number),
            event("user_annotation", "Optimizer.step#SGD.step", at + 900, 50),
        ]
    steps = explained(save(events))["breakdown"]
    assert [it["total_us"] for it in steps] == pytest.approx([10_000] * (4 + marked), rel=0.01)
    assert max(map(idle_share, steps)) < 0.01


def test_under_lightning_the_passes_are_not_the_optimisers():
    trace = DATA / "released/h200_lightning_script/001-step.pt.trace.json.gz"
    for step in explained(trace)["breakdown"]:
        parts = step["parts"]
        assert parts["backward"] > parts["forward"] > 5 * parts["optimiser"] > 0
    # The run stores "optimiser 98%".
    assert re.search(r"Where +backward \d+%, forward", cli("show", trace.parent).stdout)


def test_the_wait_for_other_ranks_at_the_end_of_a_closure_is_not_the_optimisers():
    events = [
        event("user_annotation", "ProfilerStep#1", 0, 1000),
        event("user_annotation", "Optimizer.step#SGD.step", 0, 1000),
        event("cpu_op", "aten::mm", 0, 100),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 100, 200),
        event("user_annotation", "gloo:all_reduce", 250, 700, tid=2),
        event("cpu_op", "aten::add_", 950, 50),
    ]
    [step] = explained(save(events))["breakdown"]
    assert step["parts"] == {"forward": 100, "backward": 200, "communication": 650, "optimiser": 50}


@pytest.mark.parametrize("trace", [CLEAN, SLOW_LOADER, recorded("chain_script_c8_h244_k3_nchw")])
def test_a_page_has_one_unit_and_one_busy_share(trace):
    report, page = explained(trace), cli("trace", trace, "--top=0", COLUMNS="200").stdout
    steps = len(report["steps"])
    assert f"every figure is for {'one step' if steps else 'the whole trace'}" in page
    assert ("a step" in page.partition(" Where")[0]) == bool(steps)
    gpu_us, time_us = (
        micros(re.search(rf"{it} +([\d.]+ \w+)", page)[1]) for it in ("GPU time", "Time")
    )
    assert gpu_us == pytest.approx(report["device_time_us"] / (steps or 1), rel=0.005)
    totals = re.findall(r"([\d.]+ \w+) +[<\d.]+%", page.partition(" kernel ")[2].partition("!")[0])
    assert sum(map(micros, totals)) == pytest.approx(gpu_us, rel=0.01)
    worth = re.findall(r"(?:up to|At stake:|the gap: \D+) ([\d.]+ \w+)", page)
    assert worth
    assert max(map(micros, worth)) < time_us
    idle = sum(idle_share(it) * it["total_us"] for it in report["breakdown"]) / report["total_us"]
    assert int(re.search(r"busy .*\((\d+)%\)", page)[1]) == round(100 * (1 - idle))


def test_a_warm_up_and_the_step_that_stopping_leaves_are_no_part_of_the_mean():
    events = [event("user_annotation", "ProfilerStep#4", 13_000, 5)]
    for step, (at, length) in enumerate(
        [(0, 10_000), (10_000, 1000), (11_000, 1000), (12_000, 1000)]
    ):
        events += [
            event("user_annotation", f"ProfilerStep#{step}", at, length),
            event("cuda_runtime", "cudaLaunchKernel", at, 5, correlation=step + 1),
            event("kernel", "gemm", at + 10, length / 2, pid=0, correlation=step + 1),
        ]
    page = " ".join(repr(profiler.read_trace(save(events))).split())
    assert all(text in page for text in ("1.00 ms a step", "GPU time 500 µs", "77% of the trace's"))


def test_a_function_in_a_trace_with_stacks_is_named():
    events = []
    for step in range(3):
        at = 10_000 * step
        events += [
            event("user_annotation", f"ProfilerStep#{step}", at, 10_000),
            event("python_function", "train.py(3): main", at, 10_000),
            event("cpu_op", "aten::mm", at, 500),
            event("python_function", "metrics.py(7): slow", at + 600, 9300),
            event("python_function", "json/encoder.py(1): encode", at + 700, 9000),
        ]
    [finding] = explained(save(events))["findings"]
    assert (finding["code"], finding["where"]) == ("slow_python", "metrics.py(7): slow")
    assert finding["cost_us"] == pytest.approx(9300, rel=0.05)


@pytest.mark.parametrize("category", ["mtia_ccp_events", "hpu_op", None])
def test_another_accelerators_trace_is_not_called_cpu_only(category):
    ops = [event("cpu_op", "aten::convolution", 0, 60), event("Trace", "PyTorch Profiler", 0, 999)]
    assert "CPU only" in cli("trace", save(ops)).stdout
    trace = save([*ops, event(category, "Conv2D", 80, 900, pid=17)])
    assert codes(explained(trace)) == {"events_unread"}
    page = cli("trace", trace).stdout
    assert ("CPU only" in page, f"{category or 'no category'} (1)" in page) == (False, True)


@pytest.mark.parametrize(
    ("live", "said", "unsaid"),
    [
        ({"workers": 0, "cores": 64, "pins_memory": False}, "pin_memory=True", "core"),
        ({"workers": 0, "cores": 64, "pins_memory": True}, "num_workers=4", "pin_memory"),
        ({"workers": 0, "cores": 2}, "num_workers=2", "num_workers=4"),
        ({"workers": 8, "cores": 8}, "No core is left", "num_workers"),
        ({}, "if there are cores", "pin_memory"),  # The trace shows that its batches are pinned.
    ],
)
def test_the_advice_for_a_loader_can_be_followed(live, said, unsaid):
    trace = load(SLOW_LOADER)
    for each in trace["traceEvents"] if live.get("workers") else ():
        each["name"] = each["name"].replace("_SingleProcess", "_MultiProcessing")
    [finding] = explained(save({"fuseprofLiveFacts": live} | trace))["findings"]
    assert (said in finding["advice"], unsaid in finding["advice"]) == (True, False)


def test_no_saving_is_larger_than_the_step_with_no_profiler():
    events = [
        event("user_annotation", "ProfilerStep#1", 0, 1000),
        event("cpu_op", "aten::conv2d", 0, 100),
        event("cpu_op", "aten::convolution", 1, 98),
        event("cpu_op", "aten::relu", 100, 900),
    ]
    live = {"fuseprofLiveFacts": {"step_us": 200, "mean_step_us": 200}}
    [finding] = explained(save(live | {"traceEvents": events}))["findings"]
    assert (finding["code"], finding["cost_us"]) == ("not_fused", pytest.approx(180))
