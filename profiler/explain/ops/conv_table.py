"""The conv table has one row for each distinct convolution and pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import asdict

from profiler.explain.attribution.conv_calls import ConvCall
from profiler.explain.kernels.names import decode_kernel
from profiler.explain.kernels.rules import FFT, GEMM, MATHS_ROLES, WINOGRAD, Role
from profiler.explain.ops.convolution import Convolution
from profiler.explain.ops.layer_command import Flags, layer_command
from profiler.explain.ops.peaks import Peaks, is_amd
from profiler.explain.tables import per_call
from profiler.trace.events import Card, Trace


class ConvRow(Convolution, frozen=True, kw_only=True):
    """One row of the conv table. Times, `flops` and `least_bytes` are sums over all calls."""

    calls: int | float
    total_us: float
    flops: int | float | None
    least_bytes: int | float | None
    maths_us: float | None = None
    helper_us: float | None = None
    unknown_us: float | None = None
    algorithm: str | None = None
    tensor_cores: bool | None = None
    main_kernel: str | None = None
    tflops: float | None = None
    gbps: float | None = None
    roofline_share: float | None = None
    peak_gbps: float | None = None
    peak_tflops: float | None = None
    bound: str | None = None  # The limit that sets the roofline is "memory" or "compute".
    command: str | None = None  # This `layer` command reproduces the row.
    cached: bool = False  # It passes the roofline because the cache served part of its bytes.
    workspace_bytes: int | None = None  # This is the most that any one call needed.


def conv_rows(
    trace: Trace, calls: Iterable[ConvCall], peaks: Peaks, flags: Flags, repeats: int
) -> list[ConvRow]:
    """Groups the calls into rows, the costliest first. `peaks` overrides the card's own."""
    groups: dict[tuple[Convolution, Card | None, object], list[ConvCall]] = defaultdict(list)
    # Cards of one model share their rows.
    models = {card.name: card for card in trace.cards.values()}
    for call in calls:
        # A call whose kernels are missing is taken to have run beside the others.
        events = call.events or trace.events
        card = trace.cards.get(events[0].device) if events else None
        # With no shapes, the kernels are all that tells two convolutions apart.
        kernels = None if call.conv.input else frozenset(event.name for event in call.events)
        groups[call.conv, card and models[card.name], kernels].append(call)
    # The flag alone proves nothing: the card, ROCm or NVIDIA_TF32_OVERRIDE may rule TF32 out.
    names = {event.name for event in trace.events}
    tf32 = bool(flags["tf32"]) and any(decode_kernel(name).dtype == "tf32" for name in names)
    rows = [
        _row(group, card, peaks, flags, tf32, repeats, trace.uses_device)
        for (_, card, _), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.total_us)


def _row(
    calls: list[ConvCall],
    card: Card | None,
    peaks: Peaks,
    flags: Flags,
    tf32_works: bool,
    repeats: int,
    on_device: bool,
) -> ConvRow:
    conv = calls[0].conv
    flops, moved = conv.flops_per_call(), conv.least_bytes_per_call()
    times: Counter[str] = Counter()
    whole = []  # Only calls whose kernels are all in the trace count towards a rate.
    for call in calls:
        for event in call.events:
            times[event.name] += event.duration
        if not on_device:
            whole.append(call.op.end - call.op.start)
        elif not call.lost_kernels and any(
            e.duration and _may_compute(e.name) for e in call.events
        ):
            whole.append(sum(event.duration for event in call.events))
    each = sum(whole) / len(whole) if whole else 0

    infos = {name: decode_kernel(name) for name, _ in times.most_common()}
    maths = [name for name, info in infos.items() if info.role in MATHS_ROLES]
    main = next((name for name in maths if infos[name].role is not Role.TRANSFORM), None)
    maths_time = sum(times[name] for name in maths)
    unknown_time = sum(times[name] for name, info in infos.items() if info.role is None)

    ran_tf32 = any(info.dtype == "tf32" for info in infos.values())
    # A kernel whose name does not rule tensor cores out may have used them.
    unsure = flags["tf32"] and not is_amd(card) and not (main and infos[main].tensor_cores is False)
    roofline = peaks.roofline(card, conv.dtype, bool(ran_tf32 or tf32_works or unsure))
    floor, algorithm = roofline.floor(flops, moved, each), _algorithm(maths)
    if floor and floor.share > 1 and not floor.cached and saves_arithmetic(algorithm):
        floor = None

    def micros(nanoseconds: int) -> float | None:
        return nanoseconds / 1e3 / repeats if on_device else None

    workspaces = [call.workspace_bytes or 0 for call in calls if call.allocations]
    return ConvRow(
        **asdict(conv),
        calls=per_call(len(calls), repeats),
        total_us=(times.total() if on_device else sum(whole)) / 1e3 / repeats,
        flops=None if flops is None else per_call(flops * len(calls), repeats),
        least_bytes=None if moved is None else per_call(moved * len(calls), repeats),
        maths_us=micros(maths_time),
        helper_us=micros(times.total() - maths_time - unknown_time),
        unknown_us=micros(unknown_time),
        algorithm=algorithm,
        tensor_cores=infos[main].tensor_cores if main else None,
        main_kernel=main,
        tflops=flops / each / 1e3 if flops and each else None,
        gbps=moved / each if moved and each else None,
        roofline_share=floor.share if floor else None,
        peak_gbps=roofline.gbps,
        peak_tflops=roofline.tflops,
        bound=floor.bound if floor else None,
        cached=bool(floor and floor.cached),
        command=layer_command(conv, flags, on_device),
        workspace_bytes=max(workspaces, default=None),
    )


def saves_arithmetic(algorithm: str | None) -> bool:
    """Returns whether it multiplies less than the direct method, whose limit it can thus beat."""
    return not {FFT, WINOGRAD}.isdisjoint((algorithm or "").split(", "))


def _may_compute(name: str) -> bool:
    role = decode_kernel(name).role
    return role is None or role in MATHS_ROLES


def _algorithm(maths: list[str]) -> str | None:
    """Names the algorithms that ran, without the plain GEMM that FFT and Winograd call inside."""
    found = dict.fromkeys(filter(None, (decode_kernel(name).algorithm for name in maths)))
    if FFT in found or WINOGRAD in found:
        found.pop(GEMM, None)
    return ", ".join(found) or None
