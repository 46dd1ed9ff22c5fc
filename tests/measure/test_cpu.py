import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support import (
    TINY,
    by_variant,
    cli,
    cli_json,
    explained,
    fused,
    refused,
    scenario_file,
    started,
    wait_until,
)

CPU = ["--device=cpu", "--max-time=0.2"]


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs") / "run"
    done = cli("scenario", "conv_add_relu", *CPU, "--out", folder, "--format=json", apart=True)
    return folder, json.loads(done.stdout), done.stderr


def test_the_default_run(default_run):
    folder, run, stderr = default_run
    assert run == json.loads((folder / "run.json").read_text())
    assert (run["format_version"], run["complete"], run["environment"]["device"]) == (
        1,
        True,
        "cpu",
    )
    assert run["environment"]["threads"] == torch.get_num_threads()
    assert list(by_variant(run)) == ["eager", "script", "frozen", "script_functional"]
    assert {path.name for path in folder.iterdir()} - {"worker.log"} == {"run.json"} | {
        c["trace"] for c in run["cases"]
    }
    tensor = 4 * 4 * 8 * 100 * 100
    for case in run["cases"]:
        assert (case["status"], case["device_time_us"], case["fused"]) == ("ok", None, [])
        assert min(case["median_us"], case["first_call_us"]) > 0
        assert (case["specialise_us"] is None) == (case["variant"] == "eager")
        assert case["relative_error"] < 1e-5
        assert 3 * tensor <= case["peak_memory_bytes"] <= 8 * tensor
        assert {row["library"] for row in case["kernels"]} == {"CPU op"}
        assert [p["calls"] for p in case["primitives"] if p["name"] == "convolution"] == [10]
        assert "reorder" in {p["name"] for p in case["primitives"]}
    assert all(line.startswith(("[", "warning: ", "Saved in")) for line in stderr.splitlines())


def test_a_cases_table_is_its_saved_traces_per_call(default_run):
    folder, run, _ = default_run
    case = by_variant(run)["script"]
    report = explained(folder / case["trace"], "--by=op")
    assert report["steps"] == [1, 2, 3]
    assert {
        row["name"]: (3 * row["calls"], round(3 * row["total_us"], 3)) for row in case["kernels"]
    } == {row["name"]: (row["calls"], row["total_us"]) for row in report["rows"]}
    assert "CPU times, not GPU times" in cli("show", folder).stdout


def test_tensorboards_plugin_lists_the_traces(default_run):
    loader = pytest.importorskip("torch_tb_profiler.profiler.loader")
    from torch_tb_profiler.io import Cache

    folder, run, _ = default_run
    loaded = loader.RunLoader("run", str(folder), Cache(str(Path.cwd()))).load()
    assert loaded.workers == [case["trace"].partition(".")[0] for case in run["cases"]]


def test_values_multiply_and_flags_are_recorded():
    run = cli_json(
        "scenario",
        "conv_add_relu",
        *TINY,
        "--device=cpu",
        "--set=kernel=1,3",
        "--threads=1",
        "--set=layout=channels_last",
        "--set=dtype=bfloat16",
        "--variants=script,cuda_graph",
        "--tf32=off",
        "--deterministic",
        "--cudnn-benchmark",
    )
    assert [(c["params"]["kernel"], c["variant"], c["status"]) for c in run["cases"]] == [
        (1, "script", "ok"),
        (1, "cuda_graph", "skipped"),
        (3, "script", "ok"),
        (3, "cuda_graph", "skipped"),
    ]
    assert "CUDA" in run["cases"][1]["reason"]
    [conv] = run["cases"][2]["convs"]
    assert (conv["dtype"], conv["layout"], conv["calls"]) == ("bfloat16", "channels_last", 2)
    flags = [
        run["environment"][key] for key in ("threads", "tf32", "deterministic", "cudnn_benchmark")
    ]
    assert flags == [1, False, True, True]
    assert cli_json("show") == run


def test_compile_on_request(monkeypatch):
    # Most of Inductor's time would go on compiling headers.
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    options = [*TINY, "--device=cpu", "--variants=compile"]
    run = cli_json("scenario", "conv_add_relu", *options, apart=True)
    [case] = run["cases"]
    assert fused(case) == [("add+relu", "Inductor")]
    [group], [chain] = case["fusion"]["groups"], case["fusion"]["unfused"]
    assert (group["in_graph"], group["in_trace"], case["fusion"]["agrees"]) == (2, 2, True)
    assert (chain["ops"], chain["count"]) == ("conv → add+relu (Inductor)", 2)


def test_cuda_without_a_gpu():
    done = cli("scenario", "conv_add_relu", "--device=cuda", status=2, CUDA_VISIBLE_DEVICES="")
    assert "--device cpu" in done.stderr


def test_wrong_variants_fail_and_the_rest_go_on():
    name = scenario_file(
        "print('noise')\nreturn {'y': [x.mul_(2).clamp_(max=9) + 1]}",
        """
        def crash(x): os.kill(os.getpid(), signal.SIGSEGV)
        def flag(x):
            torch.backends.cudnn.benchmark = True
            return fn(x)
        def unflagged(x):
            assert not torch.backends.cudnn.benchmark
            return fn(x)
        def unsupported(x): raise NotImplementedError("not here")
        variants = {name: Variant(build=using(f)) for name, f in dict(
            off=lambda x: fn(x)["y"][0] * 1.001, nan=lambda x: x * torch.nan, shape=lambda x: x[0],
            crash=crash, huge=lambda x: torch.ones(10**14), flag=flag, unflagged=unflagged,
            unsupported=unsupported).items()}
        """,
    )
    variants = "eager,off,nan,shape,crash,huge,flag,unflagged,unsupported"
    cases = by_variant(
        cli_json("scenario", name, *CPU, "--variants", variants, "--out=o", status=1)
    )
    for variant, cause in {
        "off": "differs",
        "nan": "not finite",
        "shape": "float32[8]",
        "crash": "crashed",
        "huge": "out of memory",
        "flag": "changed cudnn_benchmark",
    }.items():
        assert (cases[variant]["status"], cases[variant]["median_us"]) == ("failed", None)
        assert cause in cases[variant]["reason"]
    assert cases["off"]["relative_error"] == pytest.approx(1e-3, rel=1e-3)
    assert [cases[v]["status"] for v in ("eager", "unflagged", "unsupported")] == [
        "ok",
        "ok",
        "skipped",
    ]
    assert "noise" in Path("o/worker.log").read_text()
    # The verdict above the table can repeat a ratio.
    table = cli("show", "o").stdout.partition("vs eager")[2].splitlines()
    assert [row.split()[0] for row in table if "×" in row] == ["eager", "unflagged"]


def test_functions_script_and_each_case_starts_cold():
    name = scenario_file("return torch.relu(x + 1)", "torch.backends.cudnn.benchmark = True")
    run = cli_json("scenario", name, *CPU, "--set=n=4,5", "--variants=script,frozen")
    assert [case["status"] for case in run["cases"]] == ["ok"] * 4
    assert all(case["specialise_us"] for case in run["cases"])
    assert run["environment"]["cudnn_benchmark"]


def test_too_few_samples_give_no_spread():
    name = scenario_file("time.sleep(0.06)\nreturn x")
    done = cli("scenario", name, *CPU, "--variants=eager,script", "--format=json")
    eager, script = json.loads(done.stdout)["cases"]
    assert (eager["iqr_us"], eager["steady"]) == (None, False)
    assert "Too few samples" in done.stderr
    assert script["status"] == "skipped"


def test_out_is_never_reused():
    Path("old").mkdir()
    Path("old/run.json").write_text("precious")
    assert "already in use" in refused("scenario", "conv_add_relu", "--out=old")
    assert "Cannot write" in refused("scenario", "conv_add_relu", "--out=old/run.json")
    assert "Cannot write" in refused("scenario", "conv_add_relu", "--out=old/run.json/below")
    assert [(p.name, p.read_text()) for p in Path("old").iterdir()] == [("run.json", "precious")]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_keeps_finished_cases_and_leaves_no_process(how):
    name = scenario_file(
        "return x + 1",
        """
        def hang(x):
            child = subprocess.Popen(["sleep", "300"])
            with open("pids.tmp", "w") as file: file.write(f"{os.getpid()} {child.pid}")
            os.rename("pids.tmp", "pids")
            time.sleep(300)
        variants = {"hang": Variant(build=using(hang))}
        """,
    )
    process = started("scenario", name, *CPU, "--variants=eager,hang", "--out=o")
    wait_until(Path("pids").exists)
    # A signal can reach any thread, and then it does not wake the main one. Linux lets us pick.
    threads = [int(task.name) for task in Path(f"/proc/{process.pid}/task").glob("*")]
    os.kill(next((each for each in threads if each != process.pid), process.pid), how)
    stdout, stderr = process.communicate(timeout=60)
    wait_until(lambda: not any(map(alive, Path("pids").read_text().split())))
    run = cli_json("show", "o")
    assert (run["complete"], list(by_variant(run))) == (False, ["eager"])
    assert "Traceback" not in stderr
    if how != signal.SIGKILL:
        assert process.returncode == 130
        assert "interrupted" in stdout
