import json
import os
import signal
from pathlib import Path

import pytest

from tests.support import (
    cli,
    cli_json,
    diary,
    diary_scenario,
    hung_worker,
    refused,
    scenario_file,
    started,
)

SWEEP = ["--sweep", "--device=cpu", "--max-time=0.05", "--out=o"]


def stored():
    return json.loads(Path("o/run.json").read_text())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("victim", ["worker", "sweep"])
def test_after_kill_9_no_finished_case_is_lost_or_measured_twice(victim, device):
    Path("hang").touch()
    name = diary_scenario(5)
    process = started("scenario", name, *SWEEP, f"--device={device}")
    worker, _ = hung_worker()
    assert "still being measured" in refused("scenario", "--resume=o")
    os.kill(worker if victim == "worker" else process.pid, signal.SIGKILL)
    _, stderr = process.communicate(timeout=60)
    finished = [case for case in stored()["cases"] if case["status"] == "ok"]
    traces = {case["trace"]: Path("o", case["trace"]).read_bytes() for case in finished}
    if victim == "worker":
        assert (process.returncode, len(finished)) == (1, 4)
        assert "was killed" in stored()["cases"][2]["reason"]
        assert "--resume o" in stderr
        assert "left]" in stderr
    else:
        assert (stored()["complete"], len(finished)) == (False, 2)
        assert "interrupted after 2 of 5" in cli("show", "o").stdout

    again = (
        [name, *SWEEP, f"--device={device}"] if victim == "worker" else []
    )  # the same command line will do
    run = cli_json("scenario", *again, "--resume=o")
    assert run == stored()
    assert run["complete"]
    assert [(c["params"]["n"], c["status"]) for c in run["cases"]] == [
        (n, "ok") for n in range(1, 6)
    ]
    assert all(case in run["cases"] for case in finished)
    assert all(Path("o", name).read_bytes() == data for name, data in traces.items())
    assert diary() == [1, 2, 3, 3, 4, 5]
    assert {path.name for path in Path("o").iterdir()} - {"worker.log"} == {"run.json"} | {
        case["trace"] for case in run["cases"]
    }


def test_a_time_out_a_crash_and_no_memory_cost_one_case_each():
    Path("hang").touch()
    faults = "p.n == 1 and torch.ones(10**14); p.n == 2 and os.kill(os.getpid(), signal.SIGSEGV)"
    run = cli_json("scenario", diary_scenario(4, faults), *SWEEP, "--timeout=4", status=1)
    reasons = [case["reason"] for case in run["cases"]]
    for reason, cause in zip(reasons, ["out of memory", "crashed", "timed out"], strict=False):
        assert cause in reason
    assert reasons[3] is None
    assert [case["worker_lost"] for case in run["cases"]] == [False, True, True, False]
    assert all(case["device_name"] == run["environment"]["device_name"] for case in run["cases"])


def test_resume_refuses_what_would_not_compare():
    name = diary_scenario(2)
    cli("scenario", name, *SWEEP)
    run = stored()
    run |= {"cases": run["cases"][:1], "complete": False}

    def refusal(*args, **environment):
        text = json.dumps(run | {"environment": run["environment"] | environment})
        Path("o/run.json").write_text(text)
        message = refused("scenario", "--resume=o", *args)
        assert Path("o/run.json").read_text() == text
        return message

    message = refusal(device_name="NVIDIA A100", torch="2.0.1", cudnn="8.5.0")
    assert all(old in message for old in ("not NVIDIA A100", "not 2.0.1", "not 8.5.0"))
    assert "--cold differs" in refusal("--cold")
    assert "the scenario differs" in refusal("depthwise")
    assert "Leave out --out" in refusal("--out=elsewhere")
    Path(name).write_text(Path(name).read_text().replace("x + 1", "x + 2"))
    assert "has changed" in refusal()
    assert diary() == [1, 2]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "Name a scenario"),
        (["--resume=nowhere"], "Cannot read nowhere"),
        (["depthwise", "--gpus=0,0"], "distinct card numbers"),
        (["depthwise", "--gpus=first"], "distinct card numbers"),
        (["depthwise", "--gpus=0", "--device=cpu"], "Leave out --device"),
        (["depthwise", "--gpus=0", "--ray=auto"], "not both"),
        (["depthwise", "--gpus=0,1"], "needs a GPU"),
        (["depthwise", "--ray=local"], "HOST:PORT"),
        (["depthwise", "--timeout=0"], "above 0"),
        (["grid_sample", "--format=classic"], "Only conv_add_relu and depthwise"),
        (["conv_algorithms", "--variants=ALGO_3"], "--set pass=filter_gradient"),
        (
            ["depthwise", "--sweep", "--set=batch=128", "--set=channels=1024", "--set=size=112"],
            "no case",
        ),
    ],
)
def test_bad_options_leave_no_run(args, cause):
    assert cause in refused("scenario", *args, CUDA_VISIBLE_DEVICES="")
    assert list(Path().glob("traces/*")) == []


def test_a_cold_call_follows_a_flush_that_is_not_in_its_figures():
    name = scenario_file("return x + 1")
    options = ["--cold", "--device=cpu", "--variants=eager", "--max-time=0.5", "--out=o"]
    run = cli_json("scenario", name, *options)
    [case] = run["cases"]
    assert run["environment"]["cold"]
    assert [row["calls"] for row in case["kernels"] if row["name"] == "aten::add"] == [1]
    assert "aten::sum" not in {row["name"] for row in case["kernels"]}
    assert case["peak_memory_bytes"] < 1000
    assert "cold cache" in cli("show", "o").stdout
