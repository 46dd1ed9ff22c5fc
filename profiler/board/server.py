"""Starts TensorBoard in this process."""

import os
from collections.abc import Callable
from pathlib import Path

from tensorboard import default, program

from profiler.board.listing import find_entries
from profiler.board.plugin import NAME, TORCH_PLUGIN, FuseprofPlugin
from profiler.errors import InputError
from profiler.runs.folder import MAX_PLUGIN_TRACES
from profiler.trace.files import find_json


def start(folder: Path, port: int | None, warn: Callable[[str], None]) -> str:
    """Starts the server, which lives as long as the process, and returns the tab's address."""
    if not (folder.is_dir() and any(find_entries(folder))):
        raise InputError(
            f"There is no run or trace under {folder}. Name a folder that holds some, or make a "
            "run with `fuseprof scenario conv_add_relu`."
        )
    # Our plugin is added below, since a checkout that is not installed has no entry point.
    left_out = {NAME}
    opened = sum(".pt.trace.json" in file.name for file in find_json(folder))
    if opened > MAX_PLUGIN_TRACES:
        left_out.add(TORCH_PLUGIN)
        warn(
            f"torch-tb-profiler's tab is left out: it would open all {opened} traces at once, each "
            "in a process. To have it, give the folder of one run."
        )
    others = [it for it in default.get_plugins() if getattr(it, "plugin_name", "") not in left_out]
    board = program.TensorBoard([FuseprofPlugin, *others])  # The bare address opens the first.
    # Otherwise that plugin logs a warning for each synchronisation.
    os.environ.setdefault("TORCH_PROFILER_LOG_LEVEL", "ERROR")
    board.configure(logdir=str(folder.resolve()), host="127.0.0.1", port=port, load_fast="false")
    try:
        return f"{board.launch()}#{NAME}"
    except program.TensorBoardServerException as error:
        raise InputError(f"{error.msg}. Give another with --port.") from None
