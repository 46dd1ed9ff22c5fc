"""The `layer` command that reproduces a convolution."""

from profiler.explain.ops.convolution import Convolution, Shape

Flags = dict[str, bool | None]  # cuDNN's flags by name. None means unknown.

_DTYPES = ("float32", "float16", "bfloat16", "float64")


def layer_command(conv: Convolution, flags: Flags, on_gpu: bool) -> str | None:
    """Returns the command, or None if the trace lacks an argument.

    Only numbers from the trace go into it, so it is safe to paste into a shell.
    """
    if not (conv.input and conv.weight and conv.groups and conv.dtype in _DTYPES):
        return None
    if not (conv.stride and conv.padding and conv.dilation) or conv.transposed is None:
        return None
    channels = conv.weight[1] * conv.groups if conv.transposed else conv.weight[0]
    words = [str(conv.input[1]), str(channels), _sizes(conv.weight[2:])]
    for name, sizes, usual in [
        ("stride", conv.stride, 1),
        ("padding", conv.padding, 0),
        ("output_padding", conv.output_padding if conv.transposed else None, 0),
        ("dilation", conv.dilation, 1),
        ("groups", (conv.groups,), 1),
    ]:
        if sizes and set(sizes) != {usual}:
            words.append(f"{name}={_sizes(sizes)}")
    if not conv.bias:
        words.append("bias=False")
    kind = f"{'ConvTranspose' if conv.transposed else 'Conv'}{len(conv.input) - 2}d"
    options = {
        f"--dtype {conv.dtype}": conv.dtype != "float32",
        "--layout channels_last": conv.layout == "channels_last" and len(conv.input) > 3,
        "--backward": conv.pass_ == "backward",
        "--cudnn-benchmark": on_gpu and flags.get("benchmark"),
        "--deterministic": on_gpu and flags.get("deterministic"),
        "--tf32 off": on_gpu and conv.dtype == "float32" and flags.get("tf32") is False,
        "--device cpu": not on_gpu,
    }
    start = f"fuseprof layer '{kind}({', '.join(words)})' --input {'x'.join(map(str, conv.input))}"
    return " ".join([start, *(option for option, wanted in options.items() if wanted)])


def _sizes(sizes: Shape) -> str:
    return str(sizes[0]) if len(set(sizes)) == 1 else str(sizes)
