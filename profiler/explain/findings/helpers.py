"""Findings about the kernels that run around a convolution's maths."""

from collections import Counter

from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding, matters, share
from profiler.explain.findings.layout_advice import channels_last_words, is_1d
from profiler.explain.fusion.groups import unfused_chains
from profiler.explain.kernels.rules import Role

_NARROW_CHANNELS = 32
_FOR_BOTH = "Try {} for both the input and the weights, and measure it"
_AS_2D = (
    "A 1-d convolution has no channels-last format. Try a 2-d one of height 1 in {}, and "
    "measure it."
)


def layout_transposes(evidence: Evidence) -> Finding | None:
    """The library converts tensors to the layout that its kernel wants, and back."""
    if not evidence.trace.uses_device:
        return _onednn_reorders(evidence)
    cost = _role_time(evidence, Role.LAYOUT_CHANGE)
    if not matters(evidence, cost, 0.1):
        return None
    helped = [row for row in evidence.convs if row.helper_us]
    worst = max(helped, key=lambda row: row.helper_us or 0, default=evidence.given)
    shapes = [row.input for row in evidence.convs if row.input]
    if worst and worst.layout == "channels_last":
        remedy = "the contiguous layout" if evidence.flag("benchmark") else "cudnn.benchmark"
        advice = f"It runs in channels last already. Try {remedy}, or another dtype."
    elif worst and is_1d(worst):
        advice = _AS_2D.format(channels_last_words(evidence))
    else:
        advice = f"{_FOR_BOTH.format(channels_last_words(evidence))}: "
        advice += (
            "with so few channels it can get a slower kernel, unless cudnn.benchmark is on."
            if shapes
            and max(shape[1] for shape in shapes) < _NARROW_CHANNELS
            and not evidence.flag("benchmark")
            else "narrow layers can get a slower kernel that way."
        )
    message = f"{share(evidence, cost)} changes layout around the convolutions."
    return Finding("layout_transposes", message, cost, advice)


def _onednn_reorders(evidence: Evidence) -> Finding | None:
    cost = sum(p.total_us for p in evidence.primitives if p.name == "reorder")
    total = sum(p.total_us for p in evidence.primitives)
    if not matters(evidence, cost, 0.1):
        return None
    worst = evidence.convs[0] if evidence.convs else None
    if worst and is_1d(worst):
        advice = _AS_2D.format("channels last")
    elif worst and worst.layout == "channels_last":
        advice = (
            "It runs in channels last already. The weights are reordered on every call: for "
            "inference, a frozen TorchScript module reorders them once."
        )
    else:
        advice = f"{_FOR_BOTH.format('channels last')}."
    return Finding(
        "layout_transposes",
        f"{cost / total:.0%} of oneDNN's CPU time reorders tensors to and from its own formats.",
        cost,
        advice,
    )


def channel_padding(evidence: Evidence) -> Finding | None:
    """cuDNN copies tensors to a channel count that suits the tensor cores."""
    cost = _role_time(evidence, Role.PADDING)
    if not matters(evidence, cost):
        return None
    return Finding(
        "channel_padding",
        f"{share(evidence, cost)} pads channels for the tensor cores, on every call.",
        cost,
        "Pad the input and output channels once, to a multiple of 8 (4 for TF32), and measure it.",
    )


def separate_bias(evidence: Evidence) -> Finding | None:
    """PyTorch adds a convolution's bias with a kernel of its own."""
    cost = evidence.micros(
        sum(
            event.duration
            for call in evidence.calls
            if call.conv.pass_ == "forward"
            for event in call.events
            if event.op and event.op.name in ("aten::add_", "aten::add")
        )
    )
    if not matters(evidence, cost):
        return None
    return Finding(
        "separate_bias",
        f"{share(evidence, cost)} adds the bias, in a second pass over the output.",
        cost,
        "Use bias=False if a batch norm follows. If an activation follows, torch.compile can "
        "fuse the bias into it.",
    )


def not_fused(evidence: Evidence) -> Finding | None:
    """The add and the activation after a convolution each make their own pass over its output."""
    chains = unfused_chains(evidence)
    cost = evidence.micros(sum(chain.duration for chain in chains))
    if not matters(evidence, cost):
        return None
    [(names, _)] = Counter(tuple(chain.names) for chain in chains).most_common(1)
    message = f"{share(evidence, cost)} runs {' and '.join(names)} apart from the convolution."
    if not evidence.trace.uses_device:
        advice = "Try torch.compile, and measure it."
    elif len(names) > 1 and any(name.endswith("_") for name in names):
        advice = "TorchScript's fuser does not take in-place ops: write them out of place, or "
        advice += "use torch.compile."
    else:
        advice = "Try torch.compile or, for inference, a frozen TorchScript module."
    if evidence.trace.uses_device:
        if any(chain.call and chain.call.conv.layout == "channels_last" for chain in chains):
            advice += " Freezing fuses into cuDNN only with contiguous weights."
        advice += " Measure it: cuDNN's own fused op can be slower."
    return Finding("not_fused", message, cost, advice)


def _role_time(evidence: Evidence, role: Role) -> float:
    return sum(row.total_us for row in evidence.kernels if row.role == role)
