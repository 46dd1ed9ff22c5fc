"""The program of a worker process. It reads requests on standard input, and replies on output."""

import gc
import json
import os
import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from queue import SimpleQueue

import msgspec

from profiler.errors import InputError, summarise
from profiler.jobs.protocol import CaseRequest, Reply, StartupError
from profiler.runs.records import Job


def main() -> None:
    """Loads the job, then measures each case that is requested until the manager goes away."""
    # The pipes move to other descriptors, so that what a scenario prints goes to the log.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # A child that kept the pipe open would hide this process's death from the manager.
    os.register_at_fork(after_in_child=replies.close)
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()

    def send(reply: Reply) -> None:
        replies.write(_encode(reply) + b"\n")
        replies.flush()

    # Torch is imported only now, so that an orphaned worker dies even while that is going on.
    # Garbage collection would take a fifth of the import's time, and free almost nothing.
    gc.disable()
    from profiler.jobs.worker_setup import set_up_runner

    gc.freeze()
    gc.enable()
    job = msgspec.json.decode(inbox.get(), type=Job)
    try:
        runner = set_up_runner(job)
        send(runner.ready)
    except InputError as error:
        return send(StartupError(str(error)))
    except Exception as error:
        return send(StartupError(f"Cannot start: {summarise(error, Path(job.local_source))}."))
    while True:
        request = msgspec.json.decode(inbox.get(), type=CaseRequest)
        send(runner.measure(request, send))


def _encode(reply: Reply) -> bytes:
    try:
        return msgspec.json.encode(reply)
    except UnicodeEncodeError:  # A message or a model's name holds a path that is not UTF-8.
        return json.dumps(msgspec.to_builtins(reply), ensure_ascii=False).encode(errors="replace")


def _listen(requests: Iterable[bytes], inbox: "SimpleQueue[bytes]") -> None:
    """Queues the requests. The pipe closes however the manager dies, and then this process must."""
    for line in requests:
        inbox.put(line)
    os.killpg(0, signal.SIGKILL)
