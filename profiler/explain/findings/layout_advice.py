"""Advice about the memory layout that fits the convolution and the platform."""

from profiler.explain.evidence import Evidence
from profiler.explain.ops.convolution import Convolution


def channels_last(evidence: Evidence, conv: Convolution | None) -> str | None:
    """Returns the words that suggest channels last, or None if the convolution cannot take it."""
    conv = conv or evidence.given
    if conv and (conv.layout == "channels_last" or is_1d(conv)):
        return None
    return channels_last_words(evidence)


def channels_last_words(evidence: Evidence) -> str:
    """Names the layout, with whatever else the platform needs for it."""
    if evidence.on_rocm:
        return "channels last (with PYTORCH_MIOPEN_SUGGEST_NHWC=1)"
    return "channels last"


def is_1d(conv: Convolution) -> bool:
    """Returns whether this is a Conv1d, for which PyTorch has no channels-last format."""
    return len(conv.input or ()) == 3


def alternatives(*options: str | bool | None) -> str:
    """Joins the options that apply with "or"."""
    return ", or ".join(option for option in options if isinstance(option, str))
