"""Imports more of fuseprof inside a script, from whose sight the package has been taken."""

import sys
from importlib import import_module
from types import ModuleType

_PACKAGE = "profiler"


class OwnImports:
    """Create it while the package is still in `sys.modules`."""

    def __init__(self) -> None:
        self._root = sys.modules[_PACKAGE]
        self._inner = {k: v for k, v in sys.modules.items() if k.startswith(f"{_PACKAGE}.")}

    def load(self, name: str) -> ModuleType:
        """Imports a module. The script keeps the package's own name for its own use.

        The modules inside the package stay in `sys.modules`, since Dynamo looks them up there.
        """
        theirs = sys.modules.get(_PACKAGE)
        if getattr(theirs, "__file__", None) == self._root.__file__:
            return import_module(name)  # The script has imported fuseprof itself.
        if any(sys.modules.get(key, it) is not it for key, it in self._inner.items()):
            raise ImportError(f"the script has a package named {_PACKAGE}; rename it")
        sys.modules.update(self._inner, **{_PACKAGE: self._root})
        try:
            return import_module(name)
        finally:
            del sys.modules[_PACKAGE]
            sys.modules.update({_PACKAGE: theirs} if theirs else {})
