"""Finds the gradients among a trace's allocations, and the weights that they imply."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod

from profiler.explain.memory.records import GRADIENTS, PARAMETERS, STATE
from profiler.explain.steps.loop import BACKWARD, Loop, starting_in
from profiler.trace.events import ACCUMULATE_GRAD, Allocation, Op
from profiler.trace.spans import SpanKind

_ITEM_BYTES = {"float": 4, "double": 8, "c10::Half": 2, "c10::BFloat16": 2}
_MAX_ROUNDING = 2 << 20  # The allocator hands out a block whole if little of it would be left.
_OPTIMISER = re.compile(r"Optimizer\.step#(\w+)")
# These optimisers keep so many tensors for each parameter.
_STATES = dict.fromkeys(["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta"], 2)
_STATES |= {"Adagrad": 1, "RMSprop": 1}
_SHARDED = re.compile("FSDP|FullySharded")


def gradient_sizes(loop: Loop, allocations: Sequence[Allocation]) -> dict[Allocation, int]:
    """Returns the allocations that became a parameter's gradient, each with that one's own size.

    Such an allocation is made in a backward pass, outlives it, and fits a gradient that is stored.
    """
    passes = loop.phases[BACKWARD]
    survivors = defaultdict(list)
    for each in allocations:
        if each.start in passes:
            index = bisect_right(passes.ends, each.start)
            if not each.release or each.release.start >= passes.ends[index]:
                survivors[index].append(each)
    sizes: dict[Allocation, int] = {}
    for index, stored in _stored_gradients(loop).items():
        waiting, later = list[Allocation](), survivors[index][::-1]
        for op, size in stored:
            while later and later[-1].start <= op.end:
                waiting.append(later.pop())
            fitting = (it for it in reversed(waiting) if 0 <= it.size_bytes - size < _MAX_ROUNDING)
            if best := min(fitting, key=lambda it: it.size_bytes, default=None):
                waiting.remove(best)
                sizes[best] = size
    return sizes


def implied_weights(loop: Loop, has_new_gradients: bool) -> dict[str, int]:
    """Works out what a training loop held before its trace began, from the gradients it stores."""
    trace = loop.trace
    if any(_SHARDED.match(it.name) for it in trace.annotations):
        return {}
    sizes = Counter[int]()
    for stored in _stored_gradients(loop).values():  # Passes may share some parameters, or all.
        sizes |= Counter(size for _, size in stored)
    total = sum(sizes.elements())
    gradients = 0 if has_new_gradients else total
    return {PARAMETERS: total, STATE: total * _states(loop), GRADIENTS: gradients}


def _states(loop: Loop) -> int:
    """Returns how many tensors every optimiser is known to keep for a parameter."""
    counts = []
    for update in loop.spans[SpanKind.UPDATE]:
        name = found[1] if (found := _OPTIMISER.match(update.name)) else ""
        # With momentum, SGD scales its buffer in place.
        scales = any(op.name.endswith("mul_") for op in starting_in(loop.ops, update))
        counts.append(int(scales) if name == "SGD" else _STATES.get(name, 0))
    return min(counts, default=0)


def _stored_gradients(loop: Loop) -> dict[int, list[tuple[Op, int]]]:
    """Returns the ops that store a gradient, with its bytes, by the number of their pass."""
    passes, found = loop.phases[BACKWARD], defaultdict(list)
    for op in loop.ops:
        if op.name == ACCUMULATE_GRAD and (size := _size_bytes(op)):
            found[bisect_right(passes.ends, op.start)].append((op, size))
    return found


def _size_bytes(op: Op) -> int:
    for it in op.inputs.decode()[:1] if op.inputs else ():
        if isinstance(it.dims, list) and all(type(n) is int and n > 0 for n in it.dims):
            return int(prod(it.dims)) * _ITEM_BYTES.get(str(it.type), 0)
    return 0
