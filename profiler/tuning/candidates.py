"""Which combinations of rewrites are worth a try on a layer, the likeliest first."""

from collections.abc import Collection, Iterable, Sequence
from itertools import product
from math import prod, sqrt

from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.bias import bias_as_channel
from profiler.tuning.rewrites.fft import fft
from profiler.tuning.rewrites.folding import fold_height, fold_width
from profiler.tuning.rewrites.fused import cudnn_fused
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.rewrites.matmul import matmul
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.rewrites.precision import lower_precision
from profiler.tuning.runtime.layer import Layer, NotExact, Step, rewritten

Steps = tuple[Step, ...]

_LEAST_FFT_TAPS, _HUGE_KERNEL_TAPS = 25, 150
_LARGEST_SPECTRUM = 1 << 27  # elements of the kernel's
_NARROW = 32  # channels; more fill a tensor core's tile already
_WIDEST_TILE, _WIDEST_FOLDED = 128, 256
_WIDTH_FOLDS, _HEIGHT_FOLDS = 4, 5
_WIDENING = 4  # times the input's channels; then a copy of the input is cheap beside the bias
_VECTOR_BYTES = 16  # the fast kernels load this much of a pixel at a time


def candidates(original: Layer, allow: str | None) -> list[Steps]:
    """A short budget may end at the first: a patch's or a huge kernel's own, else channels last."""
    first: Steps = ((fold_batch_norm,),) * bool(original.norm)
    if allow and _fits(rewritten(original, first), [(lower_precision, allow)]):
        first += ((lower_precision, allow),)
    layer = rewritten(original, first)
    taps = prod(layer.weight.shape[2:])
    vector = max(_VECTOR_BYTES // layer.weight.element_size(), 4)
    last: Steps = ((channels_last,),)

    found = [_fused(layer, last)]
    if taps > 1 and all(map(int.__le__, layer.weight.shape[2:], layer.stride)):
        found.insert(0, ((matmul,),))
    if taps == 1:
        found.append((*last, (matmul,)))
    spectrum = prod(layer.weight.shape[:2]) * prod(layer.input[2:])
    if taps >= _LEAST_FFT_TAPS and spectrum <= _LARGEST_SPECTRUM and max(layer.stride) == 1:
        found.insert(0 if taps >= _HUGE_KERNEL_TAPS else len(found), ((fft,),))
    if layer.output[1] >= _WIDENING * layer.input[1] and not _fits(layer, [(cudnn_fused,)]):
        found += [
            ((bias_as_channel,), *padding, layout)
            for padding in ([], [(pad_channels, vector)])
            for layout in ((channels_last,), (contiguous,))
        ]
    found += [_fused(layer, steps) for steps in _folds(layer, vector)]
    found += [_fused(layer, ((pad_channels, vector), *last)), last]
    found += [_fused(layer, ((contiguous,),)), ((contiguous,),)]
    if _hangs_in_channels_last(layer):
        found = [steps for steps in found if (channels_last,) not in steps]
    return [first + steps for steps in dict.fromkeys(found) if _fits(layer, steps)]


def without_fusion(steps: Steps) -> Steps:
    """cuDNN's fused op has fewer kernels to choose from, so it can lose to its parts."""
    return tuple(step for step in steps if step[0] is not cudnn_fused)


def uses(steps: Steps, rewrites: Collection[object]) -> bool:
    return any(step[0] in rewrites for step in steps)


def convolves(steps: Steps) -> bool:
    return not uses(steps, {fft, matmul})


def spelled(steps: Iterable[Step]) -> list[str]:
    return [" ".join([step.__name__, *map(str, args)]) for step, *args in steps]


def _fits(layer: Layer, steps: Sequence[Step]) -> bool:
    try:
        rewritten(layer, steps)
    except NotExact:
        return False
    return True


def _hangs_in_channels_last(layer: Layer) -> bool:
    """oneDNN never finishes generating such a kernel (torch 2.13, bfloat16, AVX-512)."""
    weight = layer.weight
    narrow_depthwise = 1 < layer.groups == layer.input[1] <= 16
    return weight.is_cpu and weight.itemsize == 2 and narrow_depthwise and weight.size(-1) >= 15


def _fused(layer: Layer, steps: Steps) -> Steps:
    return (*steps, (cudnn_fused,)) if _fits(layer, [*steps, (cudnn_fused,)]) else steps


def _folds(layer: Layer, vector: int) -> list[Steps]:
    """The folds that promise the least work, each with or without padding."""
    if min(layer.input[1], layer.output[1]) > _NARROW or layer.groups > 1 or layer.transposed:
        return []
    work: dict[Steps, float] = {}
    paddings: list[Steps] = [(), ((pad_channels, vector),)]
    for padding, width, height in product(paddings, range(2, 17), range(1, 6)):
        if layer.output[-1] % width or layer.input[1] * width * height > _WIDEST_FOLDED:
            continue
        if height > width or layer.output[-2] % height:
            continue
        steps = (*padding, (channels_last,), (fold_width, width))
        steps += ((fold_height, height),) * (height > 1)
        try:
            folded = rewritten(layer, steps)
        except NotExact:
            continue
        outputs, inputs = folded.weight.shape[:2]
        if not (inputs % vector or outputs % vector) and max(inputs, outputs / 2) <= _WIDEST_FOLDED:
            # Kernels work in tiles of 16 channels, and reuse the input more with more outputs.
            tiles = -(-inputs // 16) * -(-outputs // 16)
            products = tiles * prod(folded.weight.shape[2:]) * prod(folded.output[2:])
            work[steps] = products / sqrt(min(outputs, _WIDEST_TILE))
    ranked = sorted(work, key=work.__getitem__)
    tall = [steps for steps in ranked if steps[-1][0] is fold_height]
    return [steps for steps in ranked if steps not in tall][:_WIDTH_FOLDS] + tall[:_HEIGHT_FOLDS]
