"""The files in the scratch folder through which `fuseprof run` and a script's processes signal."""

import msgspec

# The startup code can import nothing of fuseprof, so it repeats some of these names.

# The command makes these.
WATCHING = "watching"  # The answer has not been given yet.
STOP = "stop"  # Each measured process should halt at the end of a step.
QUIET = "quiet"  # Nothing is being written on this machine.
RESERVE = "reserve"  # A process deletes this to make room for its times on a full disk.
JOURNAL = "journal"  # Under --stop, every process notes here each file that it opens for writing.

# A process makes these, after its key.
DONE = ".done"
FAULT = ".fault"
TRAINS = ".trains"
HALTED = ".halted"


class Halted(msgspec.Struct):
    """What a process says of itself while it waits to be stopped."""

    pid: int
    thread_id: int  # This thread is the one that waits. The main thread's id is the pid.
    text_files: list[str]  # It holds these open and has flushed them, and they are not growing.
    all_ranks_agree: bool
