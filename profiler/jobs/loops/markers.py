"""The files in the scratch folder through which `fuseprof run` and a script's processes signal."""

import msgspec

# The startup code can import nothing of fuseprof, so it repeats some of these names.

# The command makes these.
WATCHING = "watching"  # The answer has not been given yet.
STOP = "stop"  # Each measured process should halt at the end of a step.
QUIET = "quiet"  # Nothing is being written on this machine.
RESERVE = "reserve"  # A process deletes this to make room for its times on a full disk.
JOURNAL = "journal"  # Under --stop, every process notes here each file that it opens for writing.
TUNING = "tuning"  # Under --tune, a process that has been measured waits for the next file.
TUNE = "tune"  # This holds a `TuneRequest`, and comes once the answer has been printed.
PLAN = "plan"  # Under --plan, this is a copy of that file.

PROGRESS = "progress"  # The process that searches keeps a line of text here.

# A process makes these, after its key.
DONE = ".done"
FAULT = ".fault"
TRAINS = ".trains"
HALTED = ".halted"
OUT_OF_MEMORY = ".memory"  # This holds the finding about the error that ended it.
TUNED = ".tuned"  # It has done its part in --tune.


class TuneRequest(msgspec.Struct):
    """Which process is to search. With no key, none is."""

    key: str = ""
    budget_s: float | None = None


class Halted(msgspec.Struct):
    """What a process says of itself while it waits to be stopped."""

    pid: int
    thread_id: int  # This thread is the one that waits. The main thread's id is the pid.
    text_files: list[str]  # It holds these open and has flushed them, and they are not growing.
    all_ranks_agree: bool
