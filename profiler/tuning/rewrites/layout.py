"""Layout: exact for any layer. cuDNN and oneDNN pick their kernels by it."""

from dataclasses import replace

from torch import Tensor

from profiler.tuning.runtime.layer import Form, Layer, unchanged


def to_contiguous(x: Tensor) -> Tensor:
    return x.contiguous()


def to_channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def add_height(x: Tensor) -> Tensor:
    return x.unsqueeze(2)


def drop_height(x: Tensor) -> Tensor:
    return x.squeeze(2)


def held_as(layer: Layer, form: Form) -> Layer:
    weight = form.enter(layer.weight)
    return replace(layer, weight=weight, takes=(*layer.takes, form), gives=(*layer.gives, form))


def contiguous(layer: Layer) -> Layer:
    """Hold the input, the weight and the output channels first."""
    return held_as(layer, Form(to_contiguous, unchanged))


def channels_last(layer: Layer) -> Layer:
    """Hold the input, the weight and the output channels last."""
    if len(layer.input) == 3:  # torch makes the input of a 1-d convolution contiguous
        layer = replace(
            held_as(layer, Form(add_height, drop_height)),
            input=(*layer.input[:2], 1, layer.input[2]),
            output=(*layer.output[:2], 1, layer.output[2]),
            stride=(1, *layer.stride),
            padding=(0, *layer.padding),
            dilation=(1, *layer.dilation),
            output_padding=(0, *layer.output_padding),
        )
    return held_as(layer, Form(to_channels_last, unchanged))
