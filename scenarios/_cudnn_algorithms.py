"""Forces a convolution algorithm, which PyTorch cannot, through the cuDNN that it has loaded."""

import ctypes
import re
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from profiler import Skip

# In the order of cuDNN's enumerations.
_WINOGRAD = ["WINOGRAD", "WINOGRAD_NONFUSED"]
_GEMM = ["IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM"]
ALGORITHMS = {
    "forward": [*_GEMM, "DIRECT", "FFT", "FFT_TILING", *_WINOGRAD],
    "data_gradient": ["ALGO_0", "ALGO_1", "FFT", "FFT_TILING", *_WINOGRAD],
    "filter_gradient": ["ALGO_0", "ALGO_1", "FFT", "ALGO_3", *_WINOGRAD, "FFT_TILING"],
}
# Each pass's function. Of input, filter and output: the two that it reads, and the one it writes.
PASSES = {
    "forward": ("ConvolutionForward", (0, 1, 2)),
    "data_gradient": ("ConvolutionBackwardData", (1, 2, 0)),
    "filter_gradient": ("ConvolutionBackwardFilter", (0, 2, 1)),
}
_NCHW = _FLOAT = _DEFAULT_MATH = 0
_CROSS_CORRELATION, _FMA_MATH = 1, 3
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


class Forced:
    """One pass under one algorithm, for contiguous float32 tensors of these shapes."""

    def __init__(
        self, pass_: str, algorithm: str, geometry: Geometry, tensors: Sequence[torch.Tensor]
    ) -> None:
        self._function, self._order = PASSES[pass_]
        self._algorithm = ALGORITHMS[pass_].index(algorithm)
        self._handle = _handle(tensors[0].device)
        x, w, y, conv = map(self._create, ["Tensor", "Filter", "Tensor", "Convolution"])
        call("SetTensor4dDescriptor", x, _NCHW, _FLOAT, *tensors[0].shape)
        call("SetFilter4dDescriptor", w, _FLOAT, _NCHW, *tensors[1].shape)
        call("SetTensor4dDescriptor", y, _NCHW, _FLOAT, *tensors[2].shape)
        steps = (*geometry.padding, *geometry.stride, *geometry.dilation)
        call("SetConvolution2dDescriptor", conv, *steps, _CROSS_CORRELATION, _FLOAT)
        call("SetConvolutionGroupCount", conv, geometry.groups)
        tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        call("SetConvolutionMathType", conv, _DEFAULT_MATH if tf32 else _FMA_MATH)
        first, second, result = ((x, w, y)[index] for index in self._order)
        self.problem = (self._handle, first, second, conv, result)
        size = c_size_t()
        call(f"Get{self._function}WorkspaceSize", *self.problem, self._algorithm, byref(size))
        self.workspace_bytes = size.value

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        a, b, like = (tensors[index] for index in self._order)
        handle, first, second, conv, result = self.problem
        output = torch.empty_like(like)
        workspace = like.new_empty(self.workspace_bytes, dtype=torch.uint8)
        call("SetStream", handle, c_void_p(torch.cuda.current_stream(like.device).cuda_stream))
        call(
            self._function,
            *(handle, _ONE, first, _address(a), second, _address(b), conv, self._algorithm),
            *(_address(workspace), c_size_t(self.workspace_bytes), _ZERO, result, _address(output)),
        )
        return output

    def _create(self, kind: str) -> c_void_p:
        descriptor = c_void_p()
        call(f"Create{kind}Descriptor", byref(descriptor))
        weakref.finalize(self, call, f"Destroy{kind}Descriptor", descriptor)
        return descriptor


def call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cudnn{function}")(*arguments):
        name = _library().cudnnGetErrorString(status).decode()
        if "NOT_SUPPORTED" in name:
            raise Skip(f"cuDNN does not support it for this problem (status {status})")
        raise RuntimeError(f"cudnn{function} returned {name}")


def _address(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@cache
def _handle(device: torch.device) -> c_void_p:
    handle = c_void_p()
    with torch.cuda.device(device):
        call("Create", byref(handle))
    return handle


@cache
def _library() -> ctypes.CDLL:
    """By its path in this process, since a search by name could find another version."""
    version = torch.backends.cudnn.version()
    for path in set(re.findall(r"/.*/libcudnn\.so[.\d]*", Path("/proc/self/maps").read_text())):
        library = ctypes.CDLL(path)
        library.cudnnGetErrorString.restype = ctypes.c_char_p
        if library.cudnnGetVersion() == version and hasattr(library, "cudnnConvolutionForward"):
            return library
    raise Skip("this torch has no shared cuDNN library that can force an algorithm")
