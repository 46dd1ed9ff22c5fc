"""A convolution's input gradient is exactly another convolution, of the output's gradient.

Any differentiable rewrite gives that gradient through autograd. A generated kernel does not, so it
computes this other convolution.
"""

from dataclasses import replace

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Pass, layer_rewrite, require


@layer_rewrite(computes=Pass.INPUT_GRADIENT)
def adjoint(layer: Layer) -> Layer:
    """Returns the layer that takes the output's gradient to the input's, with the same weight."""
    shapes = {"input_shape": layer.output_shape, "output_shape": layer.input_shape}
    swapped = replace(layer, bias=None, **shapes)  # type: ignore[arg-type]
    if layer.transposed:
        extras = zip(layer.output_padding, layer.stride, strict=True)
        require(all(extra < step for extra, step in extras), "less output padding than stride")
        return replace(swapped, transposed=False, output_padding=[0] * len(layer.stride))
    axes = zip(layer.input_shape[2:], layer.padding, layer.kernel_spans, layer.stride, strict=True)
    unread = [(size + 2 * pad - span) % step for size, pad, span, step in axes]
    return replace(swapped, transposed=True, output_padding=unread)


@layer_rewrite(computes=Pass.INPUT_GRADIENT)
def flip_weight(layer: Layer) -> Layer:
    """Turns a transposed layer with no stride into an ordinary one, which more kernels take."""
    require(layer.transposed and max(layer.stride) == 1, "a transposed layer with no stride")
    padding = [span - 1 - pad for span, pad in zip(layer.kernel_spans, layer.padding, strict=True)]
    require(min(padding) >= 0 and not any(layer.output_padding), "padding within the kernel")
    weight = layer.weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
    flipped = weight.flip([*range(2, weight.dim())])
    return replace(layer, weight=flipped, padding=padding, transposed=False)
