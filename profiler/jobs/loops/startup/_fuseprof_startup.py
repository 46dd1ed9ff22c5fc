"""Starts fuseprof's watcher in a process of the user's script, once that has imported torch.

Nothing heavy is imported before then, so the script can still set variables such as
OMP_NUM_THREADS. It finds its own PYTHONPATH and no variable of ours, but its children get both.
"""

# pathlib is slow to import, and a script may have a module with the name of one that it needs.
# ruff: noqa: PTH110, PTH123, PTH208
import os
import sys
from _thread import get_native_id
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from importlib import import_module, util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_VARIABLE = "FUSEPROF_RUN"


class _AfterImport:
    """A finder that leaves the import of one module as it is, and calls `then` after it."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._looking = name, then, False
        if name in sys.modules:
            then(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._looking:
            return None
        self._looking = True
        try:
            spec = util.find_spec(name)
        finally:
            self._looking = False
        if spec and spec.loader and not isinstance(spec.loader, type):
            loader, plain_exec = spec.loader, spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                plain_exec(module)
                sys.meta_path[:] = [each for each in sys.meta_path if each is not self]
                self._then(module)

            vars(loader)["exec_module"] = exec_module
        return spec


class _Startup:
    def __init__(self, here: str, settings: str) -> None:
        self._here, self._settings = here, settings
        self._root, self._scratch, steps, stop = settings.split("\n")
        self._steps, self._stop = int(steps) or None, stop == "1"
        self._path = [folder for folder in sys.path if folder != here]

    def watch(self) -> None:
        if not self._is_wanted():
            return
        self._pass_on()
        _AfterImport("subprocess", self._watch_children)
        _AfterImport("multiprocessing.util", self._watch_spawning)
        _AfterImport("torch", self._start_watcher)
        if self._stop:
            self._journal = f"{self._scratch}/journal"
            sys.addaudithook(self._note_writing)

    def _is_wanted(self) -> bool:
        return any(os.path.exists(f"{self._scratch}/{name}") for name in ("watching", "stop"))

    def _variables(self, given: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [self._here, given.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, _VARIABLE: given.get(_VARIABLE, self._settings)}

    def _pass_on(self) -> None:
        """Sets the variables for children that inherit them. `os.environ` does not show this."""
        for name, value in self._variables(os.environ).items():
            os.putenv(name, value)

    def _watch_children(self, subprocess: ModuleType) -> None:
        """Launchers give each child a copy of `os.environ`."""
        if not (popen := getattr(subprocess, "Popen", None)):
            return
        plain_init = popen.__init__

        @wraps(plain_init)
        def init(*args: Any, **keywords: Any) -> None:
            given = keywords.get("env")
            if self._is_wanted():
                self._pass_on()
                if isinstance(given, Mapping) and all(isinstance(name, str) for name in given):
                    keywords["env"] = {**given, **self._variables(given)}
            plain_init(*args, **keywords)

        popen.__init__ = init

    def _watch_spawning(self, util: Any) -> None:
        """The script may have set PYTHONPATH since it started."""
        plain_spawn = util.spawnv_passfds

        def spawn(*args: Any) -> Any:
            self._pass_on()
            return plain_spawn(*args)

        util.spawnv_passfds = spawn

    def _note_writing(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            path = args[0]
        elif event == "os.rename":
            path = args[1]
        else:
            return
        with suppress(OSError, TypeError, ValueError):
            if path != self._journal:
                path = f"/proc/self/fd/{path}" if isinstance(path, int) else path
                real = os.fsencode(os.path.realpath(path))
                handle = os.open(self._journal, os.O_WRONLY | os.O_APPEND)
                try:
                    os.write(handle, b"%d %d %b\0" % (os.getpid(), get_native_id(), real))
                finally:
                    os.close(handle)

    def _start_watcher(self, torch: ModuleType) -> None:
        """Imports fuseprof out of the script's sight, which may have modules of the same names."""
        if not self._is_wanted():
            return
        own_folders = [folder for folder in sys.path if folder not in self._path]
        taken = {"profiler"}
        for folder in own_folders:
            with suppress(OSError):
                taken.update(name.removesuffix(".py") for name in os.listdir(folder or "."))

        def is_taken(name: str) -> bool:
            package = name.partition(".")[0]
            return package in taken and package not in ("torch", "numpy", "__main__")

        theirs = {name: sys.modules.pop(name) for name in [*sys.modules] if is_taken(name)}
        path, sys.path[:] = sys.path[:], self._path
        try:
            spec = util.spec_from_file_location("profiler", f"{self._root}/__init__.py")
            assert spec and spec.loader
            sys.modules["profiler"] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["profiler"])
            in_script = import_module("profiler.jobs.loops.in_script")
            in_script.ScriptWatcher(in_script.Path(self._scratch), self._steps, self._stop)
        except Exception as error:  # A child may run under a Python that lacks what we need.
            with suppress(OSError), open(f"{self._scratch}/{os.getpid()}.fault", "w") as file:
                file.write(f"it cannot start under {sys.executable}: {error!a}")
        finally:
            sys.path[:] = path
            for name in [*filter(is_taken, sys.modules)]:
                del sys.modules[name]
            sys.modules.update(theirs)


def start(here: str) -> None:
    """Takes our variables out of the script's sight, and waits for its imports."""
    if settings := os.environ.pop(_VARIABLE, None):
        folders = os.environ.pop("PYTHONPATH", here).split(os.pathsep)
        if others := [folder for folder in folders if folder != here]:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
        _Startup(here, settings).watch()
