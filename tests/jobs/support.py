"""What the tests of `fuseprof run` share."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support import environment

# With -P, a `profiler.py` in the current folder does not hide fuseprof's own command.
FUSEPROF = [sys.executable, "-P", "-m", "profiler"]
HEAD = """\
import os, sys, time, torch
from torch import nn
torch.manual_seed(0)
class Data(torch.utils.data.Dataset):
    def __init__(self, seconds=0.0):
        self.seconds = seconds
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.randn(3, 8, 8)
net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.ReLU())
"""
# Each pass of this op takes a known time, which a busy host can only make longer.
PAUSE_US = 10_000
PAUSE = f"""
        class Pause(torch.autograd.Function):
            forward = backward = staticmethod(lambda _, x: time.sleep({PAUSE_US / 1e6}) or x * 1)
"""


def script(body, name="train.py"):
    Path(name).write_text(HEAD + textwrap.dedent(body))
    return name


def run(*args, status=0, **options):
    command = [*FUSEPROF, "run", "--format=json", *args]
    usual = {"env": environment(OMP_NUM_THREADS="1"), "timeout": 280, "stderr": subprocess.PIPE}
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **usual | options)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout or "null"), done.stderr


def is_alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def shortest(case, part):
    """The least time that a part has in any recorded step."""
    return min(step["parts"].get(part, 0) for step in case["breakdown"])


def conv_calls(case):
    return sorted((row["pass"], row["calls"]) for row in case["convs"])
