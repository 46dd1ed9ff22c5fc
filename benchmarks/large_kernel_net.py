"""A small network with RepLKNet's kernel sizes. It is measured on 64×3×224×224."""

from torch import Tensor, nn


class _Block(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width, bias=False),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, 4 * width, 1),
            nn.GELU(),
            nn.Conv2d(4 * width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + self.mix(x)
        return y


def large_kernel_net() -> nn.Sequential:
    """Returns four stages of two blocks, and a classifier."""
    layers: list[nn.Module] = []
    inputs = 3
    for width, kernel, stride in (128, 31, 4), (256, 29, 2), (512, 27, 2), (1024, 13, 2):
        layers += [nn.Conv2d(inputs, width, stride, stride), *(_Block(width, kernel) for _ in "ab")]
        inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
