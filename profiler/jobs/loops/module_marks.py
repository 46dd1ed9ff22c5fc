"""Marks each module's call in a recording, for the module table."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from profiler.jobs.loops.module_names import ModuleNames
from profiler.jobs.loops.patching import wrapped
from profiler.torch_compat import (
    compiled_frames,
    fast_record_function,
    is_compiled,
    module_call_body,
)
from profiler.trace.events import scope_name


class ModuleMarks(ExitStack):
    """Marks the calls on the thread that creates it, until it is closed there.

    A program that has compiled anything gets no marks, since they could make it compile again.
    """

    def __init__(self, on_inputs: Callable[[object], None]) -> None:
        super().__init__()
        self._on_inputs = on_inputs  # This gets the arguments of each outermost module.
        self._names, self._thread_id = ModuleNames(), threading.get_ident()
        self._open: list[Any] = []
        self._depth, self.is_recording = 0, False
        if not compiled_frames():
            self.enter_context(wrapped(*module_call_body(), self._call))
        self.callback(self._end_open_marks)

    def _call(self, plain: Callable[..., Any], module: Any, /, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread_id:
            return plain(module, *args, **keywords)
        if is_compiled(module):  # It is about to compile for the first time.
            self.close()
            return plain(module, *args, **keywords)
        # Naming takes time, so it is done in the profiler's warm-up too.
        name = self._names.get(module) if self._depth else self._names.of_called(module)
        mark = None
        if self.is_recording and not self._depth:
            self._on_inputs((args, keywords))
        if name and self.is_recording:
            path = name.path.removeprefix("self.")
            self._open.append(mark := fast_record_function(scope_name(path, type(module).__name__)))
            mark.__enter__()
        self._depth += 1
        try:
            return plain(module, *args, **keywords)
        finally:
            self._depth -= 1
            if mark and self._open:
                self._open.pop().__exit__(None, None, None)

    def _end_open_marks(self) -> None:
        """A step can end inside a module's call, and a mark must not outlive its recording."""
        self._thread_id, self._names = 0, ModuleNames()
        while self._open:
            self._open.pop().__exit__(None, None, None)
