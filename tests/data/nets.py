"""Small models for the tests of `fuseprof model`."""

import dataclasses

import torch
from torch import nn


def conv(**more):
    return nn.Conv2d(16, 16, 3, padding=1, **more)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = conv(), nn.BatchNorm2d(16)
        self.conv2, self.bn2 = conv(bias=False), nn.BatchNorm2d(16)
        self.relu, self.residual = nn.ReLU(inplace=True), True

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.residual:
            y += x
        return self.relu(y)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 5, 2)
        self.layer1 = nn.Sequential(Block(), Block())
        self.drop, self.head = nn.Dropout(), nn.Linear(16, 4)

    def features(self, x):
        return self.layer1(self.stem(x))

    def forward(self, x):
        return self.head(self.drop(self.features(x).mean((2, 3))))


class Obstacles(nn.Module):
    """Each convolution is named after what stands between it and its activation."""

    def __init__(self):
        super().__init__()
        self.nothing, self.in_place, self.shared, self.gelu, self.second = (
            conv() for _ in range(5)
        )
        self.transposed = nn.ConvTranspose2d(16, 16, 3)

    def forward(self, x):
        a = torch.relu(self.nothing(x) + x)
        b = self.in_place(a)
        b.add_(a)
        b.relu_()
        c = self.shared(b)
        d = nn.functional.gelu(self.gelu(torch.relu(c)))
        e = torch.relu(d + self.second(d))
        return torch.relu(self.transposed(e)), c


@dataclasses.dataclass
class Scores:
    image: torch.Tensor
    more: dict


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.words = conv(), nn.Embedding(50, 16)

    def forward(self, image, tokens, scale=1.0):
        assert (tokens.dtype, int(tokens.max()) > 1) == (torch.int64, True)
        return Scores(self.conv(image) * scale, {"words": [self.words(tokens)]})


class Unscriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x):
        assert x.size(1) == 16
        return self.finish((lambda y: y.relu())(self.conv(x)))

    def finish(self, y):
        return {"y": y}


class Branching(Unscriptable):
    def finish(self, y):
        return y * 2 if y.sum() > 0 else y


class Counting(Unscriptable):
    def finish(self, y):
        return y / len(y[y > 0])


class Deciding(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x


def huge():
    return nn.Conv2d(10**6, 10**6, 3)


weights = Block().state_dict()
