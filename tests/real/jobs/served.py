"""gunicorn with two forked workers. As a script, this starts it, sends requests and stops it."""

import contextlib
import functools
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from known_moment import peak_here

KEPT = []


@functools.lru_cache(maxsize=None)
def first_row(number):
    import torch

    return torch.full((64, 512), number)[0]


def application(leaks=False):
    import flask
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512)).eval()
    app = flask.Flask(__name__)

    @app.get("/<int:number>")
    def predict(number):
        with torch.inference_mode():
            outputs = model(torch.full((16, 512), number / 100))
        if number == 3:
            peak_here(model)
        if leaks == "views":
            first_row(number)
        elif leaks:
            KEPT.append(outputs)
        return f"{outputs.sum():.1f}"

    app.test_client().get("/0")  # it imports what a worker of another user may be unable to read
    return app


@contextlib.contextmanager
def serving(leaks, *options):
    """The server's process, and a function that asks it about a number."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--threads=2", "--no-control-socket"]
        command += [f"--bind=fd://{listener.fileno()}", *options]
        server = subprocess.Popen(
            [*command, f"served:application({leaks!r})"], pass_fds=[listener.fileno()], cwd=Path(__file__).parent
        )
        port = listener.getsockname()[1]
    try:
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        yield server, lambda number: client.open(f"http://127.0.0.1:{port}/{number}", timeout=120).read()
    finally:
        server.terminate()


def main(*options):
    with serving("leaks" in options, *(one for one in options if one != "leaks")) as (server, ask):
        answers = {ask(turn % 4) for turn in range(1500)}
    print(sorted(answers), server.wait())


if __name__ == "__main__":
    main(*sys.argv[1:])
