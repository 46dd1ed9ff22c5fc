"""Which cards can run the kernels, and what the models of their cost know about one."""

from typing import NamedTuple

import torch

from profiler.tuning.kernels.language import HAS_TRITON, triton

_MIN_CAPABILITY = (8, 0)  # Triton does not support older cards.


class Card(NamedTuple):
    """The defaults are an H100's. Triton's interpreter, which has no card, gets those."""

    multiprocessors: int = 132
    shared_bytes: int = 228 * 1024  # Each multiprocessor has this much shared memory.
    has_descriptors: bool = True  # It copies tiles by itself, and multiplies them where they land.


def runs_kernels(device: torch.device) -> bool:
    """Returns whether the kernels can run here. A CPU runs them only in Triton's interpreter."""
    if not HAS_TRITON or device.type != "cuda":
        return HAS_TRITON and bool(triton.knobs.runtime.interpret)
    return bool(torch.version.cuda) and torch.cuda.get_device_capability(device) >= _MIN_CAPABILITY


def card_of(device: torch.device) -> Card:
    """Returns the sizes of this device."""
    if device.type != "cuda":
        return Card()
    properties = torch.cuda.get_device_properties(device)
    sizes = properties.multi_processor_count, properties.shared_memory_per_multiprocessor
    return Card(*sizes, has_descriptors=properties.major in (9, 10))
