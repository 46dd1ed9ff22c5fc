"""Recognises the events that say what the host was doing, beyond running ops."""

import re
import sys
from enum import Enum
from functools import lru_cache

LINE_CATEGORY = "python_line"  # `fuseprof run` gives its samples of the user's code this category.
LIVE_KEY, MEMORY_KEY = "fuseprofLiveFacts", "fuseprofMemoryFacts"


class SpanKind(Enum):
    """An activity of the host. Each value matches the start of its events' names."""

    DATA = r"enumerate\(Data(Loader|Pipe)\)#"
    UPDATE = r"Optimizer\.step#"
    ZERO_GRAD = r"Optimizer\.zero_grad#"
    SYNC = r"(cuda|cu|hip)(Stream|Device|Event|Ctx)Synchronize"
    COMMUNICATION = r"(nccl|gloo|mpi|ucc):"
    COMPILE = r"\S*(compile|backward)\S* \(dynamo_timed\)"
    COMPILED_REGION = r"Torch-Compiled Region"
    COMPILED_GRAPH = r"## Call CompiledFxGraph"


_ANY_SPAN = re.compile("|".join(f"(?P<{kind.name}>{kind.value})" for kind in SpanKind))
_FRAME = re.compile(r"([^<].*)\.py\(\d+\): ")


@lru_cache(maxsize=1024)
def span_kind(name: str) -> SpanKind | None:
    """Returns the activity that an event of this name stands for, if any."""
    found = _ANY_SPAN.match(name)
    return SpanKind[found.lastgroup] if found and found.lastgroup else None


def is_users_frame(name: str) -> bool:
    """Returns whether a frame from `with_stack` lies outside torch and Python's library."""
    if not (found := _FRAME.match(name)):
        return False
    path = found[1].replace("\\", "/")
    package = path.partition("/")[0]
    in_library = re.search(r"(^|/)(torch|triton|lib/python[\d.]+)/", path)
    return not in_library and package not in sys.stdlib_module_names
