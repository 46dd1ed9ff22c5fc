"""Closed pipes, full disks and signals end a command cleanly."""

import gzip
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from profiler.runs.folder import is_being_measured
from tests.support import (
    SAMPLE,
    cli,
    cli_json,
    command,
    environment,
    recorded,
    refused,
    scenario_file,
    started,
    wait_until,
)

QUICK = ["--device=cpu", "--max-time=0.02", "--variants=eager"]
on_linux = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads /proc")


def children(pid):
    stats = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stats[int(file.parent.name)] = file.read_text().rpartition(")")[2].split()
    return [child for child, (_, parent, *_) in stats.items() if int(parent) == pid]


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["show", SAMPLE], 0),
        (["show", SAMPLE, "--format=json"], 0),
        (["compare", SAMPLE, SAMPLE, "--fail-above=5"], 0),
        (["show", "nowhere"], 2),
    ],
)
def test_a_closed_pipe_leaves_the_status_as_it_is(args, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command(*args), env=environment(), stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status


@on_linux
@pytest.mark.parametrize("format", ["table", "json"])
def test_output_to_a_full_disk(format):
    with Path("/dev/full").open("w") as full:
        args = command("show", SAMPLE, f"--format={format}")
        done = subprocess.run(args, env=environment(), stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert b"No space left" in done.stderr
    assert b"Traceback" not in done.stderr


@on_linux
def test_an_answer_that_cannot_be_printed_is_saved_and_ends_in_an_error():
    Path("loop.py").write_text(
        "import torch\nconv = torch.nn.Conv2d(1, 1, 1)\n"
        "for _ in range(200):\n    conv(torch.ones(1, 1, 4, 4))\n"
    )
    with Path("/dev/full").open("w") as full:
        args = command("run", "--out=saved", "loop.py")
        done = subprocess.run(args, env=environment(), stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"Cannot print the answer" in done.stderr) == (2, True)
    assert Path("saved/run.json").exists()


def test_a_case_with_no_room_for_its_trace_is_measured_again_on_resume():
    limit = f"""
        import resource
        if os.path.exists({str(Path("full").resolve())!r}):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        """
    Path("full").touch()
    done = cli("scenario", scenario_file("return x + 1", limit), *QUICK, "--out=o", status=1)
    assert "was full" in done.stderr
    assert "--resume o" in done.stderr
    Path("full").unlink()
    assert [case["status"] for case in cli_json("scenario", "--resume=o")["cases"]] == ["ok"]


def test_a_folder_can_be_used_again_after_kill_9_at_the_start():
    name = scenario_file("return x + 1")
    with started("scenario", name, *QUICK, "--out=o") as run:
        wait_until(lambda: Path("o").exists() and is_being_measured(Path("o")))
        assert "in use" in refused("scenario", name, *QUICK, "--out=o")
        run.kill()
    assert "first command again" in refused("scenario", "--resume=o")
    wait_until(lambda: not is_being_measured(Path("o")))
    assert cli_json("scenario", name, *QUICK, "--out=o")["complete"]


def test_the_log_keeps_its_start_and_its_end():
    noise = "print('first'); print(('x' * 999 + '\\n') * 5000); print('last', flush=True)"
    cli("scenario", scenario_file("return x + 1", noise), *QUICK, "--out=o")
    log = Path("o/worker.log").read_text()
    assert len(log) < 1_200_000
    assert all(text in log for text in ("first\n", "left out", "last\n"))


@on_linux
@pytest.mark.skipif(os.cpu_count() < 2, reason="one core reads in one process")
@pytest.mark.parametrize("how", ["ctrl-c", "kill -9"])
def test_reading_a_folder_leaves_no_process_behind(how):
    Path("first.json").write_bytes(
        gzip.decompress(recorded("resnet50_train_amp_nchw").read_bytes())
    )
    for index in range(200):
        os.link("first.json", f"{index}.json")
    with started("trace", ".") as reading:
        wait_until(lambda: len(children(reading.pid)) > 1)
        for pid in [reading.pid, *children(reading.pid)] if how == "ctrl-c" else []:
            os.kill(pid, signal.SIGINT)
        if how == "kill -9":
            reading.kill()
        # The pipes close only when every process that holds them has ended.
        _, stderr = reading.communicate(timeout=60)
    assert (reading.returncode, stderr) == (130 if how == "ctrl-c" else -9, "")


@on_linux
@pytest.mark.skipif(os.cpu_count() < 2, reason="one core reads in one process")
def test_a_reading_process_ignores_ctrl_c_from_its_first_moment():
    for name in ("a.json", "b.json"):
        Path(name).write_bytes(gzip.decompress(recorded("resnet50_train_amp_nchw").read_bytes()))
    program = (
        "import os, runpy, signal\n"
        "os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGINT))\n"
        "runpy.run_module('profiler', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "trace", "."],
        env=environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
