"""gunicorn with two forked workers. As a script, this starts it, sends requests and stops it."""

import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from known_moment import peak_here

KEPT = []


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
        if leaks:
            KEPT.append(outputs)
        return f"{outputs.sum():.1f}"

    app.test_client().get("/0")  # it imports what a worker of another user may be unable to read
    return app


def main(*options):
    leaks = "leaks" in options
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--threads=2", "--no-control-socket"]
        command += [f"--bind=fd://{listener.fileno()}", *(one for one in options if one != "leaks")]
        server = subprocess.Popen(
            [*command, f"served:application({leaks})"], pass_fds=[listener.fileno()], cwd=Path(__file__).parent
        )
        port = listener.getsockname()[1]
    try:
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        answers = {client.open(f"http://127.0.0.1:{port}/{turn % 4}", timeout=120).read() for turn in range(1500)}
    finally:
        server.terminate()
    print(sorted(answers), server.wait())


if __name__ == "__main__":
    main(*sys.argv[1:])
