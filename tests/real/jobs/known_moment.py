"""Makes a job's peak come at a known moment, and writes down what the kernel and PyTorch say then."""

import json
import os
from pathlib import Path

BALLAST_BYTES = 1 << 30


def peak_here(model):
    """It does nothing unless KNOWN_MOMENT names a file, and nothing again once that exists."""
    path = Path(os.environ.get("KNOWN_MOMENT", "."))
    try:
        file = path.open("x")
    except OSError:
        return
    import torch

    parameters = [one.to_local() if hasattr(one, "to_local") else one for one in model.parameters()]
    ballast = torch.ones(BALLAST_BYTES, dtype=torch.uint8)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    kibibytes = sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem"))
    del ballast
    with file:
        json.dump({"resident": 1024 * kibibytes, "parameters": sum(one.nbytes for one in parameters)}, file)
