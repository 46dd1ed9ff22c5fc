"""The step breakdown and the findings about loops, on recorded traces."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import profiler
from tests.support import DATA, PUBLIC, cli, event, explained, load, save

CODES = {"input_bound", "pageable_copies", "host_syncs", "recompiles", "cudnn_replanning"}


def loop(name):
    return DATA / f"loops/{name}.pt.trace.json.gz"


def busy_us(step):
    return sum(time_us for name, time_us in step["parts"].items() if not name.startswith("idle"))


def causes(report):
    return [each["code"] for each in report["findings"] if each["code"] in CODES]


@pytest.mark.parametrize(
    ("name", "code", "saved_ms"),
    [
        ("slow_loader", "input_bound", 41.3 - 16.4),
        ("pageable", "pageable_copies", None),
        ("item_calls", "host_syncs", None),
        ("new_shapes", "cudnn_replanning", 1412 - 16.4),
    ],
)
def test_the_planted_cause_is_the_only_finding(name, code, saved_ms):
    [finding] = explained(loop(name))["findings"]
    assert (finding["code"], finding["per_step"]) == (code, True)
    assert not saved_ms or finding["cost_us"] == pytest.approx(1e3 * saved_ms, rel=0.25)


@pytest.mark.parametrize(("name", "words"), [("recompiles", "again"), ("graph_breaks", "6 graph")])
def test_a_compiled_loops_fault_comes_first(name, words):
    first = explained(loop(name))["findings"][0]
    assert (first["code"], words in first["message"]) == ("recompiles", True)


def test_with_the_true_step_time_syncs_cost_what_the_profiler_hides():
    def cost_us(step_us):
        live = {"fuseprofLiveFacts": {"step_us": step_us, "mean_step_us": step_us}}
        report = explained(save(live | load(loop("item_calls"))))
        return sum(it["cost_us"] for it in report["findings"] if it["code"] == "host_syncs")

    traced = explained(loop("item_calls"))
    busy_us = traced["devices"][0]["busy_us"] / 4
    assert traced["findings"][0]["cost_us"] < cost_us(15_400) <= 15_400 - busy_us
    assert cost_us(1.05 * busy_us) == 0


def test_on_a_shared_card_the_syncs_are_blamed_and_not_the_host():
    shared, syncs = explained(loop("shared_card"))["findings"]
    assert (shared["code"], syncs["code"]) == ("gpu_shared", "host_syncs")
    assert syncs["where"] == "train.py(20): <module>"
    assert syncs["cost_us"] == pytest.approx(239_000 - 11_100, rel=0.05)  # This is with it alone.


@pytest.mark.parametrize("mean_us", [11_300, 20_000, 60_000, 900_000])
@pytest.mark.parametrize("name", ["own_card", "shared_card"])
def test_the_syncs_are_found_however_the_card_was_shared_in_the_timed_steps(name, mean_us):
    live = {"fuseprofLiveFacts": {"step_us": mean_us, "mean_step_us": mean_us}}
    report = explained(trace := save(load(loop(name)) | live))
    costs = {each["code"]: each["cost_us"] or 0 for each in report["findings"]}
    recorded_us = report["total_us"] / len(report["steps"])
    assert "host_syncs" in costs
    assert sum(costs.values()) < min(mean_us, recorded_us)
    page = " ".join(cli("trace", trace).stdout.split())
    assert ("show only part of that time" in page) == (mean_us > 1.25 * recorded_us)


@pytest.mark.parametrize("name", ["clean", "with_stack", "compiled"])
def test_a_clean_loop_has_no_cause(name):
    assert causes(explained(loop(name))) == []


@pytest.mark.parametrize(
    ("name", "code"),
    [("v100_resnet50_torch1.9", "input_bound"), ("a100_alexnet", "pageable_copies")],
)
def test_other_peoples_traces_get_their_cause(name, code):
    if not (path := PUBLIC / f"{name}.json.gz").exists():
        pytest.skip("needs the public traces")
    assert [each["code"] for each in explained(path)["findings"]] == [code]


@pytest.mark.parametrize("name", ["slow_loader", "pageable", "compiled"])
def test_the_parts_add_up_to_each_step_and_to_the_gpus_time(name):
    report, events = explained(loop(name)), load(loop(name))["traceEvents"]
    marks = [e for e in events if e.get("cat") == "user_annotation" and "ProfilerStep" in e["name"]]
    steps = report["breakdown"]
    total_us = marks[-1]["ts"] + marks[-1]["dur"] - marks[0]["ts"]
    assert sum(step["total_us"] for step in steps) == pytest.approx(total_us, rel=0.005)
    for step in steps:  # Each step has the work that it launched.
        launched_us = explained(loop(name), f"--steps={step['step']}")["devices"][0]["busy_us"]
        assert busy_us(step) == pytest.approx(launched_us, rel=0.02)
    assert [sum(step["parts"].values()) for step in steps] == pytest.approx(
        [step["total_us"] for step in steps]
    )
    assert sum(map(busy_us, steps)) == pytest.approx(report["devices"][0]["busy_us"], rel=0.01)
    assert {"forward", "backward", "optimiser", "copies"} <= steps[1]["parts"].keys()


def made_loop(step_events, steps=3):
    """Each step lasts 10 ms, and ends by launching a kernel that takes 1 ms."""
    events = []
    for step in range(steps):
        at = 10_000 * step
        events += [
            event("user_annotation", f"ProfilerStep#{step}", at, 10_000),
            event("cpu_op", "aten::mm", at + 8900, 50),
            event("cuda_runtime", "cudaLaunchKernel", at + 8910, 5, correlation=step + 1),
            event("kernel", "gemm", at + 9000, 1000, pid=0, device=0, correlation=step + 1),
            *step_events(at, step),
        ]
    return profiler.read_trace(save({"traceEvents": events})).to_dict()


def test_a_wait_is_charged_once_and_names_the_users_function():
    def events(at, step):
        return [
            event("python_function", "train.py(7): fetch", at, 8100),
            event("python_function", "torch/utils/data/dataloader.py(700): __next__", at, 8050),
            event("user_annotation", "enumerate(DataLoader)#_SingleProcess.__next__", at + 1, 8000),
            event("cpu_op", "aten::item", at + 100, 3000),
            event("cuda_runtime", "cudaStreamSynchronize", at + 110, 2900),
        ]

    report = made_loop(events)
    assert [(it["code"], it["cost_us"], it["where"]) for it in report["findings"]] == [
        ("input_bound", 8000, "train.py(7): fetch")
    ]
    assert report["breakdown"][1]["parts"] == {
        "idle: data loading": 8000,
        "forward": 1000,
        "idle: Python": 950,
        "idle: forward": 50,
    }


def test_a_cause_that_costs_little_is_no_finding():
    wait = "enumerate(DataLoader)#_SingleProcess.__next__"
    assert causes(made_loop(lambda at, step: [event("user_annotation", wait, at, 300)])) == []


@pytest.mark.parametrize(("steps", "expected"), [({0}, []), ({0, 1, 2}, ["recompiles"])])
def test_a_first_compile_is_a_warm_up(steps, expected):
    def events(at, step):
        name = "_compile.compile_inner (dynamo_timed)"
        return [event("user_annotation", name, at, 8000)] if step in steps else []

    assert causes(made_loop(events)) == expected


def test_a_loop_that_makes_its_own_batches_is_input_bound():
    def events(at, step):
        copy = {"pid": 0, "device": 0, "correlation": 100 + step, "bytes": 1 << 20}
        return [
            event("cuda_runtime", "cudaMemcpyAsync", at + 8000, 10, correlation=100 + step),
            event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", at + 8020, 50, **copy),
        ]

    assert causes(made_loop(events)) == ["input_bound"]


_KINDS = [
    ("kernel", "gemm"),
    ("kernel", "ncclKernel_AllReduce"),
    ("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"),
    ("cpu_op", "aten::add"),
    ("cpu_op", "autograd::engine::evaluate_function: AddBackward0"),
    ("cuda_runtime", "cudaStreamSynchronize"),
    ("cuda_runtime", "cudaMemcpyAsync"),
    ("user_annotation", "Optimizer.step#SGD.step"),
    ("user_annotation", "enumerate(DataLoader)#x"),
    ("user_annotation", "ProfilerStep#1"),
    ("cpu_op", "Torch-Compiled Region: 0/0"),
]


@given(
    st.lists(
        st.tuples(st.sampled_from(_KINDS), st.integers(0, 99), st.integers(0, 50)), max_size=30
    )
)
def test_the_parts_of_any_trace_add_up(tmp_path_factory, drawn):
    events = [event(*kind, at, length, correlation=1 + at % 5) for kind, at, length in drawn]
    file = tmp_path_factory.getbasetemp() / "any.json"
    path = save({"traceEvents": [event("cpu_op", "aten::ones", 0, 1), *events]}, file)
    for step in profiler.read_trace(path).breakdown:
        assert sum(step.parts.values()) == pytest.approx(step.total_us)
        assert all(time_us > 0 for time_us in step.parts.values())


@pytest.mark.parametrize("width", [80, 120])
def test_the_page_shows_the_breakdown(width):
    page = cli("trace", loop("slow_loader"), COLUMNS=str(width)).stdout
    assert all(text in page for text in ("idle: data loading", "The mean of 4", "a step."))
    assert max(len(line) for line in page.splitlines()[1:]) <= width


def test_the_report_draws_the_breakdown(page, tmp_path):
    cli("report", loop("slow_loader"), "-o", "steps.html")
    page.goto((tmp_path / "steps.html").as_uri())
    page.get_by_role("heading", name="Steps", exact=True).scroll_into_view_if_needed()
    page.locator(".legendtext", has_text="idle: data loading").wait_for()
