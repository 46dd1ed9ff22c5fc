"""One float32 convolution under each cuDNN algorithm, beside the autotuner's pick (eager)."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Literal

import torch
from _cudnn_algorithms import ALGORITHMS, Forced, Geometry

from profiler import Scenario, Variant, Workload

torch.backends.cudnn.benchmark = True


@dataclass
class Params:
    """Any 2-d convolution, and which of its three passes to compute."""

    batch: int = 29
    in_channels: int = 14
    out_channels: int = 13
    height: int = 48
    width: int = 18
    kernel_h: int = 15
    kernel_w: int = 9
    stride_h: int = 1
    stride_w: int = 1
    pad_h: int = 0
    pad_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    groups: int = 1
    pass_: Literal["forward", "data_gradient", "filter_gradient"] = "forward"

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is int):
            if getattr(self, name) < (least := 0 if name.startswith("pad") else 1):
                raise ValueError(f"{name} must be at least {least}")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError("groups must divide in_channels and out_channels")
        if min(self.output_size()) < 1:
            raise ValueError("the kernel is larger than the padded input")

    def geometry(self) -> Geometry:
        """Returns the stride, the padding, the dilation and the groups."""
        stride, padding = (self.stride_h, self.stride_w), (self.pad_h, self.pad_w)
        return Geometry(stride, padding, (self.dilation_h, self.dilation_w), self.groups)

    def output_size(self) -> list[int]:
        """Returns the output's height and width."""
        sizes, kernel = (self.height, self.width), (self.kernel_h, self.kernel_w)
        axes = zip(sizes, kernel, *self.geometry()[:3], strict=True)
        return [(n + 2 * pad - d * (k - 1) - 1) // s + 1 for n, k, s, pad, d in axes]


def tensors(p: Params, device: torch.device) -> list[torch.Tensor]:
    """Returns a random input, filter and output gradient."""
    shapes = [
        (p.batch, p.in_channels, p.height, p.width),
        (p.out_channels, p.in_channels // p.groups, p.kernel_h, p.kernel_w),
        (p.batch, p.out_channels, *p.output_size()),
    ]
    return [torch.randn(shape, device=device) for shape in shapes]


def autotuned(p: Params, device: torch.device) -> Workload:
    """Builds the pass with PyTorch's own op, so that its autotuner picks the algorithm."""
    stride, padding, dilation, groups = p.geometry()
    wanted = [p.pass_ == "data_gradient", p.pass_ == "filter_gradient", False]

    def forward(x: torch.Tensor, weight: torch.Tensor, upstream: torch.Tensor) -> object:
        return torch.conv2d(x, weight, None, stride, padding, dilation, groups)

    def gradient(x: torch.Tensor, weight: torch.Tensor, upstream: torch.Tensor) -> object:
        return torch.ops.aten.convolution_backward(
            upstream, x, weight, None, stride, padding, dilation, False, (0, 0), groups, wanted
        )[wanted.index(True)]

    return Workload(forward if p.pass_ == "forward" else gradient, tensors(p, device))


def forced(algorithm: str, p: Params, device: torch.device) -> Workload:
    """Builds the pass as a direct call of cuDNN with this algorithm."""
    inputs = tensors(p, device)
    convolve = Forced(p.pass_, algorithm, p.geometry(), inputs)
    return Workload(convolve, inputs, workspace_bytes=convolve.workspace_bytes)


VARIANTS = {
    name: Variant(
        build=partial(forced, name),
        needs_cuda=True,
        only={"pass": [pass_ for pass_, its in ALGORITHMS.items() if name in its]},
    )
    for names in ALGORITHMS.values()
    for name in names
}

scenario = Scenario(
    params=Params,
    build=autotuned,
    variants=VARIANTS,
    default_variants=["eager", *VARIANTS],
    check_in_float64=True,
    grid={"pass": list(ALGORITHMS)},
)
