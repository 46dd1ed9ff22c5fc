"""What the tests of training share."""

import copy
from dataclasses import replace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import profiler
from profiler.tuning.layer import convolve
from profiler.tuning.rewrite import LayerRewrite, Pass
from profiler.tuning.rewrites.adjoint import adjoint
from profiler.tuning.rewrites.fft import fft
from profiler.tuning.rewrites.layout import channels_last
from tests.tuning import support
from tests.tuning.support import COMPILED, DEVICE, GRAPHED, sites_in

STEPS = {
    Pass.OUTPUT: ((fft,),),
    Pass.INPUT_GRADIENT: ((adjoint,), (channels_last,)),
    Pass.WEIGHT_GRADIENT: ((channels_last,),),
}


class Net(nn.Module):
    """It has batch norms, dropout on images, an in-place activation and a view."""

    def __init__(self, dropout=0.2, checkpoints=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh())
        self.mix = nn.Sequential(
            nn.Conv2d(4, 4, 5, padding=2, groups=4), nn.SiLU(inplace=True), nn.Dropout(dropout)
        )
        self.head, self.checkpoints = nn.Linear(4 * 4 * 4, 5), checkpoints

    def forward(self, x):
        x = self.stem(x)
        if self.checkpoints is None:
            x = x + self.mix(x)
        else:
            x = x + checkpoint(self.mix, x, use_reentrant=self.checkpoints == "reentrant")
        return self.head(x.view(len(x), -1))


def site_of_layer(conv, x):
    [site] = sites_in(conv, x.detach())
    return site


def plan_for(net, x, *call_rewrites, steps=STEPS):
    return support.plan_for(
        net, x.detach(), call_rewrites=call_rewrites, steps=steps, training=True
    )


def twins(*call_rewrites, device="cpu", dtype=torch.float64, **options):
    """Returns a model, a tuned stand-in for its twin, that twin, and an input."""
    torch.manual_seed(0)
    net, x = Net(**options).to(device, dtype), torch.randn(6, 3, 8, 8, device=device, dtype=dtype)
    twin = copy.deepcopy(net)
    return net, profiler.with_plan(twin, plan_for(net, x, *call_rewrites)), twin, x


def twins_of(net, *call_rewrites, device="cpu"):
    """Returns `net` in float64, a tuned copy of it, and an input of two channels."""
    net, x = net.to(device, torch.float64), torch.randn(2, 2, 4, 4).to(device, torch.float64)
    return net, profiler.apply(copy.deepcopy(net), plan_for(net, x, *call_rewrites)), x


def compiling_rewrites(device):
    """Returns the call rewrites that compile a step and, on a GPU, capture it in CUDA graphs."""
    return GRAPHED if device == "cuda" else COMPILED


def state_of(module):
    return module.state_dict(), {name: it.grad for name, it in module.named_parameters()}


def assert_trains_alike(net, tuned, train, **tolerance):
    """Runs `train` on each from the same seed, and compares all that it returns and changes."""
    results = []
    for module in (net, tuned):
        torch.manual_seed(1)
        results.append((train(module), state_of(module), torch.rand(2, device=DEVICE)))
    torch.testing.assert_close(results[1], results[0], **tolerance)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1.2 * grad


@LayerRewrite
def spoil(layer, name):
    """Makes one pass 20% too large."""

    def compute(layer, x, residual):
        x = _Scaled.apply(x) if name == Pass.INPUT_GRADIENT else x
        weight = _Scaled.apply(layer.weight) if name == Pass.WEIGHT_GRADIENT else layer.weight
        y = convolve(replace(layer, weight=weight), x, residual)
        return y + 0.2 * y.detach() if name == Pass.OUTPUT else y

    return replace(layer, compute=compute)
