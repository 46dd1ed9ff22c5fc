"""Parses layers as `print(model)` or source code writes them. The text is never evaluated."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from profiler.errors import InputError, unknown_with_hint

_BY_DIMENSION = """Conv ConvTranspose BatchNorm InstanceNorm MaxPool AvgPool AdaptiveAvgPool
    AdaptiveMaxPool ZeroPad ConstantPad ReflectionPad ReplicationPad CircularPad Dropout"""
_OTHERS = """ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh
    Sigmoid Tanh Softplus GroupNorm LayerNorm Dropout Identity Flatten Linear Upsample
    PixelShuffle PixelUnshuffle"""
LAYERS = [f"{name}{n}d" for name in _BY_DIMENSION.split() for n in (1, 2, 3)] + _OTHERS.split()

_CONTAINERS = ("Sequential", "Conv2dNormActivation", "Conv3dNormActivation")
_BARE_WORDS = ("padding", "padding_mode", "mode")  # Torch prints these values with no quotes.
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_EXAMPLE = "Write it as print(model) does, such as 'Conv2d(64, 64, 3, padding=1), ReLU()'."
_MAX_TEXT_LENGTH = 100_000


@dataclass(frozen=True)
class LayerCall:
    """A layer's class name, and the arguments of its constructor."""

    name: str
    args: list[Any]
    keywords: dict[str, Any]


def parse_layers(text: str) -> list[LayerCall]:
    """Returns the layers in the text, in order. This needs no torch."""
    source = re.sub(r"#.*", "", text)
    source = re.sub(r"\(\w+\):", "", source)  # This drops printed names, as in `(conv1):`.
    # Next go assignments such as `self.conv =`. Then any separator becomes a comma.
    source = re.sub(r"(?m)^\s*[\w.]+\s*=\s*(?=[\w.]*[A-Z]\w*\()", "", source)
    source = re.sub(r"\)\s*(?:;|->|→)?\s*(?=[A-Za-z])", "), ", source)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"[{source[:_MAX_TEXT_LENGTH]}\n]", mode="eval").body
        layers = _layers(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "it is not Python"
        raise InputError(f"Cannot read the layer {text[:80]!r}: {cause}. {_EXAMPLE}") from None
    if not layers:
        raise InputError(f"There is no layer in {text[:80]!r}. {_EXAMPLE}")
    return layers


def _layers(node: ast.expr) -> list[LayerCall]:
    if isinstance(node, ast.List | ast.Tuple):
        return [layer for item in node.elts for layer in _layers(item)]
    if not isinstance(node, ast.Call):
        raise InputError(f"{ast.unparse(node)[:80]} is not a layer. {_EXAMPLE}")
    name = re.sub(r"^(torch\.)?nn\.", "", ast.unparse(node.func))
    if name in _CONTAINERS:
        return _layers(ast.List(node.args))
    if name not in LAYERS:
        nearest = unknown_with_hint("layer", name[:80], LAYERS)
        raise InputError(f"{nearest} For other modules, use `fuseprof model FILE.py:NAME`.")
    keywords = {
        keyword.arg or "**": _value(keyword.value, keyword.arg)
        for keyword in node.keywords
        if keyword.arg != "device"  # The option --device decides that.
    }
    return [LayerCall(name, [_value(arg, None) for arg in node.args], keywords)]


def _value(node: ast.expr, keyword: str | None) -> Any:
    match node:
        case ast.Constant(value) if isinstance(value, int | float | str | None):
            return value
        case ast.Tuple(items) | ast.List(items):
            return tuple(_value(item, keyword) for item in items)
        case ast.Name(word) if keyword in _BARE_WORDS and _is_mode(word):
            return word
        case ast.Attribute(ast.Name("torch"), dtype) if keyword == "dtype":
            return dtype
        case ast.UnaryOp(ast.USub(), operand):
            return _value(ast.BinOp(ast.Constant(0), ast.Sub(), operand), keyword)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            a, b = _value(left, None), _value(right, None)
            numbers = isinstance(a, int | float) and isinstance(b, int | float)
            if numbers and (b or not isinstance(op, ast.FloorDiv)):
                return _ARITHMETIC[type(op)](a, b)
    raise InputError(f"{ast.unparse(node)[:80]} is not a plain value. Put its value in its place.")


def _is_mode(word: str) -> bool:
    return bool(
        re.fullmatch(r"same|valid|zeros|reflect|replicate|circular|nearest|\w*linear", word)
    )
