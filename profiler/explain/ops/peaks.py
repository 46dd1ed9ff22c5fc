"""Datasheet peaks of common cards, without sparsity. docs/traces.md lists the sources."""

import re
from typing import NamedTuple

from profiler.trace.events import Card


class Peaks(NamedTuple):
    """A card's peak memory bandwidth and arithmetic rate, if they are known."""

    gbps: float | None = None
    tflops: float | None = None


class _Sheet(NamedTuple):
    name: str
    multiprocessors: int  # A MIG slice has fewer, and the card's peaks do not apply to it.
    gbps: float
    float32: float
    tf32: float | None
    float16: float
    bfloat16: float | None


_SHEETS = [
    _Sheet(r"V100-(SXM2|DGXS)-\d+GB", 80, 900, 15.7, None, 125, None),
    _Sheet(r"V100-PCIE-\d+GB", 80, 900, 14, None, 112, None),
    _Sheet(r"T4", 40, 320, 8.1, None, 65, None),
    _Sheet(r"A10", 72, 600, 31.2, 62.5, 125, 125),
    _Sheet(r"A100-(SXM4|PCIE)-40GB", 108, 1555, 19.5, 156, 312, 312),
    _Sheet(r"A100 80GB PCIe", 108, 1935, 19.5, 156, 312, 312),
    _Sheet(r"A100-SXM4-80GB", 108, 2039, 19.5, 156, 312, 312),
    _Sheet(r"L4", 58, 300, 30.3, 60, 121, 121),
    _Sheet(r"L40S", 142, 864, 91.6, 183, 362, 362),
    _Sheet(r"H100 PCIe", 114, 2000, 51.2, 378, 756, 756),
    _Sheet(r"H100 80GB HBM3", 132, 3350, 66.9, 494.7, 989.4, 989.4),
    _Sheet(r"H200", 132, 4800, 66.9, 494.7, 989.4, 989.4),
    _Sheet(r"MI300X( VF| OAM)?", 304, 5300, 163.4, 653.7, 1307.4, 1307.4),
]


def card_peaks(card: Card | None, dtype: str | None, tf32: bool) -> Peaks:
    """Returns the card's peaks in this dtype. With `tf32`, float32 gets the TF32 peak."""
    for sheet in _SHEETS:
        if (
            card
            and re.fullmatch(rf"(NVIDIA |Tesla |AMD Instinct )?{sheet.name}", card.name)
            and card.num_sms in (None, sheet.multiprocessors)
        ):
            rates = {
                "float32": (tf32 and sheet.tf32) or sheet.float32,
                "float16": sheet.float16,
                "bfloat16": sheet.bfloat16,
            }
            return Peaks(sheet.gbps, rates.get(dtype or ""))
    return Peaks()


def is_amd(card: Card | None) -> bool:
    """Returns whether the card runs ROCm."""
    return bool(card and re.search("AMD|Radeon|Instinct", card.name))


def has_tensor_cores(card: Card | None, dtype: str | None) -> bool:
    """Returns whether this is an NVIDIA card that has tensor cores for the dtype."""
    since = {"float16": 7, "bfloat16": 8, "float32": 8}.get(dtype or "")
    if not (card and since) or is_amd(card) or re.search("GTX|MX ?[45]|\\bT\\d{3,4}\\b", card.name):
        return False
    return (card.compute_major or 0) >= since
