"""The worker process: reads requests on standard input and replies on standard output."""

import gc
import os
import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from queue import SimpleQueue

import msgspec

from profiler.errors import InputError, summarise
from profiler.measure.messages import Refusal, Reply, Request
from profiler.runs.records import Job


def main() -> None:
    # Keep both pipes to ourselves. What a scenario or a library prints goes to the log.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.register_at_fork(after_in_child=replies.close)  # or a child would hide this one's death
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()

    def send(reply: Reply) -> None:
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()

    # Imported this late so that an orphaned worker dies even while torch is loading.
    gc.disable()  # collections take a fifth of that time, and find next to nothing
    from profiler.worker.startup import start_bench

    gc.freeze()
    gc.enable()
    job = msgspec.json.decode(inbox.get(), type=Job)
    try:
        bench = start_bench(job)
        send(bench.plan)
    except InputError as error:
        return send(Refusal(str(error)))
    except Exception as error:
        return send(Refusal(f"Cannot start: {summarise(error, Path(job.source))}."))
    while True:
        request = msgspec.json.decode(inbox.get(), type=Request)
        send(bench.measure(request, send))


def _listen(requests: Iterable[bytes], inbox: "SimpleQueue[bytes]") -> None:
    """The pipe closes when the manager dies, however it dies. Then so do this and its children."""
    for line in requests:
        inbox.put(line)
    os.killpg(0, signal.SIGKILL)
