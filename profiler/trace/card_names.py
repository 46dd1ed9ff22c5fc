"""Gives a model name to an AMD card that ROCm names only by its PCI device id."""

import re

from msgspec.structs import replace

from profiler.trace.events import Card

# The ids are those of libdrm's amdgpu.ids.
_MODELS = {
    "738c": "MI100",
    "7408": "MI250X",
    "740c": "MI250X / MI250",
    "740f": "MI210",
    "74a0": "MI300A",
    "74a1": "MI300X",
    "74a2": "MI308X",
    "74a5": "MI325X",
    "74a9": "MI300X HF",
    "74b5": "MI300X VF",
    "74b6": "MI308X",
    "74bd": "MI300X HF",
    "75a0": "MI350X",
    "75a3": "MI355X",
}


def with_model_name(card: Card) -> Card:
    """Replaces a name such as "Device 74a1" or "0x74a1". Any other card is returned as it is."""
    found = re.search(r"\b(?:0x)?([0-9a-f]{4})$", card.name.strip().lower())
    model = _MODELS.get(found[1]) if found else None
    return replace(card, name=f"AMD Instinct {model}") if model else card
