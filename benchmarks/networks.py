"""A vocoder, an upscaler, an image decoder and a network for scans."""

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


def vae_decoder() -> Any:
    """Returns Stable Diffusion's decoder, with random weights."""
    vae = import_module("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return vae.decoder


def _volume_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for conv in (nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)):
        layers += [conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(0.01, inplace=True)]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    """A segmentation network with instance norms, which halves a scan three times."""

    def __init__(self) -> None:
        super().__init__()
        narrow = (32, 64, 128)
        halving = (_volume_block(it, 2 * it, stride=2) for it in narrow)
        self.down = nn.ModuleList([_volume_block(1, 32), *halving])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(2 * it, it, 2, 2) for it in reversed(narrow))
        self.up = nn.ModuleList(_volume_block(2 * it, it) for it in reversed(narrow))
        self.head = nn.Conv3d(32, 3, 1)

    def forward(self, x: Tensor) -> Any:
        """Returns three scores for each voxel."""
        skips = [x := block(x) for block in self.down][:-1]
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def hifigan() -> Any:
    """Returns HiFi-GAN with torch's initial weights, since the library's underflow in float16."""
    library = import_module("transformers")
    model = library.SpeechT5HifiGan(library.SpeechT5HifiGanConfig())
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return model
