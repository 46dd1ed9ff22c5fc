"""Reads a `Convolution` from the recorded arguments of each op that computes one."""

import re
from functools import lru_cache
from typing import Any

from profiler.explain.ops.convolution import Convolution, Shape
from profiler.trace.events import Argument, Inputs

_GENERIC = "input weight bias stride padding dilation transposed output_padding groups"
_CUDNN = "input weight padding stride dilation groups _ _"
_CUDNN_TRANSPOSE = "input weight padding output_padding stride dilation groups _ _"
_BIASED = "input weight bias padding stride dilation groups"
_QUANTISED = "input _ _ weight _ _ {}bias stride padding dilation groups" + " _" * 6
_NATIVE = "input weight _ bias stride padding"

# An op's arguments, in each form that PyTorch has had, longest first. `aten::conv2d` and its kin
# are absent on purpose: under autocast they hold the casts and a second `aten::conv2d`.
_SIGNATURES = {
    "convolution(_overrideable)?": [_GENERIC],
    "_convolution": [
        f"{_GENERIC} benchmark deterministic _ tf32",
        f"{_GENERIC} benchmark deterministic _",
    ],
    "convolution_backward": [
        "output input weight bias_sizes stride padding dilation transposed output_padding "
        "groups mask"
    ],
    "cudnn_convolution": [f"{_CUDNN} _", _CUDNN],
    "cudnn_convolution_transpose": [f"{_CUDNN_TRANSPOSE} _", _CUDNN_TRANSPOSE],
    "(cudnn|miopen)_convolution_relu": ["input weight bias stride padding dilation groups"],
    "(cudnn|miopen)_convolution_add_relu": ["input weight _ _ bias stride padding dilation groups"],
    "miopen_(depthwise_)?convolution": [f"{_BIASED} _ _"],
    "miopen_convolution_transpose": [
        "input weight bias padding output_padding stride dilation groups _ _"
    ],
    "mkldnn_convolution": [_BIASED],
    "_convolution_pointwise": [
        "input _ weight bias padding stride dilation groups _ _ _ _ _",
        f"{_BIASED} _ _ _",
    ],
    "_convolution_pointwise_": ["_ input weight bias padding stride dilation groups _ _ _ _ _"],
    "_conv_depthwise2d|conv_depthwise3d|slow_conv_dilated[23]d": [f"{_NATIVE} dilation"],
    "slow_conv_transpose[23]d": [f"{_NATIVE} output_padding dilation"],
    # Before 1.11 each back end had its own backward op, and no scalar argument was recorded.
    "(cudnn|miopen)_(depthwise_)?convolution(_transpose)?_backward": [
        "input output weight" + " _" * others for others in (9, 8, 7)
    ],
    "thnn_conv_depthwise2d_backward": ["output input weight _ _ _ _ _"],
    "mkldnn_convolution_backward": ["input output weight _ _ _ _ _"],
}
_OTHER_SIGNATURES = {
    # Tuning's generated kernels take a packed weight, and the sizes that it had.
    r"fuseprof::[a-z]+_convolution(_\w+)?": [
        "input _ bias _ weight_sizes stride padding dilation transposed output_padding groups _"
    ],
    r"fuseprof::[a-z]+_conv_weight_backward": [
        "output input weight_sizes stride padding dilation transposed output_padding groups _"
    ],
    # `quantized::` ops take packed weights, whose shape, stride and padding are not recorded.
    r"quantized::conv(_transpose)?[123]d(_relu)?": ["input _ _ _"],
    r"quantized::conv2d_add(_relu)?": ["input _ _ _ _"],
    r"quantized::conv(_transpose)?[123]d_dynamic": ["input _ _"],
    r"onednn::qconv([123]d)?_pointwise": [
        _QUANTISED.format("_ ") + " _" * 4,
        _QUANTISED.format(""),
    ],
}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "c10::quint8": "quint8",
    "c10::qint8": "qint8",
    "unsigned char": "uint8",
    "signed char": "int8",
}
_ABSENT = Argument(None, None, None, None)


@lru_cache(maxsize=4096)
def signatures(op_name: str) -> list[list[str]]:
    """Returns each list of argument names that a convolution op has had. Other ops have none."""
    namespace, _, name = op_name.partition("::")
    plain = namespace in ("aten", "mkldnn")
    for pattern, forms in (_SIGNATURES if plain else _OTHER_SIGNATURES).items():
        if re.fullmatch(pattern, name if plain else op_name):
            return [form.split() for form in forms]
    return []


@lru_cache(maxsize=4096)
def read_convolution(op_name: str, inputs: Inputs | None) -> Convolution:
    """Returns what an op's recorded arguments say about its convolution."""
    args = _named(op_name, inputs)
    epilogue = r"\w+" if op_name.startswith("fuseprof::") else "add|relu|add_relu"
    fused = re.search(f"(?:convolution|[123]d)_({epilogue})$", op_name)
    tensor = args.get("input", _ABSENT)
    shape = read_shape(tensor.dims)
    axes = len(shape) - 2 if shape else 0
    mask = re.findall("True|False", str(args.get("mask", _ABSENT).value))

    def numbers(name: str, count: int = axes, least: int = 0) -> Shape | None:
        found = [int(n) for n in re.findall(r"-?\d{1,18}", str(args.get(name, _ABSENT).value))]
        found *= count if len(found) == 1 else 1
        return tuple(found) if len(found) == count > 0 and min(found) >= least else None

    has_flag = "transposed" in signatures(op_name)[0]
    weight = read_shape(args.get("weight", _ABSENT).dims) or numbers("weight_sizes", axes + 2)
    transposed = _boolean(args.get("transposed")) if has_flag else "transpose" in op_name
    if shape and weight and op_name.startswith("fuseprof::joined_"):
        # The trace records the shape of the first part only, so the weight gives the channels.
        shape = shape[0], weight[0 if transposed else 1], *shape[2:]
    groups = numbers("groups", 1, least=1)
    mask = ["False", "True"] if op_name.endswith("_weight_backward") else mask
    gradients = tuple(g for g, on in zip(("data", "weight"), mask, strict=False) if on == "True")
    return Convolution(
        pass_="backward" if "backward" in op_name else "forward",
        input=shape,
        weight=weight,
        output=read_shape(args.get("output", _ABSENT).dims),
        stride=numbers("stride", least=1),
        padding=numbers("padding"),
        dilation=numbers("dilation", least=1),
        output_padding=numbers("output_padding"),
        groups=groups[0] if groups else None,
        transposed=transposed,
        bias=_has_bias(args, mask),
        dtype=read_dtype(tensor),
        layout=_layout_that_runs(tensor, args.get("weight", _ABSENT)),
        gradients=gradients if mask else None,
        fused=fused[1].replace("add_", "add+") if fused else None,
    )


@lru_cache(maxsize=4096)
def read_flag(flag: str, op_name: str, inputs: Inputs | None) -> bool | None:
    """Returns the value that this op was given for `benchmark`, `deterministic` or `tf32`."""
    return _boolean(_named(op_name, inputs).get(flag))


def _named(op_name: str, inputs: Inputs | None) -> dict[str, Argument]:
    """Names the arguments from the end, since TorchScript records its whole stack before them."""
    recorded = inputs.decode() if inputs else []
    for names in signatures(op_name):
        if len(recorded) >= len(names):
            args = dict(zip(names, recorded[-len(names) :], strict=True))
            tensors = [args[name] for name in ("input", "weight", "output") if name in args]
            ranks = {len(read_shape(tensor.dims) or ()) for tensor in tensors}
            if len(ranks) == 1 and 3 <= min(ranks) <= 5:
                return args
    return {}


def read_shape(value: Any) -> Shape | None:
    """Returns recorded sizes or strides as a tuple, or None if they are absent or unsound."""
    sound = isinstance(value, list) and all(isinstance(n, int) and 0 <= n < 2**48 for n in value)
    return tuple(value) if sound and value else None


def read_dtype(argument: Argument) -> str | None:
    """Returns torch's name for a recorded tensor's C++ type."""
    return _DTYPES.get(argument.type, argument.type) if isinstance(argument.type, str) else None


def _has_bias(args: dict[str, Argument], mask: list[str]) -> bool | None:
    if "bias" in args:
        return bool(args["bias"].dims)
    if len(mask) != 3:
        return None
    # A frozen bias gets no gradient, but its size is still recorded.
    return mask[2] == "True" or bool(re.search("[1-9]", str(args["bias_sizes"].value or "")))


def _layout_that_runs(input: Argument, weight: Argument) -> str | None:
    """PyTorch convolves in channels last if either the input or the weight has that layout."""
    layout = _layout(read_shape(input.dims), read_shape(input.strides))
    sizes, strides = read_shape(weight.dims) or (), read_shape(weight.strides) or ()
    if not (layout and len(sizes) == len(strides) > 3 and strides[1]):
        return layout
    # This is PyTorch's own test, which also decides for weights with sizes of 1.
    least = 0
    for axis in (1, *range(len(sizes) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return layout
        least = strides[axis] * sizes[axis]
    return "channels_last"


def _boolean(argument: Argument | None) -> bool | None:
    return {"True": True, "False": False}.get(str(argument.value)) if argument else None


def _layout(shape: Shape | None, strides: Shape | None) -> str | None:
    if not shape or not strides or len(shape) != len(strides):
        return None

    def dense(order: list[int]) -> bool:
        expected = 1
        for axis in reversed(order):
            if shape[axis] > 1 and strides[axis] != expected:
                return False
            expected *= shape[axis]
        return True

    spatial = list(range(2, len(shape)))
    if dense([0, 1, *spatial]):
        return "contiguous"
    return "channels_last" if dense([0, *spatial, 1]) else "strided"
