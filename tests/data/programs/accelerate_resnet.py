"""Trains ResNet-50 under accelerate, and prints its own step time. Usage: [STEPS] [BATCH]"""

import sys
from itertools import pairwise
from statistics import median
from time import perf_counter

import torch
import torchvision
from accelerate import Accelerator

if __name__ == "__main__":
    steps, batch = [*map(int, sys.argv[1:]), *(300, 128)[len(sys.argv) - 1 :]]
    data = [(torch.randn(3, 224, 224), 1)] * (steps * batch)
    accelerator, net, times = Accelerator(mixed_precision="bf16"), torchvision.models.resnet50(), []
    net, optimiser, loader = accelerator.prepare(
        net,
        torch.optim.AdamW(net.parameters()),
        torch.utils.data.DataLoader(data, batch, num_workers=8, pin_memory=True),
    )
    for images, labels in loader:
        accelerator.backward(torch.nn.functional.cross_entropy(net(images), labels))
        optimiser.step()
        optimiser.zero_grad()
        times.append(perf_counter())
    print(f"{median(b - a for a, b in pairwise(times[-50:])) * 1e3:.1f} ms a step")
