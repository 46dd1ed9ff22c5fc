"""Trains one of the memory benchmark's models, and prints what torch says of its memory.

Run it as `python -m benchmarks.memory_job MODEL BATCH STEPS`. With 0 steps, it runs only both
passes of a mean, twice.
"""

import json
import sys
from importlib import import_module
from typing import Any

import torch

from benchmarks.networks import UNet3d


def resnet50() -> Any:
    """Returns torchvision's ResNet-50."""
    return import_module("torchvision.models").resnet50()


MODELS = {"resnet50": (resnet50, (3, 224, 224)), "UNet3d": (UNet3d, (1, 64, 64, 64))}


def main(name: str, batch: int, steps: int) -> None:
    """Runs the job in float32."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    make, sample = MODELS[name]
    net, x = make().to(device), torch.randn(batch, *sample, device=device)
    optimiser = torch.optim.AdamW(net.parameters()) if steps else None
    for _ in range(steps or 2):
        net.zero_grad()
        net(x).square().mean().backward()
        if optimiser:
            optimiser.step()
    state = [it for each in optimiser.state.values() for it in each.values()] if optimiser else []
    truth = {
        "peak": torch.cuda.max_memory_allocated() if device == "cuda" else None,
        "parameters": sum(it.nbytes for it in net.parameters()),
        "gradients": sum(it.grad.nbytes for it in net.parameters()),
        "optimiser state": sum(it.nbytes for it in state if it.device == x.device),
    }
    print(f"truth {json.dumps(truth)}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
