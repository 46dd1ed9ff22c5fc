"""The cases of `benchmarks.tuning`, by group."""

import random
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import product
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.large_kernel_net import large_kernel_net
from benchmarks.networks import UNet3d, hifigan, upscaler, vae_decoder
from benchmarks.unet import UNet

_CHAINS = 10


class Case(NamedTuple):
    """A model and its input. A training step has float32 weights, and `dtype` is its autocast."""

    group: str
    name: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float16
    channels_last: bool = False

    @property
    def input(self) -> str:
        """The input's shape, as the tables show it."""
        return "×".join(map(str, self.shape))

    @property
    def training(self) -> bool:
        """Whether a call is a forward and a backward pass."""
        return self.group == "training"


def _library_model(library: str, function: str, name: str) -> nn.Module:
    model: nn.Module = getattr(import_module(library), function)(name)
    return model


def _segformer() -> nn.Module:
    transformers = import_module("transformers")
    model: nn.Module = transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig(num_labels=150)
    )
    return model


def _chain(kernel: int, channels: int) -> nn.Module:
    scenario = import_module("scenarios.conv_add_relu")
    params = scenario.Params(batch=1, size=1, kernel=kernel, channels=channels, depth=100)
    chain: nn.Module = scenario.build(params, torch.device("cpu")).fn
    return chain


def _layers(text: str) -> nn.Module:
    return nn.Sequential(*eval(f"[{text}]", vars(nn)))


_MODELS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-50": partial(_library_model, "torchvision.models", "get_model", "resnet50"),
    "MobileNetV2": partial(_library_model, "torchvision.models", "get_model", "mobilenet_v2"),
    "EfficientNet-B0": partial(
        _library_model, "torchvision.models", "get_model", "efficientnet_b0"
    ),
    "ConvNeXt-T": partial(_library_model, "timm", "create_model", "convnext_tiny"),
    "U-Net": UNet,
}
_TRAINED = {name: make for name, make in _MODELS.items() if name != "EfficientNet-B0"}
_TRAINED["Large kernels"] = large_kernel_net
_GRID = [*product((100, 244, 512), (3, 5, 7, 9, 11), (3, 7, 8), (True, False))]
_LAYERS = [
    ("Conv3d(3, 1152, (2,16,16), (2,16,16))", (4096, 3, 2, 16, 16), torch.bfloat16),
    ("Conv2d(384, 384, 31, 1, 15, groups=384, bias=False)", (64, 384, 256, 31), torch.float16),
    ("Conv2d(144, 144, 3, 1, 1, groups=144), SiLU()", (64, 144, 56, 56), torch.float16),
    ("Conv1d(768, 768, 31, 1, 15, groups=768)", (32, 768, 1000), torch.float16),
    ("Conv2d(3, 128, 3, 1, 1)", (10, 3, 256, 256), torch.float32),
    ("ConvTranspose1d(2049, 1, 4096, 1024)", (12, 2049, 340), torch.float32),
    ("ConvTranspose2d(64, 3, 4, 2, 1)", (32, 64, 128, 128), torch.float16),
    ("ConvTranspose3d(64, 32, 2, 2)", (2, 64, 32, 64, 64), torch.float32),
    ("Conv2d(3, 64, 11, 4, 2)", (128, 3, 224, 224), torch.float16),
    ("Conv1d(1, 1026, 1024, 256)", (32, 1, 160000), torch.float32),
    ("Conv2d(256, 256, 7, 1, 9, 3, groups=256)", (16, 256, 64, 64), torch.float16),
    ("Conv3d(1, 32, 3, 1, 1)", (2, 1, 96, 96, 96), torch.float16),
    ("Conv3d(96, 96, (3,7,7), 1, (1,3,3), groups=96)", (4, 96, 16, 56, 56), torch.float16),
    ("Conv1d(768, 768, 128, padding=64, groups=16)", (16, 768, 499), torch.float16),
    ("ConvTranspose2d(64, 64, 4, 2, 1, groups=64)", (8, 64, 128, 128), torch.float32),
]
_LARGE: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "VAE decoder": (vae_decoder, (2, 4, 64, 64)),
    "3-d U-Net": (UNet3d, (2, 1, 96, 128, 128)),
    "HiFi-GAN": (hifigan, (8, 600, 80)),
}
_REGNET = partial(_library_model, "torchvision.models", "get_model", "regnet_y_1_6gf")
_CAUSAL = "Conv1d(12288, 12288, 4, groups=12288, bias=False)"


def _images(name: str, batch: int) -> tuple[int, ...]:
    return (min(batch, 8), 3, 512, 512) if name == "U-Net" else (batch, 3, 224, 224)


CASES = [
    *(Case("models", name, make, _images(name, 64)) for name, make in _MODELS.items()),
    Case("models", "SegFormer-B0", _segformer, (16, 3, 512, 512)),
    *(Case("latency", name, make, _images(name, 1)) for name, make in _MODELS.items()),
    *(
        Case("training", name, make, _images(name, 64), torch.bfloat16)
        for name, make in _TRAINED.items()
    ),
    *(
        Case(
            "chains",
            f"kernel {k}, {'channels last' if last else 'contiguous'}",
            partial(_chain, k, c),
            (16, c, n, n),
            torch.float32,
            last,
        )
        for n, k, c, last in sorted(random.Random(0).sample(_GRID, _CHAINS))
    ),
    *(Case("layers", text, partial(_layers, text), shape, dtype) for text, shape, dtype in _LAYERS),
    Case("training", _CAUSAL, partial(_layers, _CAUSAL), (1, 12288, 16384), torch.bfloat16),
    *(Case("models", name, *it) for name, it in _LARGE.items()),
    Case("models", "Upscaler", upscaler, (1, 3, 360, 640)),
    Case("models", "RegNetY-1.6GF", _REGNET, (64, 3, 224, 224)),
    *(Case("training", name, *it, torch.bfloat16) for name, it in _LARGE.items()),
]
