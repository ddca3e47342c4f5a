"""A WSGI application for long_jobs.py. A request for /keep leaks its answer."""

from __future__ import annotations

from typing import Any, Callable

import torch

torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256)).eval()
answers: dict[int, torch.Tensor] = {}


def application(request: dict[str, Any], respond: Callable[[str, list[tuple[str, str]]], object]) -> list[bytes]:
    with torch.no_grad():
        answer = model(torch.rand(32, 256))
    if request["PATH_INFO"] == "/keep":
        answers[len(answers)] = answer
    respond("200 OK", [])
    return [str(answer.sum().item()).encode()]
