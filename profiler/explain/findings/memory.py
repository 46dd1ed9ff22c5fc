"""Findings about memory. Each has its bytes in place of a time."""

from collections import Counter
from collections.abc import Mapping, Sequence

from profiler import units
from profiler.explain.attribution.owners import op_owners
from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding
from profiler.explain.memory.ledger import Ledger, called_op
from profiler.explain.memory.records import ACTIVATIONS, STATE, UNCLASSED, parts_text
from profiler.explain.memory.usage import Usage, ops_of
from profiler.trace.events import Allocation, Holder

_MIN_GROWTH_BYTES = 16_000  # A scalar that is kept from each step takes 512 bytes on a GPU.
_MIN_WORKSPACE_BYTES, _MIN_WORKSPACE_SHARE = 64_000_000, 0.2
_MIN_UNUSED_BYTES, _MIN_RESERVED_FACTOR = 1_000_000_000, 2
_FOR_A_PART = {
    ACTIVATIONS: "Try a smaller batch, autocast, or torch.utils.checkpoint. For inference, use "
    "torch.no_grad().",
    STATE: "Try an optimiser with less state, or shard it over several cards.",
}


def find_memory_causes(evidence: Evidence) -> list[Finding]:
    """Runs the checks of memory, if the trace has any."""
    if not (usage := evidence.usage):
        return []
    found = [_failed_allocation(usage.ledger), workspace_peak(usage)]
    if evidence.is_loop:  # A measured call shares its process's cache with other work.
        found += [memory_growth(usage), reserved_memory(usage)]
    return [*filter(None, found)]


def memory_growth(usage: Usage) -> Finding | None:
    """More memory is held after each step."""
    if (rate := round(usage.growth_bytes_per_step or 0)) < _MIN_GROWTH_BYTES:
        return None
    ledger = usage.ledger
    holder = ledger.facts.holder if ledger.facts else None
    where = (holder and holder.where) or _line(ledger, usage.kept)
    message = f"Each step leaves {units.size(rate)} more allocated on {ledger.device}."
    if holder:
        message += f" {_holding(holder, 'more from each step')}"
    if usage.kept:
        line = f", at {where}" if where and not (holder and holder.where) else ""
        message += f" Most of it is allocated by {_maker(ledger, usage.kept)}{line}."
    if not (ledger.has_totals or ledger.facts):
        message += " A CPU's trace lacks the releases of older tensors, which could make up for it."
    return Finding("memory_growth", message, None, _letting_go(holder), True, where, rate)


def workspace_peak(usage: Usage) -> Finding | None:
    """A convolution's workspace and layout copies set the peak."""
    ledger, saved = usage.ledger, usage.peak_bytes - usage.without_workspace_bytes
    if saved < max(_MIN_WORKSPACE_BYTES, _MIN_WORKSPACE_SHARE * usage.peak_bytes):
        return None
    if not (alive := [it for it in usage.alive if it in ledger.workspaces]):
        return None
    conv, where = ledger.workspaces[alive[0]].conv, _line(ledger, alive)
    message = (
        f"At the peak of {units.size(usage.peak_bytes)}, {_maker(ledger, alive)} holds "
        f"{units.size(sum(it.size_bytes for it in alive))} of workspace and layout copies"
        f"{f' for {conv.shapes}' if conv.shapes else ''}{f', at {where}' if where else ''}. With "
        f"no workspaces the peak would be {units.size(usage.without_workspace_bytes)}."
    )
    layout = "" if conv.layout == "channels_last" else "channels last, which needs no copies, or "
    advice = f"Try {layout}calling that layer on parts of the batch."
    return Finding("workspace_peak", message, None, advice, False, where, saved)


def reserved_memory(usage: Usage) -> Finding | None:
    """The caching allocator holds far more of the card than the tensors ever need."""
    ledger, reserved, peak = usage.ledger, usage.reserved_bytes or 0, usage.peak_bytes
    # A CUDA graph's pool counts as reserved alone, though each replay uses it.
    if not ledger.has_totals or any(it.replays_graph for it in ledger.trace.launches):
        return None
    if reserved < max(_MIN_RESERVED_FACTOR * peak, peak + _MIN_UNUSED_BYTES):
        return None
    first = next(it for it in ledger.events if it.reserved_bytes == reserved)
    grew = [] if first is ledger.events[0] else [first]
    where = _line(ledger, grew)
    message = (
        f"Torch has reserved {units.size(reserved)}, and allocates at most {units.size(peak)}."
    )
    if grew:
        message += f" It last grew for {_maker(ledger, grew)}{f', at {where}' if where else ''}."
    advice = (
        "This matters if the card is shared or nearly full. Set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, above all if sizes vary. If an earlier "
        "phase needed it, call torch.cuda.empty_cache() after that."
    )
    return Finding("reserved_memory", message, None, advice, False, where, reserved - peak)


def out_of_memory(
    maker: str,
    where: str | None,
    size_bytes: int | None,
    parts: Mapping[str, int],
    unused_bytes: int = 0,
    holder: tuple[Holder, int] | None = None,
) -> Finding:
    """Returns the finding about an allocation that failed.

    `maker` names the op that asked for it. `holder` is a variable that keeps much of the memory,
    with its bytes.
    """
    asked = f"asked for {units.size(size_bytes)}" if size_bytes else "found no room"
    message = f"{maker} {asked}{f', at {where}' if where else ''}."
    if total := sum(parts.values()):
        message += f" Tensors held {units.size(total)}: {parts_text(parts)}."
    if holder:
        message += f" {_holding(holder[0], units.size(holder[1]))}"
    largest = max(parts, key=parts.__getitem__, default=UNCLASSED)
    if holder:
        advice = _letting_go(holder[0])
    elif size_bytes and unused_bytes > size_bytes:
        message += (
            f" Another {units.size(unused_bytes)} was reserved, in pieces that were too small."
        )
        advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    elif (size_bytes or 0) <= total and largest in _FOR_A_PART:
        advice = _FOR_A_PART[largest]
    else:
        advice = "Try smaller sizes, or a 16-bit dtype."
    return Finding("out_of_memory", message, None, advice, False, where, size_bytes)


def _failed_allocation(ledger: Ledger) -> Finding | None:
    """Reports the last failed allocation, unless a later one shows that the program recovered."""
    if not ledger.failures or (ledger.made and ledger.made[-1].start > ledger.failures[-1].start):
        return None
    last = ledger.failures[-1]
    unused = max((last.reserved_bytes or 0) - (last.total_bytes or 0), 0)
    maker, where = _maker(ledger, [last]), _line(ledger, [last])
    return out_of_memory(maker, where, max(last.size_bytes, 0), ledger.parts_at(last.start), unused)


def _holding(holder: Holder, amount: str) -> str:
    graph = ", with the autograd graphs" if holder.keeps_graph else ""
    return f"`{holder.name}` keeps {amount}{graph}{f', at {holder.where}' if holder.where else ''}."


def _letting_go(holder: Holder | None) -> str:
    if holder and not holder.keeps_graph:
        return "Keep only the latest, or only numbers from .item(), or write the tensors to disk."
    return "Keep .item() or .detach() of a result, since a tensor keeps its whole autograd graph."


def _line(ledger: Ledger, allocations: Sequence[Allocation]) -> str | None:
    largest = max((it.size_bytes for it in allocations), default=0)
    return ledger.loop.users_line(ops_of([it for it in allocations if 2 * it.size_bytes > largest]))


def _maker(ledger: Ledger, allocations: Sequence[Allocation]) -> str:
    """Names the op and the module that allocated most of these."""
    modules, sizes = op_owners(ledger.trace, None, 1), Counter[str]()
    for each in allocations:
        op, module = called_op(each.op), modules.get(each.op)
        name = op.name if op else "code outside any op"
        sizes[f"{name} in {module[0]}" if module else name] += each.size_bytes
    return sizes.most_common(1)[0][0]
