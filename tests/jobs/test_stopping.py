"""`fuseprof run --stop` ends a script only when no file can be cut off."""

import gzip
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.jobs.support import is_alive, run, script

SEEDS = range(12)
# A thread saves with torch's own writer, and a child in slow pieces. Each keeps its own rhythm.
SAVING = """
    import multiprocessing, profiler, random, threading, zipfile
    rhythm = random.Random(int(sys.argv[1]))
    state = {str(index): torch.zeros(50_000) for index in range(100)}
    def in_pieces(pause_s):
        with zipfile.ZipFile("child.zip", "w") as archive:
            for index in range(10):
                archive.writestr(str(index), bytes(20_000))
                time.sleep(pause_s)
    def again_and_again(save, rhythm):
        while True:
            save()
            time.sleep(rhythm.uniform(0, 0.5))
    def start(kind, save):
        worker = kind(target=again_and_again, args=(save, random.Random(rhythm.random())))
        worker.start()
        return worker
    child = start(multiprocessing.Process, lambda: in_pieces(rhythm.uniform(0, 0.02)))
    start(threading.Thread, lambda: torch.save(state, "thread.pt"))
    log = open("log.txt", "w")
    print(child.pid, file=log)
    step_s = rhythm.uniform(0, 0.005)
    for step in range(10**9):
        print("step", step, file=log)
        net(torch.randn(2, 3, 8, 8))
        time.sleep(step_s)
        profiler.step()
        if os.path.exists("enough"):
            os._exit(1)
    """


def test_no_file_is_cut_off_whenever_the_script_is_stopped():
    def stop(seed):
        (folder := Path(str(seed))).mkdir()
        script(SAVING, folder / "train.py")
        return folder, run("--stop", "train.py", str(seed), cwd=folder, timeout=200)[1]

    try:
        with ThreadPoolExecutor(3) as pool:
            stopped = [*pool.map(stop, SEEDS)]
    finally:
        for seed in SEEDS:
            Path(f"{seed}/enough").touch()
    moments = set()
    for folder, output in stopped:
        assert "first steps alone: child.zip, log.txt, thread.pt." in output
        for name, least in (("child.zip", 10), ("thread.pt", 100)):
            with zipfile.ZipFile(folder / name) as archive:
                assert (archive.testzip(), len(archive.namelist()) >= least) == (None, True)
        child, *steps, rest = (folder / "log.txt").read_text().split("\n")
        assert (steps, rest) == ([f"step {step}" for step in range(len(steps))], "")
        assert len(steps) > 20
        assert not is_alive(child)
        moments.add(len(steps))
    assert len(moments) > len(SEEDS) / 2


def test_it_leaves_no_orphan_and_names_files_elsewhere(tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("checkpoints") / "best.pt"
    name = script(f"""
        import logging, subprocess
        logging.basicConfig(filename="train.log", level="INFO")
        subprocess.run("setsid sleep 300 >/dev/null 2>&1 & echo $! >orphan", shell=True)
        torch.save(net.state_dict(), {str(elsewhere)!r})
        while True:
            net(torch.randn(2, 3, 8, 8))
        """)
    _, output = run("--stop", name)
    assert f"alone: orphan, train.log, {elsewhere}." in output
    assert not is_alive(Path("orphan").read_text().strip())


@pytest.mark.parametrize(
    "opening",
    [
        'stream = gzip.open("rows.gz", "wt")',
        'stream = Popen("gzip >rows.gz", shell=True, stdin=PIPE, text=True).stdin',
    ],
    ids=["itself", "a child"],
)
def test_a_script_whose_file_is_never_whole_runs_on(opening):
    name = script(f"""
        import gzip
        from subprocess import PIPE, Popen
        {opening}
        while "runs on" not in open("said").read():
            print("row", file=stream)
            net(torch.randn(2, 3, 8, 8))
        print("last", file=stream)
        stream.close()
        os.wait() if "Popen" in {opening!r} else None
        sys.exit(5)
        """)
    with Path("said").open("w") as said:
        run("--stop", name, status=5, stderr=said)
    assert "rows.gz was open for writing" in Path("said").read_text()
    assert gzip.decompress(Path("rows.gz").read_bytes()).endswith(b"row\nlast\n")
