"""What the models of the kernels' cost know about a card."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    """The defaults are an H100's. Triton's interpreter, which has no card, gets those."""

    multiprocessors: int = 132
    shared_bytes: int = 228 * 1024  # Each multiprocessor has this much shared memory.


def card_of(device: torch.device) -> Card:
    """Returns the sizes of this device."""
    if device.type != "cuda":
        return Card()
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)
