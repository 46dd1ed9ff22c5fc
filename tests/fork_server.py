"""Starts worker processes by forking a server that has imported torch already.

Importing torch takes longer than most tests' measuring. A forked worker is still a real process
that runs the real program, so it can crash, hang or be killed as usual.
"""

import multiprocessing
import os
import sys
import threading
from functools import cache
from multiprocessing import forkserver

import pytest

from profiler.jobs.worker_main import main
from profiler.jobs.worker_process import WORKER_ENVIRONMENT


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    modules = ["profiler.jobs.worker_setup", "profiler.tuning.variant", "torch._dynamo", __name__]
    context.set_forkserver_preload(modules)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in WORKER_ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        forkserver.ensure_running()
    return context


def _run_worker(requests, replies, log, environment):
    os.setsid()
    os.environ.update(environment)
    for target, source in enumerate([requests, replies, log]):
        os.dup2(source.fileno(), target)
        source.close()
    sys.stdout.reconfigure(line_buffering=True)
    os.write(1, b"\n")  # This tells the parent that the process group exists.
    main()


class ForkedWorker:
    """Has the parts of `subprocess.Popen` that `WorkerProcess` uses."""

    def __init__(self):
        pipes = [_context().Pipe(False) for _ in range(3)]
        (requests, to_worker), (from_worker, replies), (printed, log) = pipes
        arguments = requests, replies, log, dict(os.environ)
        self._process = _context().Process(target=_run_worker, args=arguments)
        self._process.start()
        self.pid, self._waiting = self._process.pid, threading.Lock()
        self.stdin = os.fdopen(os.dup(to_worker.fileno()), "wb")
        self.stdout = os.fdopen(os.dup(from_worker.fileno()), "rb")
        self.stderr = os.fdopen(os.dup(printed.fileno()), "rb")
        for end in (requests, to_worker, from_worker, replies, printed, log):
            end.close()
        self.stdout.readline()

    def wait(self):
        with self._waiting:
            self._process.join()
            return self._process.exitcode
