"""What the tests share: the command line, recorded traces, and small made-up ones."""

import csv
import gzip
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from profiler.cli.app import main
from profiler.jobs import worker_process
from tests.fork_server import ForkedWorker

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests/data"
NETS = DATA / "nets.py"
SAMPLE = ROOT / "traces/samples/conv_add_relu"
# Other people's traces, which are not ours to commit.
PUBLIC = Path(os.environ.get("FUSEPROF_PUBLIC_TRACES", ROOT.parent / "shared/traces/public"))

READING, MEASURING = ("trace", "show", "compare", "report"), ("scenario", "layer", "model")
TINY = ["--set=batch=2", "--set=size=12", "--set=depth=2", "--max-time=0.1"]
HOSTILE = ["</script><img src=x onerror=alert(1)>", "[/bold]", "=1+1", "a|b", "\x1b[2Jx"]
_HAS_GPU = bool(shutil.which("nvidia-smi"))


def command(*args, python=()):
    return [sys.executable, *python, "-m", "profiler", *map(str, args)]


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "COLUMNS": "120"} | extra


def _in_this_process(args, env):
    handler = signal.getsignal(signal.SIGTERM)
    out, err = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "oe"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ({"COLUMNS": "120"} | env).items():
            patch.setenv(name, value)
        patch.setattr(worker_process, "spawn", ForkedWorker)
        patch.setattr(sys, "argv", ["fuseprof", *map(str, args)])
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main()
    signal.signal(signal.SIGTERM, handler)
    texts = [stream.buffer.getvalue().decode() for stream in (out, err)]
    return subprocess.CompletedProcess(args, ended.value.code, *texts)


def _in_one_process(args):
    """More processes would only make most tests slower."""
    chosen = any(re.match("--(processes|resume)", str(arg)) for arg in args)
    return (*args, "--processes=1") if args[0] in MEASURING and not chosen else args


def cli(*args, status=0, python=(), apart=False, one_process=True, **env):
    """Runs a command. It gets a Python process of its own only if the test needs one."""
    args = _in_one_process(args) if one_process else args
    # A forked process cannot use CUDA, so on a GPU's machine each worker starts afresh.
    quick = args[0] in READING or "--help" in args or (args[0] in MEASURING and not _HAS_GPU)
    if quick and not (apart or python or env.keys() - {"COLUMNS", "CUDA_VISIBLE_DEVICES"}):
        done = _in_this_process(args, env)
    else:
        done = subprocess.run(
            command(*args, python=python),
            env=environment(**env),
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def started(*args, **env):
    return subprocess.Popen(
        command(*_in_one_process(args)),
        env=environment(**env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def cli_json(*args, **options):
    return json.loads(cli(*args, "--format=json", **options).stdout)


def refused(*args, **env):
    """The message for bad input, which must be short and come with no results."""
    done = cli(*args, status=2, **env)
    assert done.stdout == ""
    assert len(done.stderr) < 600
    return done.stderr


def explained(path, *args):
    [report] = cli_json("trace", path, *args)["traces"]
    return report


def holds(new, old):
    """Whether a document has all of an older one, whatever keys it has gained."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def by_variant(run):
    return {case["variant"]: case for case in run["cases"]}


def codes(report):
    return {finding["code"] for finding in report["findings"]}


def fused(case):
    return [(group["ops"], group["by"]) for group in case["fused"]]


def recorded(name):
    [path] = DATA.rglob(f"h[12]00_{name}.pt.trace.json.gz")
    return path


def recorded_run(name):
    return save(load(DATA / f"runs/{name}.json.gz"), f"{name}.json")


def reasons(case):
    """For each unfused chain, by its module."""
    chains = case["fusion"]["unfused"]
    return {module: [r["code"] for r in c["reasons"]] for c in chains for module in c["modules"]}


def expected_totals(folder):
    table = folder / "expected.csv"
    rows = csv.DictReader(table.read_text().splitlines()) if table.exists() else []
    return [(folder / row["file"], row) for row in rows]


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def save(document, name="made.json"):
    Path(name).write_text(json.dumps(document))
    return Path(name)


def event(cat, name, ts, dur, pid=1, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur} | {
        "args": args
    }


def diary_scenario(count, on_build=""):
    """Each case notes in ./diary that it is measured. Case 3 hangs if there is a ./hang."""
    here = Path.cwd()
    extra = f"""
        from pathlib import Path
        HERE = Path({str(here)!r})
        def noted(p, device):
            with (HERE / "diary").open("a") as diary:
                print(p.n, file=diary)
            {on_build}
            if p.n == 3 and (HERE / "hang").exists():
                (HERE / "hang").unlink()
                (HERE / "pids.tmp").write_text(f"{{os.getpid()}} {{os.getppid()}}")
                (HERE / "pids.tmp").rename(HERE / "pids")
                time.sleep(300)
            return build(p, device)
        variants = {{"noted": Variant(build=noted)}}
        """
    fields = f"grid={{'n': range(1, {count + 1})}}, default_variants=['noted']"
    return scenario_file("return x + 1", extra, fields=fields)


def diary():
    return sorted(map(int, Path("diary").read_text().split()))


def hung_worker():
    """The process ids of the worker that hangs in `diary_scenario`, and of its parent."""
    wait_until(Path("pids").exists)
    return [int(pid) for pid in Path("pids").read_text().split()]


def scenario_file(body, extra="", name="mine.py", params="n: int = 4", fields=""):
    """A scenario whose workload is `body`, a function of `x`."""
    Path(name).write_text(
        "import os, signal, subprocess, sys, time, torch\n"
        "from dataclasses import dataclass\n"
        "from profiler import Scenario, Skip, Variant, Workload\n"
        f"@dataclass\nclass Params:\n    {params}\n"
        f"def fn(x):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        "def using(f):\n"
        "    return lambda p, device: Workload(f, (torch.rand(p.n, 8, device=device),))\n"
        "build, variants = using(fn), {}\n"
        f"{textwrap.dedent(extra)}\n"
        f"scenario = Scenario(params=Params, build=build, variants=variants, {fields})\n"
    )
    return name
