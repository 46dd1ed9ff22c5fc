"""Python imports this as a script starts, because `fuseprof run` puts its folder on PYTHONPATH.

The script's children get it too, and one may be any Python, so this file has no newer syntax.
"""

import os
import sys

if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)  # noqa: PTH120
    if sys.hexversion >= 0x30B0000:
        __import__("_fuseprof_startup").start(_here)
        del sys.modules["_fuseprof_startup"]
    sys.path[:] = [folder for folder in sys.path if folder != _here]
    # This file has hidden any other of its name, which must still run.
    _own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _error:
        sys.modules[__name__] = _own
        if __name__ not in str(_error):
            raise
