"""Reads the inputs that a command line describes, such as 16x64x56x56 or ids=[1, 128]:int64."""

import re
from dataclasses import dataclass, replace

from profiler.errors import InputError, unknown

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")
_INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint8", "bool")
_ALIASES = {"float": "float32", "half": "float16", "double": "float64", "long": "int64"}
_ALIASES |= {"int": "int32", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_INPUT = re.compile(r"([^:]*)(?::([\w.]+))?(?::([0-9]{1,18}))?")


@dataclass(frozen=True)
class Input:
    """The description of one input tensor."""

    shape: tuple[int, ...]
    dtype: str | None = None  # With None, the input takes the model's dtype.
    limit: int = 2  # Integers are drawn from 0 up to, but not including, this.
    name: str | None = None  # It is passed as this keyword.

    def __str__(self) -> str:
        parts = ["x".join(map(str, self.shape)) or "[]"]
        if self.dtype:
            parts.append(self.dtype)
        if self.limit != Input.limit:
            parts.append(str(self.limit))
        return f"{self.name}=" * bool(self.name) + ":".join(parts)


def parse_inputs(text: str) -> list[Input]:
    """Parses inputs that are separated by spaces. Spaces inside one shape are allowed too."""
    first, *rest = re.split(r"(?:^|\s)([^\W\d]\w*)\s*=", text)
    inputs = _parse_unnamed(first)
    for name, shapes in zip(rest[::2], rest[1::2], strict=True):
        if len(found := _parse_unnamed(shapes)) != 1:
            raise InputError(f"{name[:80]}= takes one shape. Put the inputs with no name first.")
        if any(it.name == name for it in inputs):
            raise InputError(f"The input {name[:80]} is given twice. Leave one out.")
        inputs.append(replace(found[0], name=name))
    return inputs


def _parse_unnamed(text: str) -> list[Input]:
    text = re.sub(r"\s*([x×,:*])\s*", r"\1", text.lower().replace("torch.size", ""))
    text = re.sub(r"\s+(?=[\])])|(?<=[\[(])\s+", "", text)
    return [_parse(word) for word in text.split()]


def dtype_name(text: str, known: tuple[str, ...] = FLOAT_DTYPES) -> str:
    """Returns torch's name for a dtype that the user may have written as `half` or `bf16`."""
    name = text.lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in known:
        raise unknown("dtype", text, known)
    return name


def _parse(word: str) -> Input:
    found = _INPUT.fullmatch(word)
    sizes = re.split(r"[x×,*]", found[1].strip("[](),")) if found else ["?"]
    sizes = [] if found and found[1] in ("[]", "()") else sizes
    if not found or not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", size) for size in sizes):
        raise InputError(
            f"Cannot read the input {word[:80]!r}. Give sizes above 0, such as 16x64x56x56, and "
            "if need be a dtype, such as 1x128:int64."
        )
    dtype = found[2] and dtype_name(found[2], FLOAT_DTYPES + _INTEGER_DTYPES)
    if found[3] and not (dtype in _INTEGER_DTYPES and int(found[3])):
        raise InputError(f"In {word!r}, a limit needs a whole-number dtype, and must be above 0.")
    return Input(tuple(map(int, sizes)), dtype, int(found[3] or 2))
