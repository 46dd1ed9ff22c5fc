"""A vocoder and an upscaler, whose inputs vary in size."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn


class DenseBlock(nn.Module):
    """Each layer reads the block's input, and the outputs of all the layers before it."""

    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32, 3, 1, 1) for i in range(4))
        self.last = nn.Conv2d(192, 64, 3, 1, 1)

    def forward(self, x: Tensor) -> Any:
        """Adds a fifth of the last layer's output to the input."""
        parts = [x]
        for conv in self.growing:
            parts.append(nn.functional.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return self.last(torch.cat(parts, 1)) * 0.2 + x


def upscaler() -> nn.Module:
    """Returns a super-resolution network that makes each side four times as long."""
    layers = [nn.Conv2d(3, 64, 3, 1, 1), *[DenseBlock() for _ in range(12)]]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, 1, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, 1, 1))


def hifigan() -> Any:
    """Returns HiFi-GAN with torch's initial weights, since the library's underflow in float16."""
    library = import_module("transformers")
    model = library.SpeechT5HifiGan(library.SpeechT5HifiGanConfig())
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return model
