"""Explains an error that says that memory ran out, while its frames still keep their tensors."""

import linecache
import re
import traceback
from collections import Counter
from itertools import islice
from types import TracebackType

import torch

from profiler.explain.findings import Finding
from profiler.explain.findings.memory import out_of_memory
from profiler.explain.memory.records import ACTIVATIONS, INPUTS, UNCLASSED, adding_up
from profiler.jobs.memory.census import census, storages
from profiler.jobs.memory.holders import largest_holder
from profiler.jobs.users_code import IN_USERS_CODE, distance_from_user, place
from profiler.torch_compat import backward_entry, is_module_call, tree_leaves
from profiler.workload.building import is_out_of_memory

_SIZE = r"([0-9.]+) (bytes|KiB|MiB|GiB)"
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_HOLDS_MUCH = 0.3


def explain_out_of_memory(error: BaseException | None) -> Finding | None:
    """Returns the finding, if the error or one of its causes is that memory ran out."""
    while error and not is_out_of_memory(error):
        error = error.__cause__
    if not (error and error.__traceback__):
        return None
    text, steps = str(error), [*traceback.walk_tb(error.__traceback__)]
    card = re.search(r"\bGPU ([0-9]+) has", text)
    if not card and re.search("CUDA|HIP", text):  # A library ran out, and not torch's allocator.
        return None
    device = torch.device("cuda", int(card[1])) if card else torch.device("cpu")
    frames = [frame for frame, _ in steps]
    calls = [frame.f_locals for frame in frames if is_module_call(frame)]
    parts, known = _parts(device, [[it.get("args"), it.get("kwargs")] for it in calls])
    # Torch's own figure holds even if a framework has freed tensors since.
    total = _bytes(rf"{_SIZE} is allocated by PyTorch", text) or sum(parts.values())
    holder = largest_holder(frames, device, known)
    own = [it for it in steps if distance_from_user(it[0].f_code.co_filename) == IN_USERS_CODE]
    lines = [place(it.f_code.co_filename, n, it.f_code.co_name) for it, n in own]
    return out_of_memory(
        _op(error.__traceback__) + _module([it.get("self") for it in calls]),
        lines[-1] if lines else None,
        _bytes(rf"[Tt]ried to allocate {_SIZE}", text),
        adding_up(parts, total),
        _bytes(rf"{_SIZE} is reserved by PyTorch but", text) or 0,
        holder if holder and holder[1] > _HOLDS_MUCH * total else None,
    )


def _parts(device: torch.device, arguments: list[object]) -> tuple[Counter[str], set[int]]:
    """Returns the live bytes by part, and the addresses of the weights and their state.

    `arguments` are those of the modules that were being called, the outermost first.
    """
    given = storages(
        {INPUTS: tree_leaves(arguments[:1]), ACTIVATIONS: tree_leaves(arguments)}, device
    )
    passed, parts, known = {it.address: it.part for it in given}, Counter[str](), set()
    for it in census(device):
        if it.part in (ACTIVATIONS, UNCLASSED):
            parts[passed.get(it.address, it.part)] += it.size_bytes
        else:
            parts[it.part] += it.size_bytes
            known.add(it.address)
    return parts, known


def _bytes(pattern: str, text: str) -> int | None:
    found = re.search(pattern, text)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


def _op(last: TracebackType) -> str:
    """Names the call that raised, by its source."""
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    if code.co_name == backward_entry()[1]:
        return "The backward pass"
    first, end, start, stop = next(islice(code.co_positions(), last.tb_lasti // 2, None))
    line = linecache.getline(code.co_filename, first or 0).encode()
    text = line[start : stop if first == end else None].decode(errors="replace").strip()
    called = re.fullmatch(r"([\w.]+)\([^()]*\)?", text)
    return f"`{called[1] if called else text[:60]}`" if text else "An op"


def _module(called: list[object]) -> str:
    """Names the innermost of the modules that were being called, by its path in the outermost."""
    if not (called and isinstance(called[0], torch.nn.Module)):
        return ""
    path = next((path for path, it in called[0].named_modules() if it is called[-1]), "")
    kind = type(called[-1]).__name__
    return f" in {path} ({kind})" if path else f" in {kind}"
