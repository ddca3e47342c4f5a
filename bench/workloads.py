"""The programs that run_speed.py times: `workloads.py NAME STEPS THREADS` prints the seconds that its steps took."""

from __future__ import annotations

import sys
import time
from typing import Callable

import torch
from torch import nn

Step = Callable[[], object]


def training(model: nn.Module, inputs: torch.Tensor, classes: int) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    labels = torch.randint(classes, (len(inputs),))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def resnet() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18()


def resnet_inference() -> Step:
    model, images = resnet().eval().requires_grad_(False), torch.rand(8, 3, 224, 224)
    return lambda: model(images)


def resnet_training() -> Step:
    return training(resnet(), torch.rand(8, 3, 224, 224), 1000)


def transformer_training() -> Step:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    model = nn.Sequential(nn.Embedding(1000, 256), encoder, nn.Flatten(), nn.Linear(64 * 256, 10))
    return training(model, torch.randint(1000, (16, 64)), 10)


def tiny_mlp() -> Step:
    return training(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), torch.rand(8, 16), 4)


def time_steps(step: Step, steps: int) -> float:
    """After one to warm up."""
    step()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    return time.perf_counter() - started


def main() -> None:
    name, steps, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    print(time_steps(globals()[name](), int(steps)))


if __name__ == "__main__":
    main()
