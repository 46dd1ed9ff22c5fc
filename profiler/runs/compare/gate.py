"""Judges one pair of cases: whether the time changed, whether that is known, and if it fails."""

from profiler.runs.compare.causes import cause_of, kernel_deltas
from profiler.runs.compare.noise import neighbour_factor, noise_between, repeated
from profiler.runs.compare.records import Gate, Pair
from profiler.runs.compare.work import more_work
from profiler.runs.records import Case
from profiler.runs.relations import unequal

# The least change that earns a verdict.
_MIN_CHANGE, _MIN_CHANGE_WITHOUT_SPREAD = 0.02, 0.05
_DEFAULT_LIMIT = 0.05  # With no gate, "same" should rule out a slowdown of this much.
# Failing a gate takes the whole noise. Ruling a slowdown out takes this share, or about 85% odds.
_SHARE_TO_RULE_OUT = 1 / 3


def judge(a: Case, b: Case, gate: Gate) -> Pair:
    """Compares B with A."""
    assert a.median_us and b.median_us
    limit = None if gate.fail_above is None else gate.fail_above / 100
    ratio, noise = b.median_us / a.median_us, noise_between(a, b)
    least = _MIN_CHANGE_WITHOUT_SPREAD if a.iqr_us is b.iqr_us is None else _MIN_CHANGE
    band = max(noise or 0, least if limit is None else min(least, limit))
    matters, work = _DEFAULT_LIMIT if limit is None else limit, more_work(a, b)
    is_explained = min(ratio, work.factor) - 1 > max(matters, _MIN_CHANGE)
    moved = is_explained or max(ratio, 1 / ratio) - 1 > band
    doubt = None if is_explained else _doubt(a, b, ratio, band, matters, noise or 0)
    is_too_slow = limit is not None and (is_explained or ratio - 1 > max(limit, noise or 0))
    kernels = kernel_deltas(a, b, min(band, matters) if is_explained else band)
    pair = Pair(
        params=a.params,
        variant=a.variant,
        a_us=a.median_us,
        b_us=b.median_us,
        ratio=ratio,
        noise=noise,
        verdict="same" if not moved else "slower" if ratio > 1 else "faster",
        fails=gate.strict if doubt else is_too_slow,
        cause=cause_of(a, b, kernels) if moved and not doubt else None,
        kernels=kernels,
        unequal_work=unequal(a.flops, b.flops),
        conclusive=not doubt,
        doubt=doubt,
        a_warnings=a.warnings,
        b_warnings=b.warnings,
        more_work=work.text if is_explained else None,
        a_peak_bytes=a.peak_bytes,
        b_peak_bytes=b.peak_bytes,
    )
    if gate.fail_memory_above is not None and pair.memory_ratio:
        pair.fails_memory = 100 * (pair.memory_ratio - 1) > gate.fail_memory_above
    return pair


def _doubt(a: Case, b: Case, ratio: float, band: float, limit: float, noise: float) -> str | None:
    """Returns why the figures do not settle whether B is slower, if they do not."""
    a_factor, b_factor = neighbour_factor(a), neighbour_factor(b)
    if ratio > 1 + band:
        explained = b_factor > 1 and ratio / b_factor <= 1 + max(band, limit)
        return "other work was running beside B" if explained else None
    if a_factor > 1 and ratio * a_factor > 1 + limit:
        return "other work was running beside A"
    may_be_slower = ratio * (1 + _SHARE_TO_RULE_OUT * noise) > 1 + max(limit, _MIN_CHANGE)
    if may_be_slower and (repeated(a) or repeated(b)):
        return "its time varies too much between processes"
    return None
