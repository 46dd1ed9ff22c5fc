"""What is known about memory. docs/formats.md describes each key."""

from collections import Counter
from collections.abc import Mapping

import msgspec

from profiler import units

PARAMETERS, BUFFERS, GRADIENTS, STATE = "parameters", "buffers", "gradients", "optimiser state"
INPUTS, ACTIVATIONS, TEMPORARIES = "inputs", "activations", "temporaries"
GRAPHS, UNCLASSED = "CUDA graphs", "unclassed"
# The parts that change least come first.
PARTS = (PARAMETERS, BUFFERS, STATE, GRAPHS, UNCLASSED, INPUTS, GRADIENTS, ACTIVATIONS, TEMPORARIES)
UNSEEN = "(not seen)"  # The trace does not show who allocated this.

_WORTH_NAMING = 0.01


class MemoryRow(msgspec.Struct, kw_only=True):
    """What one op of one module allocated, of all that is alive at the peak."""

    name: str
    part: str
    op: str | None
    allocations: int | None
    size_bytes: int
    share: float
    is_workspace: bool = False


class Memory(msgspec.Struct, kw_only=True):
    """The tensor memory of one device."""

    device: str
    peak_bytes: int
    reserved_bytes: int | None = None
    parts: dict[str, int]  # These are alive at the peak, and add up to it.
    growth_bytes_per_step: float | None = None
    largest_parts: dict[str, int] = {}  # This is the most that each part holds at any time.
    owners: list[MemoryRow] = []
    notes: list[str] = []


def adding_up(parts: Mapping[str, int], total: int, rest: str = UNCLASSED) -> dict[str, int]:
    """Returns the parts, the largest first, adjusted so that they add up to the total.

    Missing bytes go to the part `rest`. An excess, as when a release was not recorded, is taken
    from the unclassed part and then from the shortest-lived ones.
    """
    fitted, excess = Counter(parts), sum(parts.values()) - total
    fitted[rest] += max(-excess, 0)
    for name in (UNCLASSED, *reversed(PARTS)):
        taken = min(fitted[name], max(excess, 0))
        fitted[name] -= taken
        excess -= taken
    return {name: size for name, size in fitted.most_common() if size}


def parts_text(parts: Mapping[str, int]) -> str:
    """Lists the parts that matter, as in "activations 1.2 GB, parameters 46.8 MB"."""
    least = _WORTH_NAMING * sum(parts.values())
    return ", ".join(f"{name} {units.size(size)}" for name, size in parts.items() if size > least)
