"""Names the kernel, or the host time, behind a change."""

from profiler.runs.compare.records import KernelDelta
from profiler.runs.neighbours import kernel_swap
from profiler.runs.records import Case


def kernel_deltas(a: Case, b: Case, band: float) -> list[KernelDelta]:
    """Lists the kernels whose time moved by more than this share, the largest move first."""
    if not (a.kernels and b.kernels):
        return []
    ours, theirs = ({row.name: row.total_us for row in case.kernels} for case in (a, b))
    labels = {row.name: row.label for row in a.kernels + b.kernels}
    deltas = [
        KernelDelta(n, label, ours.get(n, 0), theirs.get(n, 0)) for n, label in labels.items()
    ]
    moved = [d for d in deltas if abs(d.b_us - d.a_us) > band * min(d.a_us, d.b_us)]
    return sorted(moved, key=lambda delta: -abs(delta.b_us - delta.a_us))


def cause_of(a: Case, b: Case, deltas: list[KernelDelta]) -> str | None:
    """Says in a few words what changed, if both sides have kernels."""
    if not (a.kernels and b.kernels and a.median_us and b.median_us):
        return None
    change = b.median_us - a.median_us
    if (
        a.device_time_us
        and b.device_time_us
        and (b.device_time_us - a.device_time_us) / change < 0.5
    ):
        if a.launches == b.launches:
            return "mostly host time"
        return f"mostly host time, with {a.launches:g} → {b.launches:g} kernels"
    swap = kernel_swap(a, b)
    top = next((delta for delta in deltas if (delta.b_us - delta.a_us) * change > 0), None)
    if swap and not (top and top.name not in a.main_kernels | b.main_kernels):
        return " → ".join(swap)
    if not top:
        return "no kernel moved with it"
    before, after = (sum(row.calls for row in c.kernels if row.name == top.name) for c in (a, b))
    if not (before and after):
        return f"{top.label} is {'new' if after else 'gone'}"
    if before != after:
        return f"{top.label}: {before:g} → {after:g} calls"
    return f"{top.label} takes {top.b_us / top.a_us:.2f}×" if top.a_us else top.label
