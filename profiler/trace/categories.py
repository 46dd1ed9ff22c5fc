"""Renames the categories that torch-tb-profiler misreads. Perfetto takes any name."""

import re

_RENAMED = {
    # It knows launches by their old name alone, and without them gives each op no device time.
    b"cuda_runtime": b"runtime",
    b"cuda_driver": b"runtime",
    # It would count a step's span on the GPU as another step. It skips a name that it lacks.
    b"gpu_user_annotation": b"gpu_annotation",
}
_CATEGORY = re.compile(rb'("cat": ?")(%b)(?=")' % b"|".join(_RENAMED))


def for_tensorboard(text: bytes) -> bytes:
    """Returns a piece of a trace file with its categories renamed."""
    return _CATEGORY.sub(lambda found: found[1] + _RENAMED[found[2]], text)
