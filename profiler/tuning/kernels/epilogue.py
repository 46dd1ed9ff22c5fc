"""What every generated kernel does with its sums before it stores them."""

from typing import Any

from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.layer import Layer, activation_name
from profiler.tuning.rewrite import require

# These are the activations that `activate` has, each with the defaults of torch's arguments.
_ACTIVATION_DEFAULTS: dict[str, tuple[float, ...]] = {
    "": (),
    "relu": (),
    "hardtanh": (-1, 1),
    "leaky_relu": (0.01,),
    "gelu": (),
    "silu": (),
    "hardswish": (),
    "mish": (),
    "tanh": (),
}


def fused_op_name(kernel_name: str, layer: Layer) -> str:
    """Returns the name of an op with this epilogue, such as `tiled_convolution_add_relu`."""
    fused = [layer.add_name if layer.has_residual else "", activation_name(layer.activation)]
    return "_".join([kernel_name, *filter(None, fused), *["statistics"] * layer.has_sums])


def epilogue_constants(layer: Layer) -> dict[str, str | float]:
    """Returns the constants of `finish_and_store`. One that has its default is left out."""
    slope = {} if layer.residual_slope == 1 else {"RESIDUAL_SLOPE": layer.residual_slope}
    return activation_constants(layer.activation) | slope


def activation_constants(activation: tuple[Any, ...]) -> dict[str, str | float]:
    """Returns a layer's activation as the last three arguments of `activate`."""
    name = activation_name(activation)
    require(name in _ACTIVATION_DEFAULTS, "an activation that the kernels have")
    args, keywords = activation[1:] if name else ([], {})
    first, second = [*args, *_ACTIVATION_DEFAULTS[name][len(args) :], 0, 0][:2]
    if keywords.get("approximate") == "tanh":
        name = "gelu_tanh"
    return {"ACTIVATION": name, "FIRST_ARG": float(first), "SECOND_ARG": float(second)}


@triton.jit()
def _sigmoid(y: tl.tensor) -> tl.tensor:
    """This needs half the instructions of `tl.sigmoid`, whose division checks its range."""
    root = tl.rsqrt(1 + tl.exp2(y * -1.4426950408889634))
    return root * root


@triton.jit()
def activate(
    y: tl.tensor, NAME: tl.constexpr, FIRST_ARG: tl.constexpr, SECOND_ARG: tl.constexpr
) -> tl.tensor:
    """Applies the activation of this name to values in float32."""
    if NAME == "relu":  # A NaN stays a NaN, as in torch.
        y = tl.maximum(y, 0.0, tl.PropagateNan.ALL)
    elif NAME == "hardtanh":
        y = tl.clamp(y, FIRST_ARG, SECOND_ARG, tl.PropagateNan.ALL)
    elif NAME == "leaky_relu":
        y = tl.where(y < 0, y * FIRST_ARG, y)
    elif NAME == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif NAME == "gelu_tanh":  # This uses (1 + tanh(u)) / 2 = sigmoid(2u).
        y = y * _sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif NAME == "silu":
        y = y * _sigmoid(y)
    elif NAME == "hardswish":
        y = y * tl.minimum(tl.maximum(y + 3, 0.0), 6.0) * (1 / 6)
    elif NAME == "mish":  # With e = exp(y), tanh(softplus(y)) is e(e + 2) / (e(e + 2) + 2).
        e = tl.exp(tl.minimum(y, 20.0))
        y = y * (e * (e + 2) / (e * (e + 2) + 2))
    elif NAME == "tanh":  # Near zero the sigmoid's form cancels, so a series takes over.
        series = y * (1 + y * y * (y * y * (2 / 15) - 1 / 3))
        y = tl.where(tl.abs(y) < 0.1, series, 2 * _sigmoid(2 * y) - 1)
    return y


@triton.jit()
def finish_and_store(
    sums: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    ACTIVATION: tl.constexpr,
    FIRST_ARG: tl.constexpr,
    SECOND_ARG: tl.constexpr,
    RESIDUAL_SLOPE: tl.constexpr,
) -> tl.tensor:
    """Stores activation(sums + residual), and returns what it stored. The sums include the bias."""
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask).to(tl.float32)
        if RESIDUAL_SLOPE != 1:
            residual = activate(residual, "leaky_relu", RESIDUAL_SLOPE, 0.0)
        sums += residual
    y = activate(sums, ACTIVATION, FIRST_ARG, SECOND_ARG).to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + offsets, y, mask)
    return y.to(tl.float32)
