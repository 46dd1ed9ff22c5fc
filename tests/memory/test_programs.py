"""Memory and named ranges under `run`, `record`, `layer` and `model`."""

import gc
import json
import re
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import profiler
from tests.jobs.support import run, script
from tests.support import cli, cli_json, codes, explained, load

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# `record` looks at the GPU in any process that has used one.
OWN_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OUTPUT_BYTES = 4 * 16 * 32 * 32 * 32
LOOP = """
    device = sys.argv[1]
    net = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1)).to(device)
    optimiser, kept = torch.optim.Adam(net.parameters()), []
    for step in range(60):
        with torch.profiler.record_function("forward"):
            y = net(torch.randn(16, 3, 32, 32, device=device))
        optimiser.zero_grad()
        y.mean().backward()
        optimiser.step()
        {}
"""


@pytest.fixture(autouse=True)
def as_if_nothing_was_compiled():
    """A process that has compiled gets no module marks, and other tests share this one."""
    torch.compiler.reset()
    counters.clear()


def finding(findings, code):
    [found] = [it for it in findings if it["code"] == code]
    return found


def line_of(text, file="train.py"):
    [number] = [n for n, line in enumerate(Path(file).read_text().splitlines(), 1) if text in line]
    return number


def small_net(device=OWN_DEVICE):
    layers = (
        nn.Conv2d(3, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, 1, 1),
    )
    return nn.Sequential(*layers).to(device), torch.randn(16, 3, 32, 32, device=device)


def size_of(tensors):
    return sum(it.nbytes for it in tensors)


@pytest.mark.parametrize("device", DEVICES)
def test_a_script_that_keeps_a_tensor_from_each_step(device):
    result, errors = run("--out=run", script(LOOP.format("kept.append(y.detach())")), device)
    assert "Memory block" not in errors
    assert result["memory"]["growth_bytes_per_step"] == pytest.approx(OUTPUT_BYTES, rel=0.1)
    growth = finding(result["findings"], "memory_growth")
    assert growth["where"] == f"train.py({line_of('kept.append')}): <module>"
    assert "`kept`" in growth["message"] and "aten::conv2d in net.2" in growth["message"]
    assert re.search(r"Do 1 .*\(memory_growth\): 2\.\d+ MB a step", cli("show", "run").stdout)

    [case] = result["cases"]
    assert explained(Path("run", case["trace"]))["memory"] == case["memory"]
    assert "forward" in {row["name"] for row in case["ranges"]}
    [inside] = cli_json("show", "run", "--range=forward")["cases"]
    assert sorted((row["pass"], row["calls"]) for row in inside["convs"]) == [("forward", 1)] * 2
    assert "Did you mean 'forward'?" in cli("show", "run", "--range=forwrd", status=2).stderr
    assert re.search(r"net\.1 +relu", cli("show", "run", "--by=memory", "--top=0").stdout)


def test_a_loop_that_ends_while_it_is_recorded_still_has_its_weights():
    name = script("""
        def main():
            model = nn.Linear(500, 500)
            optimiser, recorded = torch.optim.Adam(model.parameters()), 0
            while recorded < 2:
                recorded += torch.autograd._profiler_enabled()
                model(torch.ones(500)).sum().backward()
                optimiser.step()
        main()
        """)
    parts = run(name)[0]["memory"]["parts"]
    assert parts["parameters"] == pytest.approx(4 * 501 * 500, rel=0.01)
    assert parts["optimiser state"] == pytest.approx(2 * 4 * 501 * 500, rel=0.01)


@pytest.mark.gpu
def test_on_a_gpu_a_steady_script_has_torchs_own_peak_and_its_nvtx_ranges():
    ending = """with torch.cuda.nvtx.range("extra"):
            y.sum()
    print("peak", torch.cuda.max_memory_allocated(), file=sys.stderr)"""
    # Beside this tensor, the allocator's rounding is as small as beside a real model.
    start = '\n    data = torch.ones(10**8, device="cuda")'
    result, errors = run(script(start + LOOP.format(ending)), "cuda")
    assert result["memory"]["peak_bytes"] == int(re.search(r"peak (\d+)", errors)[1])
    assert result["memory"]["growth_bytes_per_step"] == 0
    [extra] = [row for row in result["cases"][0]["ranges"] if row["name"] == "extra"]
    assert extra["calls"] == 1 and extra["total_us"] > 0


@pytest.mark.parametrize("device", DEVICES)
def test_the_parts_of_a_training_step(device):
    if device != OWN_DEVICE:
        pytest.skip("needs a machine with no GPU")
    net, x = small_net(device)
    optimiser = torch.optim.AdamW(net.parameters())

    def parts():
        gc.collect()
        with profiler.record() as recording:
            for _ in range(4):
                optimiser.zero_grad()
                net(x).mean().backward()
                optimiser.step()
        return recording.result.memory

    memory = parts()
    assert sum(memory.parts.values()) == memory.peak_bytes
    assert memory.growth_bytes_per_step == 0
    assert memory.parts["inputs"] == x.nbytes
    assert memory.largest_parts["activations"] >= 3 * OUTPUT_BYTES
    assert {"net.0", "net.2"} <= {row.name for row in memory.owners if row.part == "activations"}
    # Other tests may have left weights alive, so this net's are what goes with it.
    weights = size_of(net.parameters())
    held = memory.largest_parts
    net, optimiser = nn.PReLU(device=device), None
    optimiser = torch.optim.SGD(net.parameters())
    rest = parts().largest_parts
    for name, times in (("parameters", 1), ("gradients", 1), ("optimiser state", 2)):
        # A GPU's allocator rounds each of the 12 tensors of the state up to 512 bytes.
        assert held[name] - rest.get(name, 0) == pytest.approx(times * weights, abs=12 * 512)


class Trainer:
    def __init__(self):
        self.history, self.total, self.latest = {"outputs": []}, 0, deque(maxlen=8)

    def in_a_dict(self, y):
        self.history["outputs"].append({"y": y.detach()})

    def with_graphs(self, y):
        self.total += y.mean()

    def in_a_queue(self, y):
        self.latest.append(y.detach())


@pytest.mark.parametrize(
    ("method", "name", "statement", "outputs"),
    [
        ("in_a_dict", "history[…]", '["outputs"].' + "append", 1),
        ("with_graphs", "total", "self.total " + "+=", 2),
        ("in_a_queue", None, None, 0),
    ],
)
def test_what_keeps_the_tensors_is_named(method, name, statement, outputs):
    (net, x), trainer = small_net(), Trainer()

    def loop(steps):
        for _ in range(steps):
            getattr(trainer, method)(net(x))
            profiler.step()

    loop(8)
    with profiler.record() as recording:
        loop(5)
    result = recording.result.to_dict()
    assert result["memory"]["growth_bytes_per_step"] == pytest.approx(outputs * OUTPUT_BYTES, 0.1)
    if not name:
        assert "memory_growth" not in codes(result)
        return
    growth = finding(result["findings"], "memory_growth")
    assert f"`trainer.{name}`" in growth["message"]
    assert growth["where"] == f"test_programs.py({line_of(statement, __file__)}): {method}"
    assert ("autograd graphs" in growth["message"]) == (method == "with_graphs")


def test_a_data_set_of_many_tensors_is_counted_but_not_listed():
    samples = [torch.ones(256, device=OWN_DEVICE) for _ in range(25_000)]
    with profiler.record("run") as recording:
        samples[0].sin()
    assert recording.result.memory.parts["unclassed"] >= size_of(samples)
    trace = load(Path("run", recording.result.cases[0].trace))
    assert len(trace["fuseprofMemoryFacts"]["held"]) < 20_000


def test_looking_at_tensors_keeps_none_alive_and_runs_none_of_the_programs_code():
    class Touchy:
        def __getattribute__(self, name):
            touched.append(name)

    touched, (net, x) = [], small_net()
    odd = [Touchy(), torch.ones(3).to_sparse(), nn.LazyLinear(3), torch.ones(3, device="meta")]
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda it: [it], lambda it: touched.append(1))
    with hooks:
        y = net(x)
    local = torch.ones(3)
    alive, touchy = weakref.ref(local), odd[0]
    with profiler.record() as recording:
        del local
        is_freed = alive() is None
        net(x)
    assert is_freed and not touched and y.grad_fn and touchy is odd[0]
    assert recording.result.memory.parts["parameters"] >= size_of(net.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_a_models_parts_add_up_to_its_peak(device):
    net, x = small_net(device)
    variants = ["eager", *["cuda_graph"] * (device == "cuda")]
    with ThreadPoolExecutor(1) as idle:  # Tuning leaves such a thread, as may a notebook.
        idle.submit(int).result()
        eager, *graphed = profiler.profile(
            net, x, variants=variants, backward=True, max_time=0.05
        ).cases
    for case in (eager, *graphed):
        assert sum(case.memory.parts.values()) == case.memory.peak_bytes == case.peak_memory_bytes
        assert case.memory.parts["parameters"] == size_of(net.parameters())
        assert case.memory.parts["inputs"] == x.nbytes
    assert eager.memory.largest_parts["gradients"] == size_of(net.parameters())
    assert {"0", "2"} <= {row.name for row in eager.memory.owners if row.part == "activations"}
    assert all(row.workspace_bytes is not None for row in eager.convs)
    assert all(case.memory.parts["CUDA graphs"] > OUTPUT_BYTES for case in graphed)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [0, 59])
def test_a_script_that_runs_out_of_memory(device, steps):
    ending = f"""kept.append(y.detach().repeat(10, 1, 1, 1))
        if step == {steps}:
            nn.Sequential(nn.ReLU(), nn.Upsample(scale_factor=4096))(y)"""
    _, errors = run("--out=run", script(LOOP.format(ending)), device, status=1)
    [said] = [line for line in errors.splitlines() if "ran out of memory" in line]
    assert "in 1 (Upsample) asked for 35.2 TB" in said and "upsample_nearest2d" in said
    assert f"at train.py({line_of('Upsample')}): <module>. Tensors held" in said
    assert "No steps were seen" not in errors
    if steps:
        assert "`kept` keeps 1.26 GB" in said and f"train.py({line_of('kept.append')})" in said
        assert (
            json.loads(Path("run/run.json").read_text())["findings"][0]["code"] == "out_of_memory"
        )


def test_a_block_that_runs_out_of_memory():
    with pytest.raises(RuntimeError) as raised, profiler.record() as recording:
        torch.ones(10**7, 10**7)
    assert "`torch.ones` asked for 400 TB" in raised.value.__notes__[0]
    assert recording.result.findings[0].size_bytes == 4 * 10**14


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_runs_out_of_memory_gets_a_batch_that_fits(device):
    limit = {
        "cpu": "size = int(open('/proc/self/statm').read().split()[0]) * 4096\n"
        "resource.setrlimit(resource.RLIMIT_AS, (size + 10**9, -1))",
        "cuda": "total = torch.cuda.get_device_properties(0).total_memory\n"
        "torch.cuda.set_per_process_memory_fraction(10**9 / total)",
    }
    Path("big.py").write_text(
        f"import resource, torch\n{limit[device]}\n"
        "stretches = [torch.nn.Upsample(scale_factor=it) for it in (5, 100)]\n"
        "model = torch.nn.Sequential(*stretches, torch.nn.MaxPool1d(500))"
    )
    args = ["model", "big.py:model", "--variants=eager", f"--device={device}", "--threads=1"]
    [case] = cli_json(*args, "--input=4000x1x5000", status=1)["cases"]
    assert "in 1 (Upsample) asked for 40.0 GB" in case["reason"]
    assert f"about {case['largest_batch']} (an estimate)" in case["reason"]
    # A sample takes 10.1 MB of the 1 GB that there is, once the failed call's 480 MB are free.
    assert 80 <= case["largest_batch"] < 100
