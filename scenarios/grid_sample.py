"""Bilinear grid_sample on non-contiguous inputs: cuDNN, PyTorch's CUDA kernel, and the CPU."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F

from profiler import Scenario, Skip, Variant, Workload

torch.backends.cudnn.allow_tf32 = False  # Nothing here uses TF32, and it loosens the check.

AXES = ("batch", "channels", "in_h", "in_w", "out_h", "out_w")
SHAPES = [
    (10, 5, 20, 20, 15, 15),
    (500, 5, 20, 20, 15, 15),
    (50, 10, 100, 100, 100, 100),
    (50, 5, 100, 100, 100, 100),
    (500, 10, 50, 50, 50, 50),
    (50, 100, 50, 50, 50, 50),
    (50, 10, 500, 500, 80, 80),
    (50, 10, 80, 80, 500, 500),
]
PASSES = {"pass": ["forward", "backward"]}
EDGE = 1e-3  # This is a distance in pixels.

# Each back end's forward and backward pass must leave these names in the trace.
CUDNN = ("bilinear_sampler_fw", "bilinear_sampler_bw")
NATIVE = ("grid_sampler_2d_kernel", "grid_sampler_2d_backward_kernel")
CPU = ("aten::grid_sampler_2d", "aten::grid_sampler_2d_backward")


@dataclass
class Params:
    """The sizes of the image and of the sampled output."""

    batch: int = 100
    channels: int = 8
    in_h: int = 100
    in_w: int = 100
    out_h: int = 60
    out_w: int = 60
    align_corners: bool = True
    pass_: Literal["forward", "backward", "forward_backward"] = "forward"

    def __post_init__(self) -> None:
        for name in AXES:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")


def native(image: torch.Tensor, grid: torch.Tensor, align_corners: bool) -> torch.Tensor:
    """Samples with PyTorch's own kernel."""
    return torch.grid_sampler_2d(
        image, grid, 0, 0, align_corners
    )  # The zeros mean bilinear, and zero padding.


def dispatched(image: torch.Tensor, grid: torch.Tensor, align_corners: bool) -> torch.Tensor:
    """Samples with F.grid_sample, which uses cuDNN where it can."""
    return F.grid_sample(image, grid, align_corners=align_corners)


def build(p: Params, device: torch.device) -> Workload:
    """Makes an image and a grid that are both transposed, and both need gradients."""
    image = torch.randn(p.channels, p.batch, p.in_h, p.in_w, device=device)
    grid = torch.randn(p.out_h, p.batch, p.out_w, 2, device=device)
    # The grid's gradient jumps at a pixel's edge, where float32 and float64 may take different
    # sides. Move the few points that close to one.
    sizes = torch.tensor([p.in_w, p.in_h], device=device)
    scale = ((sizes - int(p.align_corners)) / 2).clamp(min=0.5)
    pixels = grid * scale + (sizes - 1) / 2
    grid += torch.where((pixels - pixels.round()).abs() < EDGE, 3 * EDGE / scale, 0)
    image, grid = (tensor.transpose(0, 1).requires_grad_() for tensor in (image, grid))
    return Workload(native, (image, grid, p.align_corners), pass_=p.pass_)


def back_end(proof: tuple[str, str], p: Params, device: torch.device) -> Workload:
    """Builds the workload for one back end, whose kernels the trace must then show."""
    if proof == CUDNN and not p.align_corners:
        raise Skip("cuDNN samples only with align_corners=True")
    parts = zip(("forward", "backward"), proof, strict=True)
    must_run = [name for part, name in parts if part in p.pass_]
    return replace(build(p, device), fn=dispatched if proof == CUDNN else native, must_run=must_run)


scenario = Scenario(
    params=Params,
    build=build,
    variants={
        "cudnn": Variant(build=partial(back_end, CUDNN), needs_cuda=True),
        "native": Variant(build=partial(back_end, NATIVE), needs_cuda=True),
        "cpu": Variant(build=partial(back_end, CPU), on_cpu=True),
    },
    default_variants=["cudnn", "native", "cpu"],
    baseline="native",
    check_in_float64=True,
    default_grid=PASSES,
    grid=[dict(zip(AXES, shape, strict=True)) | PASSES for shape in SHAPES],
)
