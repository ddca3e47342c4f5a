"""Prints the report of a watch over gunicorn, which is under load meanwhile. A request that fails raises."""

import itertools
import subprocess
import sys
import time

from served import serving

with serving(sys.argv[2] == "views" and "views") as (server, ask):
    numbers = itertools.count()
    for _ in range(100):
        ask(next(numbers))
    with subprocess.Popen([sys.argv[1], "inspect", str(server.pid), "--watch", "20", "--json"]) as watch:
        while watch.poll() is None:
            ask(next(numbers))
            time.sleep(0.02)
sys.exit(watch.returncode)
