"""The generated kernel for small kernels is exact for a 1-d or 2-d depthwise layer, not dilated."""

from collections.abc import Iterator
from math import prod

from profiler.tuning.kernels.geometry import blocks_of, round_up
from profiler.tuning.kernels.sliding import as_sliding_strips, strip_axes
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Candidate, Priority, generated_rewrite
from profiler.tuning.rewrites.layout import channels_last, contiguous

_MAX_SLIDING_TAPS, _MAX_SLIDING_HEIGHT = 121, 32
_MAX_TAPS_FOR_TWO_STRIPS = 9
_STRIP_HEIGHTS = (1, 2, 4, 7, 8, 14, 16)
_MAX_STRIP_INPUTS = 80  # A thread can hold this many inputs of one column, in up to four lanes.


def _cheapest_height(layer: Layer, is_last: bool, lanes: int) -> int:
    """Returns the height of strip that needs the fewest loads, of those that fit the registers."""
    down, _ = strip_axes(layer, is_last)

    def inputs(rows: int) -> int:
        return (rows - 1) * min(down.stride, down.taps) + down.taps

    heights = [round_up(rows, down.spread) for rows in _STRIP_HEIGHTS]
    most = _MAX_STRIP_INPUTS // max(lanes, 4)
    fitting = [rows for rows in heights if inputs(rows) <= most] or heights[:3]
    return min(fitting, key=lambda n: blocks_of(down.output_size, n) * (n + inputs(n) + down.taps))


def _contiguous_lanes(layer: Layer) -> int:
    """Returns how many strips a thread takes in the contiguous layout."""
    kernel = layer.weight.shape[2:]
    if len(kernel) == 1:
        return 4
    has_strided_loads = not layer.transposed and max(layer.stride) > 1
    return 1 if has_strided_loads or prod(kernel) > _MAX_TAPS_FOR_TWO_STRIPS else 2


def _depthwise_candidates(layer: Layer) -> Iterator[Candidate]:
    kernel = layer.weight.shape[2:]
    if not layer.is_depthwise or len(kernel) > 2:
        return
    if prod(kernel) > _MAX_SLIDING_TAPS or max(kernel) > _MAX_SLIDING_HEIGHT:
        return
    priority = Priority.NEARLY_CERTAIN
    for is_last, lanes in [(True, 2), (True, 4), (False, _contiguous_lanes(layer))]:
        layout, rows = (
            channels_last if is_last else contiguous,
            _cheapest_height(layer, is_last, lanes),
        )
        yield Candidate(((layout,), (depthwise_kernel, layout.name, rows, lanes)), priority)
        priority = Priority.PROMISING


@generated_rewrite(_depthwise_candidates)
def depthwise_kernel(layer: Layer, layout: str, rows: int, lanes: int) -> Layer:
    """Keeps strips of `rows` outputs in registers, `lanes` strips in each thread."""
    return as_sliding_strips(layer, layout == channels_last.name, rows, lanes)
