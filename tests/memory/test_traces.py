"""Memory and named ranges in anyone's trace."""

import csv
import io
import random
from pathlib import Path

import pytest
import torch

import profiler
from tests.support import DATA, HOSTILE, cli, codes, event, explained, load, recorded, refused, save

STEADY = DATA / "memory/steady.pt.trace.json.gz"
PARAMETER_BYTES, MB = 46_758_048, 10**6
CONV = {
    "Input Dims": [[8, 3, 64, 64], [4, 3, 3, 3], *[[]] * 7],
    "Input type": ["float", "float", *[""] * 7],
    "Concrete Inputs": ["", "", "", "[1, 1]", "[0, 0]", "[1, 1]", "False", "[0, 0]", "1"],
}


class Card:
    """Writes the events of a GPU's allocator."""

    def __init__(self, held=0, reserved=0):
        self.events, self.total, self.reserved, self.sizes = [], held, reserved, {}

    def change(self, ts, address, size, name="[memory]"):
        self.total += size * (name == "[memory]")
        args = {"Device Type": 1, "Device Id": 0, "Addr": address, "Bytes": size}
        args |= {"Total Allocated": self.total, "Total Reserved": max(self.reserved, self.total)}
        self.events.append(event("cpu_instant_event", name, ts, 0, **args) | {"ph": "i"})

    def allocate(self, ts, address, size):
        self.sizes[address] = size
        self.change(ts, address, size)

    def free(self, ts, address):
        self.change(ts, address, -self.sizes.pop(address))

    def op(self, name, ts, dur, **args):
        number = len(self.events) + 1
        self.events += [
            event("cpu_op", name, ts, dur, **args),
            event("cuda_runtime", "cudaLaunchKernel", ts + 1, 1, correlation=number),
            event("kernel", "k", ts + 2, 1, pid=0, tid=7, correlation=number),
        ]

    def steps(self, count):
        for step in range(count):
            self.events.append(event("user_annotation", f"ProfilerStep#{step}", step * 1000, 1000))
            self.op("aten::mul", step * 1000 + 10, 100)
            yield step, step * 1000

    def explained(self, *args):
        return explained(save({"traceEvents": self.events}), *args)


def finding(report, code):
    [found] = [it for it in report["findings"] if it["code"] == code]
    return found


def test_a_recorded_training_loop():
    report = explained(STEADY, "--by=memory")
    memory = report["memory"]
    assert (memory["peak_bytes"], memory["reserved_bytes"]) == (985_680_384, 1_568_669_696)
    assert memory["growth_bytes_per_step"] == 0
    assert not codes(report) & {"memory_growth", "workspace_peak", "reserved_memory"}
    assert sum(memory["parts"].values()) == memory["peak_bytes"]
    assert sum(row["size_bytes"] for row in report["rows"]) == memory["peak_bytes"]
    largest = memory["largest_parts"]
    assert largest["parameters"] == largest["gradients"] == PARAMETER_BYTES
    assert largest["optimiser state"] == memory["parts"]["optimiser state"] == 2 * PARAMETER_BYTES
    assert (report["rows"][0]["op"], report["rows"][0]["part"]) == ("aten::conv2d", "activations")
    assert profiler.read_trace(STEADY).memory.peak_bytes == memory["peak_bytes"]

    page = cli("trace", STEADY, "--by=memory").stdout
    assert "986 MB allocated, 1.57 GB reserved" in page and "It does not grow." in page
    table = [
        *csv.DictReader(io.StringIO(cli("trace", STEADY, "--by=memory", "--format=csv").stdout))
    ]
    assert sum(int(row["size_bytes"]) for row in table) == memory["peak_bytes"]


def test_a_convolution_has_its_workspace():
    rows = explained(STEADY, "--by=conv")["rows"]
    [stem] = [it for it in rows if it["input"] == [32, 3, 224, 224] and it["pass"] == "forward"]
    # cuDNN copies the input and the output to channels last.
    assert stem["workspace_bytes"] == pytest.approx(4 * 32 * (3 * 224**2 + 64 * 112**2), rel=0.02)
    without = explained(recorded("resnet50_train_amp_nchw"), "--by=conv")
    assert without["memory"] is None
    assert {row["workspace_bytes"] for row in without["rows"]} == {None}


def test_named_ranges():
    rows = {row["name"]: row for row in explained(STEADY, "--by=range")["rows"]}
    for name, total_us in (("model", 8548.4), ("augment", 92.7)):
        assert (rows[name]["calls"], round(rows[name]["total_us"], 1)) == (4, total_us)
        for by in ("kernel", "op", "category", "module", "roofline"):
            inside = explained(STEADY, f"--by={by}", f"--range={name}")["rows"]
            assert round(sum(row["total_us"] for row in inside), 1) == total_us
    convs = profiler.read_trace(STEADY, by="conv", range="model").rows
    assert {row.pass_ for row in convs} == {"forward"}
    [owner] = explained(STEADY, "--by=memory", "--range=augment")["rows"]
    assert owner["size_bytes"] == 4 * 32 * 3 * 224**2
    assert "Did you mean 'model'?" in refused("trace", STEADY, "--range=modle")
    unmarked = save({"traceEvents": [event("kernel", "k", 0, 1)]})
    assert "Mark your code" in refused("trace", unmarked, "--range=model")


def test_a_range_has_the_backward_pass_that_it_waits_for_but_no_other_threads_work():
    events = []
    for number, (name, tid) in enumerate(
        [
            ("aten::mul", 1),
            ("autograd::engine::evaluate_function: MulBackward0", 2),
            ("aten::add", 3),
        ],
        1,
    ):
        events += [
            event("cpu_op", name, 10 * number, 5, tid=tid),
            event(
                "cuda_runtime", "cudaLaunchKernel", 10 * number + 1, 1, tid=tid, correlation=number
            ),
            event("kernel", "k", 500 + 200 * number, 10 ** (number - 1), 0, 7, correlation=number),
        ]
    for name in HOSTILE:  # Each is inside another of its own name.
        events += [event("user_annotation", name, 0, 100), event("user_annotation", name, 5, 50)]
    file = save({"traceEvents": events})
    rows = explained(file, "--by=range")["rows"]
    assert {(it["name"], it["calls"], it["total_us"]) for it in rows} == {
        (n, 1, 11) for n in HOSTILE
    }
    for name in HOSTILE:
        assert "\x1b" not in cli("trace", file, "--by=range", f"--range={name}").stdout


@pytest.mark.parametrize("kind", ["kept", "regrown", "queue", "varying", "one jump"])
def test_growth(kind):
    card = Card(held=100 * MB)
    for step, ts in card.steps(5):
        size = {"regrown": 8 * (step + 1), "varying": [3, 4, 9, 11, 30][step]}.get(kind, 8) * MB
        card.allocate(ts + 12, 999, MB)
        card.free(ts + 15, 999)
        if kind != "one jump" or step == 2:
            card.allocate(ts + 20, step + 1, size)
        if kind in ("regrown", "varying") and step:
            card.free(ts + 200, step)
        if kind == "queue":  # It drops what it got before the trace.
            card.change(ts + 200, 100 + step, -size)
    report = card.explained()
    if kind in ("kept", "regrown"):
        assert report["memory"]["growth_bytes_per_step"] == 8 * MB
        assert finding(report, "memory_growth")["size_bytes"] == 8 * MB
        assert report["findings"][0]["code"] == "memory_growth"
    else:
        assert report["memory"]["growth_bytes_per_step"] == 0
        assert "memory_growth" not in codes(report)


@pytest.mark.parametrize(("later_mb", "saved_mb"), [(0, 900), (500, 400), (890, None)])
def test_a_workspace_is_blamed_for_as_much_as_it_raises_the_peak(later_mb, saved_mb):
    card = Card(held=100 * MB)
    card.op("aten::convolution", 0, 100, **CONV)
    card.allocate(10, 1, 50 * MB)
    card.allocate(20, 2, 900 * MB)
    card.free(30, 2)
    card.allocate(200, 3, later_mb * MB)
    report = card.explained("--by=conv")
    assert [row["workspace_bytes"] for row in report["rows"]] == [900 * MB]
    if saved_mb:
        assert finding(report, "workspace_peak")["size_bytes"] == saved_mb * MB
        assert "8×3×64×64 ∗ 4×3×3×3" in finding(report, "workspace_peak")["message"]
    else:
        assert "workspace_peak" not in codes(report)


def test_a_reserve_far_above_the_peak():
    card = Card(held=900 * MB, reserved=6000 * MB)
    for _, ts in card.steps(3):
        card.allocate(ts + 20, 1, 100 * MB)
        card.free(ts + 200, 1)
    assert finding(card.explained(), "reserved_memory")["size_bytes"] == 5000 * MB


@pytest.mark.parametrize("recovers", [False, True])
def test_an_allocation_that_failed(recovers):
    card = Card(held=100 * MB)
    card.op("aten::relu", 0, 50)
    card.allocate(10, 1, 700 * MB)
    card.op("aten::convolution", 100, 100, **CONV)
    card.change(110, None, 9000 * MB, "[OutOfMemory]")
    if recovers:
        card.allocate(120, 2, MB)
    report = card.explained()
    assert report["memory"]["peak_bytes"] == (800 + recovers) * MB
    if recovers:
        assert "out_of_memory" not in codes(report)
    else:
        assert finding(report, "out_of_memory")["message"] == (
            "aten::convolution asked for 9.00 GB. Tensors held 800 MB: activations 700 MB, "
            "unclassed 100 MB."
        )


@pytest.mark.parametrize("seed", range(12))
def test_the_parts_add_up_whatever_events_are_missing_or_odd(seed):
    draw, document = random.Random(seed), load(STEADY)
    odd = [None, "x", -1, 0, 2**70, 1.5, [], 512]
    events = [it for it in document["traceEvents"] if it["ph"] != "f" and draw.random() > 0.3]
    for each in draw.sample([it for it in events if it["name"] == "[memory]"], 20 * (seed % 2)):
        each["args"][draw.choice([*each["args"]])] = draw.choice(odd)
    file = save({"traceEvents": events})
    report = explained(file, "--by=memory")
    memory = report["memory"]
    assert min(memory["parts"].values()) > 0
    assert sum(memory["parts"].values()) == memory["peak_bytes"]
    assert sum(row["size_bytes"] for row in report["rows"]) == memory["peak_bytes"]
    if seed < 4:
        cli("report", file, "-o", "page.html")
        assert 'data-kind="memory"' in Path("page.html").read_text()


def test_a_cpus_trace_from_torch_itself():
    x, kept = torch.ones(1000, 1000), []
    with torch.profiler.profile(profile_memory=True, with_stack=True) as profile:
        for step in range(4):
            with torch.profiler.record_function(f"ProfilerStep#{step}"):
                kept.append(x.sin().cos())
    result = profiler.read_trace(profile, by="memory")
    assert (result.memory.device, result.memory.reserved_bytes) == ("cpu", None)
    assert (result.memory.peak_bytes, result.memory.growth_bytes_per_step) == (20 * MB, 4 * MB)
    assert "aten::cos" in result.findings[0].message


@pytest.mark.parametrize("spelt", [int, float, str])
def test_a_recorded_leak_has_its_line_however_the_numbers_are_spelt(spelt):
    trace = load(DATA / "memory/leak.pt.trace.json.gz")
    facts = trace["fuseprofMemoryFacts"]
    facts["inputs"] = [[*map(spelt, it)] for it in facts["inputs"]]
    report = explained(save(trace))
    assert report["memory"]["growth_bytes_per_step"] == 2_097_152
    assert report["memory"]["parts"]["parameters"] == 4 * (32 * 27 + 32 + 32 * 32 + 32)
    assert finding(report, "memory_growth")["where"] == "train.py(23): <module>"
