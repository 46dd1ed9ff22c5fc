"""`fuseprof run`, on unchanged scripts."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from resource import RLIMIT_FSIZE, setrlimit

import pytest

import profiler
from tests.jobs.support import (
    FUSEPROF,
    HEAD,
    PAUSE,
    PAUSE_US,
    conv_calls,
    is_alive,
    run,
    script,
    shortest,
)
from tests.support import ROOT, cli, cli_json, environment, refused, wait_until


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A script with a slow loader and gradient accumulation, which fuseprof ends."""
    folder = tmp_path_factory.mktemp("stopped")
    script(
        """
        import atexit, multiprocessing
        optimisers = [torch.optim.SGD(net.parameters(), 0.1) for _ in range(2)]
        atexit.register(open, "checkpoint", "w")
        try:
            loader = torch.utils.data.DataLoader(Data(0.02), num_workers=1)
            for index, x in enumerate(loader, 1):
                net(x).sum().backward()
                if index == 1:
                    print("worker", *(it.pid for it in multiprocessing.active_children()))
                if index % 2 == 0:
                    for optimiser in optimisers:
                        optimiser.step()
        finally:
            open("checkpoint", "w")
        """,
        folder / "train.py",
    )
    (folder / "checkpoint").write_text("good")
    return *run("--stop", "--steps=3", "--out=o", "train.py", cwd=folder), folder


def test_a_step_runs_from_one_update_to_the_next(stopped):
    result, _, _ = stopped
    [case] = result["cases"]
    assert [row["calls"] for row in case["convs"]] == [2, 2]
    assert len(result["breakdown"]) == 3
    assert result["step_us"] == case["median_us"] > 0
    for step in result["breakdown"]:
        assert sum(step["parts"].values()) == pytest.approx(step["total_us"])
        assert {"data loading", "forward", "backward", "optimiser"} <= step["parts"].keys()
    first = result["findings"][0]
    assert (first["code"], first["where"]) == ("input_bound", "train.py(19): <module>")


def test_ending_it_runs_no_finally_and_leaves_no_worker(stopped):
    _, output, folder = stopped
    assert (folder / "checkpoint").read_text() == "good"
    [worker] = output.splitlines()[0].split()[1:]
    wait_until(lambda: not is_alive(worker))


@pytest.mark.parametrize("width", [80, 120])
def test_it_is_shown_compared_and_reported_like_any_run(stopped, width):
    result, _, folder = stopped
    page = cli("show", folder / "o", COLUMNS=str(width)).stdout
    assert all(text in page for text in ("A step takes", "With no profiler", "input_bound"))
    assert max(map(len, page.splitlines())) <= width
    assert cli_json("show", folder / "o") == result
    assert "fuseprof layer 'Conv2d(3, 4, 3)'" in cli("show", folder / "o", "--by=conv").stdout
    assert cli_json("compare", folder / "o", folder / "o")["geomean_ratio"] == 1
    cli("report", folder / "o", "-o", "report.html")
    assert "data loading" in Path("report.html").read_text()
    again = profiler.read_trace(folder / "o" / result["cases"][0]["trace"]).to_dict()
    assert (again["breakdown"], again["findings"][0]) == (
        result["breakdown"],
        result["findings"][0],
    )


def test_to_the_end_it_behaves_as_under_python():
    Path("profiler.py").write_text("NAME = 'my profiler'")
    Path("package").mkdir()
    Path("package/__main__.py").write_text(
        "import os, sys\nprint('torch' in sys.modules)\nos.environ['OMP_NUM_THREADS'] = '1'\n"
        + HEAD
        + textwrap.dedent("""
        import profiler, random
        random.seed(0)
        print(__name__, sys.argv[1:], sys.path, input(), profiler.NAME, torch.get_num_threads())
        print(sorted(name for name in os.environ if "FUSE" in name), os.environ["PYTHONPATH"])
        for step in range(40):
            y = net(torch.randn(2, 3, 8, 8))
        print(y.sum().item().hex(), random.random(), "KINETO_LOG_LEVEL" in os.environ)
        sys.exit(3)
        """)
    )
    arguments = ["-m", "package", "--steps", "-h", "a b", "--"]
    options = {"input": "typed", "env": environment(), "capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, *arguments], **options)
    ours = subprocess.run([*FUSEPROF, "run", *arguments], **options)
    assert (plain.returncode, ours.returncode) == (3, 3), ours.stderr
    assert ours.stdout.startswith(plain.stdout)
    assert "a call of the outermost module" in ours.stdout
    assert "forward" in ours.stdout


def test_explicit_steps_override_the_optimiser_and_a_crash_keeps_them():
    name = script("""
        import profiler
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        while True:
            for _ in range(3):
                net(torch.randn(2, 3, 8, 8)).sum().backward()
                optimiser.step()
            profiler.step()
            recorded = locals().get("recorded", 0) + torch.autograd._profiler_enabled()
            if recorded == 3:
                raise KeyError("mine")
        """)
    result, output = run(name, status=1)
    assert output.count("Traceback") == 1
    assert "jobs/loops" not in output
    assert len(result["breakdown"]) == 2
    assert [row["calls"] for row in result["cases"][0]["convs"]] == [3, 3]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_script_keeps_what_was_timed(number, status):
    name = script("""
        while not torch.autograd._profiler_enabled():
            net(torch.randn(2, 3, 8, 8))
        open("waiting", "w").close()
        time.sleep(300)
        """)
    with subprocess.Popen(
        [*FUSEPROF, "run", "--out=o", name],
        env=environment(),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(Path("waiting").exists)
        process.send_signal(number)
    assert process.returncode == status
    assert profiler.load_run("o").step_us


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_loop_that_keeps_compiling_is_told_why(fullgraph):
    name = script(f"""
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        torch._dynamo.config.recompile_limit = 100 if {fullgraph} else 8
        options = dict(backend="eager", fullgraph={fullgraph})
        loss = torch.compile(lambda x, name: net(x).sum() * len(name), **options)
        for step in range(100):
            loss(torch.randn(2, 3, 8, 8), "x" * step).backward()
            optimiser.step()
        """)
    first = run(name)[0]["findings"][0]
    assert first["code"] == "recompiles"
    assert "name == " in first["advice"]


@pytest.mark.parametrize("inside", [True, False], ids=["torchrun inside", "torchrun outside"])
def test_ranks_record_the_same_steps_and_the_slowest_is_named(inside):
    name = script("""
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net)
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(Data(0.1 * torch.distributed.get_rank())):
            model(x).sum().backward()
            optimiser.step()
        """)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    ours = ["-m", "profiler", "run", "--stop", "--out=o"]
    command = [*ours, *torchrun, name] if inside else [*torchrun, *ours, name]
    done = subprocess.run(
        [sys.executable, *command], env=environment(), capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Rank 1 is the slowest") == 1
    result = profiler.load_run("o")
    first, second = ([step.step for step in case.breakdown] for case in result.cases)
    assert first == second != []
    assert result.findings[0].code == "input_bound"


def test_a_script_that_cannot_be_measured_says_why():
    assert "Cannot read missing.py" in refused("run", "missing.py")
    Path("plain.py").write_text("print('hello')")
    result, output = run("--out=o", "plain.py", status=2)
    assert (result, "hello" in output, "profiler.step()" in output) == (None, True, True)
    assert not Path("o").exists()
    assert "already in use" in refused("run", f"--out={ROOT}", "plain.py")
    assert run("--to-end", "plain.py")[0] is None
    assert [*Path().rglob("*.*")] == [Path("plain.py")]


def test_the_answer_comes_at_once_and_the_script_goes_on_with_nothing_of_ours_in_it():
    name = script("""
        import threading
        from pathlib import Path
        from profiler import step
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(Data()):
            net(x).sum().backward()
            optimiser.step()
            if Path("o/run.json").exists():
                break
        called = set()
        sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_filename))
        net(next(iter(torch.utils.data.DataLoader(Data())))).sum().backward()
        with torch.profiler.profile():
            step()
        sys.setprofile(None)
        ours = [Path(it).name for it in called if "jobs/loops" in it]
        print(f"ours: {ours}, threads: {threading.active_count()}")
        sys.exit(7)
        """)
    result, output = run("--out=o", name, status=7)
    assert result["breakdown"]
    assert "ours: ['listeners.py'], threads: 1" in output


@pytest.mark.parametrize(
    "update",
    [
        "sgd.step(closure)",
        "lbfgs.step(closure)",
        # Each parameter has its own optimiser, which steps within the backward pass.
        "Pause.apply(net(x)).square().mean().backward()",
    ],
)
def test_both_passes_count_as_passes_wherever_the_update_is(update):
    name = script(
        PAUSE
        + f"""
        x = torch.randn(2, 3, 8, 8)
        sgd = torch.optim.SGD(net.parameters(), 0.01)
        lbfgs = torch.optim.LBFGS(net.parameters(), 1e-3, max_iter=2, tolerance_change=0)
        def closure():
            sgd.zero_grad()
            loss = Pause.apply(net(x)).square().mean()
            loss.backward()
            return loss
        for weight in [] if {"closure" in update} else net.parameters():
            own = torch.optim.SGD([weight], 0.01)
            weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
        for _ in range(30):
            {update}
        """
    )
    [case] = run(name)[0]["cases"]
    closures = 2 if "lbfgs" in update else 1
    assert conv_calls(case) == [("backward", closures), ("forward", closures)]
    assert min(shortest(case, "forward"), shortest(case, "backward")) >= closures * PAUSE_US
    assert shortest(case, "optimiser") > 0


@pytest.mark.parametrize("period", [25, 32])
def test_a_costly_step_that_comes_round_is_recorded_and_blamed(period):
    name = script(f"""
        import profiler
        wide = nn.Conv2d(3, 3, 15)
        def evaluate():
            wide(torch.randn(1, 3, 16, 16))
            time.sleep(0.4)
        for step in range(1, 10**6):
            net(torch.randn(2, 3, 8, 8))
            time.sleep(0.005)
            if step % {period} == 0:
                evaluate()
            profiler.step()
        """)
    result, _ = run("--stop", "--out=o", name)
    usual, costly = result["cases"]
    assert [row["weight"][-1] for row in usual["convs"]] == [3]
    assert (costly["period"], {row["weight"][-1] for row in costly["convs"]}) == (period, {3, 15})
    found = {each["code"]: each for each in result["findings"]}["costly_step"]
    assert found["where"] == "train.py(18): evaluate"
    assert 0.9 * 400_000 / period < found["cost_us"] < usual["mean_us"]
    page = cli("show", "o").stdout
    assert all(text in page for text in (f"One in {period} takes", "The costly step"))
    cli("report", "o", "-o", "page.html")


def test_a_slow_function_is_named_with_its_line():
    name = script("""
        def slow_metrics():
            end = time.perf_counter() + 0.05
            while time.perf_counter() < end: pass
        for _ in range(30):
            net(torch.randn(2, 3, 8, 8))
            slow_metrics()
        """)
    result, _ = run(name)
    first = result["findings"][0]
    assert (first["code"], first["where"]) == ("slow_python", "train.py(16): slow_metrics")
    assert 0.5 * result["step_us"] < first["cost_us"] <= result["cases"][0]["mean_us"]


def test_the_warning_for_a_trace_that_cannot_be_saved_is_whole_and_names_no_folder():
    name = script("""
        os.mkdir("o/001-step.pt.trace.json.gz")
        for _ in range(40):
            net(torch.randn(2, 3, 8, 8))
        """)
    [case] = run("--out=o", name)[0]["cases"]
    warning = "Cannot write to the run folder: Is a directory. Its trace is left out."
    assert warning in case["warnings"]


def test_with_no_room_for_the_trace_the_cause_is_named_and_the_times_are_shown():
    name = script("""
        for _ in range(300):
            net(torch.randn(2, 3, 8, 8))
        print("the end")
        """)
    result, output = run(name, preexec_fn=lambda: setrlimit(RLIMIT_FSIZE, (4096, 4096)))
    assert (result["step_us"] > 0, result["breakdown"]) == (True, [])
    assert all(text in output for text in ("File too large", "TMPDIR", "the end"))
    # Now the run itself has no room either.
    result, output = run(name, status=2, preexec_fn=lambda: setrlimit(RLIMIT_FSIZE, (1500, 1500)))
    assert result["step_us"] > 0
    assert all(text in output for text in ("Cannot write to traces/", "the end"))


@pytest.mark.gpu
def test_on_a_gpu_the_idle_time_is_split_and_a_sync_has_its_line():
    name = script("""
        optimiser = torch.optim.SGD(net.cuda().parameters(), 0.1)
        x, big = torch.randn(2, 3, 8, 8).cuda(), torch.randn(2048, 2048).cuda()
        while True:
            net(x).sum().backward()
            for _ in range(100):
                total = (big[:256] @ big).sum()
                total.item()
            optimiser.step()
        """)
    result, _ = run("--stop", name)
    [syncs] = [each for each in result["findings"] if each["code"] == "host_syncs"]
    assert syncs["where"] == "train.py(20): <module>"
    assert all("forward" in step["parts"] for step in result["breakdown"])
