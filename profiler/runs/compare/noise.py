"""Works out how far apart two medians can be by chance, or because of a busy neighbour."""

from math import exp, inf, log, sqrt
from statistics import fmean, median, variance

from profiler.runs.records import BUSY_WAIT_SHARE, Case

# How much slower the host can be in one process than in another, for the same code.
_HOST_DRIFT = 0.6
# Student's t for a two-sided 99% interval, by degrees of freedom.
_T_99 = {2: 9.92, 3: 5.84, 4: 4.6, 5: 4.03, 6: 3.71, 7: 3.5, 8: 3.36, 12: 3.05, 20: 2.85, 60: 2.66}
# A run's processes follow each other closely, so they miss a machine's slower changes of speed.
# Those are taken to add this many times the processes' variance to a difference between two runs.
_DRIFT_VARIANCE = 0.6
# A neighbour costs more than the time that it takes, since it also empties the caches.
_WAIT_COST = 1.5
_MAX_LOG_NOISE = 50  # Beyond this, `exp` could overflow.


def repeated(case: Case) -> bool:
    """Returns whether the case was timed in several processes."""
    return len(case.process_medians_us) > 1


def noise_between(a: Case, b: Case) -> float | None:
    """Returns the largest change that chance explains, as a share of the faster time."""
    if repeated(a) and repeated(b):
        mean_iqr = fmean((case.iqr_us or 0) / (case.median_us or 1) for case in (a, b))
        return max(mean_iqr, _between_processes(a, b))
    within = _within_processes(a, b)
    return max(within or 0, _between_processes(a, b)) if repeated(a) or repeated(b) else within


def neighbour_factor(case: Case) -> float:
    """Returns how many times slower a busy neighbour may have made the case. It is 1 for none."""
    if case.gpu_shared:
        return inf
    waited = median(case.cpu_wait_shares or [0])
    if waited < BUSY_WAIT_SHARE or not case.depends_on_host:
        return 1
    return 1 / (1 - _WAIT_COST * waited) if _WAIT_COST * waited < 1 else inf


def _between_processes(a: Case, b: Case) -> float:
    """Applies Student's test to the logarithms of the processes' medians."""
    assert a.median_us and b.median_us
    sides = [[*map(log, c.process_medians_us or [c.median_us or 1])] for c in (a, b)]
    known = [side for side in sides if len(side) > 1]
    freedom = sum(len(side) - 1 for side in known)
    pooled = sum(variance(side) * (len(side) - 1) for side in known) / freedom
    if len(known) == 1:  # A side with one process is taken to vary as the other does.
        freedom *= 2
    t = _T_99[max(each for each in _T_99 if each <= freedom)]
    margin = t * sqrt(pooled * (sum(1 / len(side) for side in sides) + _DRIFT_VARIANCE))
    # A real change moves the mean and the fastest process too. What the medians differ by beyond
    # either of those is noise.
    agreed = min(abs(statistic(sides[1]) - statistic(sides[0])) for statistic in (fmean, min))
    excess = max(abs(log(b.median_us / a.median_us)) - agreed, 0)
    return exp(min(margin + excess, _MAX_LOG_NOISE)) - 1


def _within_processes(a: Case, b: Case) -> float | None:
    """Adds the two IQRs, and what a slower host could add where it is close to being the limit."""
    fast, slow = sorted((a, b), key=lambda case: case.median_us or 0)
    assert fast.median_us and slow.median_us
    parts = [case.iqr_us for case in (a, b) if case.iqr_us is not None]
    if fast.host_us and fast.device_time_us and slow.device_time_us and a.launches == b.launches:
        more_idle = (slow.median_us - slow.device_time_us) - (fast.median_us - fast.device_time_us)
        reach = min(fast.host_us, fast.median_us) * (1 + _HOST_DRIFT) - fast.median_us
        if (drift := min(more_idle, reach)) > 0:
            parts.append(drift)
    return sum(parts) / fast.median_us if parts else None
