"""How do the generated kernels compare with the other rewrites, layer by layer? Needs a GPU.

Run it as `python -m benchmarks.kernels [PART…] [--all]`. Each candidate is checked, and then timed
in a CUDA graph without its conversions. It exits with 1 if a kernel is wrong or a target is missed.
--rehearse runs tiny layers in Triton's interpreter, to try the script itself.
"""

import argparse
import os
import random
import sys
from collections.abc import Iterator
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from profiler.measure.accuracy import tolerance_of
from profiler.tuning.candidates import candidates, step_names
from profiler.tuning.generated import SWITCH, compile_side_by_side, is_generated
from profiler.tuning.layer_check import LayerCheck
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.runtime.capture import capture
from profiler.tuning.runtime.layer import Layer, transform_operands
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.runtime.rewrite import Steps, apply_steps
from profiler.tuning.timing import layer_seconds

COMPILING_LIMIT_S, GRID_SAMPLE = 120, 30


class Case(NamedTuple):
    """A layer that keeps its number of channels, and what follows it."""

    shape: tuple[int, ...]
    kernel: int
    depthwise: bool = True
    bias: bool = True
    activation: str = ""
    stride: int = 1
    least_gain: float = 1


def narrow() -> Iterator[Case]:
    """Yields one link of each chain of conv_add_relu, in float32."""
    for channels, kernel in product((3, 7, 8), (3, 5, 7, 9, 11)):
        yield Case((16, channels, 244, 244), kernel, False, False, "add+relu")


def depthwise() -> Iterator[Case]:
    """Yields depthwise layers of common models, and large kernels, in float16."""
    yield Case((32, 256, 112, 112), 3, least_gain=2.5)
    yield Case((64, 144, 56, 56), 3, activation="silu", least_gain=2.5)
    yield Case((64, 672, 14, 14), 5, activation="silu", least_gain=2.5)
    yield Case((64, 96, 56, 56), 7, least_gain=2.5)
    yield Case((64, 384, 14, 14), 7, least_gain=2.5)
    yield Case((64, 256, 28, 28), 13, bias=False, least_gain=2.5)
    yield Case((64, 128, 56, 56), 31, bias=False, least_gain=20)
    yield Case((64, 384, 256, 31), 31, bias=False, least_gain=20)
    yield Case((32, 768, 1000), 31)


def grid() -> Iterator[Case]:
    """Yields a seeded sample of the depthwise scenario's grid, in float16."""
    axes = (1, 8, 16, 32, 64), (32, 64, 128, 256, 512, 1024), (112, 56, 28, 14, 7), (1, 2), (1, 3)
    for batch, channels, size, stride, kernel in random.Random(0).sample(
        [*product(*axes)], GRID_SAMPLE
    ):
        yield Case((batch, channels, size, size), kernel, bias=False, stride=stride)


def build(case: Case, device: torch.device) -> Layer:
    """Returns the case as tuning sees it."""
    shape = case.shape
    if device.type == "cpu":
        shape = (1, *(min(size, 8) for size in shape[1:]))
    dtype, channels = torch.float16 if case.depthwise else torch.float32, shape[1]
    groups, kind = channels if case.depthwise else 1, nn.Conv1d if len(shape) == 3 else nn.Conv2d
    conv = kind(
        channels, channels, case.kernel, case.stride, case.kernel // 2, 1, groups, case.bias
    ).to(device, dtype)

    def run(x: Tensor) -> Tensor:
        y: Tensor = conv(x)
        if case.activation == "add+relu":
            return (y + x).relu()
        return nn.functional.silu(y) if case.activation == "silu" else y

    x = torch.randn(shape, device=device, dtype=dtype)
    return find_layers(capture(run, [x]).graph)[0].layer


def time_us(layer: Layer, steps: Steps) -> float:
    """Times a candidate, with cuDNN's autotuner where that is quick."""
    rewritten, weight = apply_steps(layer, steps), layer.weight
    shapes = [layer.input_shape, layer.output_shape][: 1 + layer.has_residual]
    values = [torch.randn(shape, device=weight.device, dtype=weight.dtype) for shape in shapes]
    operands = transform_operands(rewritten, values)
    return 1e6 * layer_seconds(lambda: rewritten(*operands), weight.device, weight.size(-1) < 13)


def gain(layer: Layer, show_all: bool) -> float:
    """Prints the best kernel beside its rival, and returns its gain, or 0 if any is wrong.

    A depthwise layer's rival is cuDNN's better layout. A narrow one's is every other rewrite.
    """
    options, check = candidates(layer, None), LayerCheck(layer)
    rivals: list[Steps] = [((channels_last,),), ((contiguous,),)]
    if not layer.is_depthwise:
        rivals = [steps for steps in options if not is_generated(steps)]
    ours = {}
    for steps in filter(is_generated, options):
        error, _ = check.run(apply_steps(layer, steps))
        if not error <= tolerance_of(layer.weight.dtype, tf32=True):
            print(f"{layer}: {step_names(steps)[-1]} is WRONG, by {error:.2g}")
            return 0
        ours[step_names(steps)[-1]] = time_us(layer, steps)
    theirs, best = min(time_us(layer, steps) for steps in rivals), min(ours, key=ours.__getitem__)
    print(f"{layer}: {theirs:.1f} → {ours[best]:.1f} µs, {theirs / ours[best]:.2f}×, {best}")
    if show_all:
        print("    " + "; ".join(f"{name}: {us:.1f}" for name, us in ours.items()), flush=True)
    return theirs / ours[best]


def run_part(cases: list[Case], device: torch.device, show_all: bool) -> bool:
    """Returns whether each case meets its target."""
    layers = [build(case, device) for case in cases]
    generated = (
        apply_steps(layer, steps)
        for layer in layers
        for steps in filter(is_generated, candidates(layer, None))
    )
    compile_side_by_side(generated, COMPILING_LIMIT_S)
    gains = [gain(layer, show_all) for layer in layers]
    print(f"geometric mean {geometric_mean(gains) if all(gains) else 0:.2f}×\n", flush=True)
    return all(found >= case.least_gain for found, case in zip(gains, cases, strict=True))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (depthwise, grid, narrow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--all", action="store_true", help="print every configuration's time")
    parser.add_argument("--rehearse", action="store_true", help="needs TRITON_INTERPRET=1")
    options = parser.parse_args()
    os.environ[SWITCH] = "1"  # A rehearsal needs this.
    where = torch.device("cpu" if options.rehearse else "cuda")
    with torch.no_grad():
        met = [run_part([*parts[name]()], where, options.all) for name in options.parts or parts]
    if options.rehearse:
        print("A rehearsal on the CPU. Its figures say nothing about the targets.")
    else:
        print("Every target is met." if all(met) else "A target is missed.")
        sys.exit(not all(met))
