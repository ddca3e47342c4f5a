"""Builds the C programs of tests/fixtures/guests, which stand on a double of libc10 and so start at once."""

import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "fixtures/guests"


def build_guests(folder, names=("signals", "children", "mappings", "loader", "kernels"), compiler="cc"):
    def build(source, output, *flags):
        command = [compiler, "-g", "-O0", "-fPIC", SOURCES / source]
        subprocess.run([*command, "-o", folder / output, *flags], check=True)

    folder.mkdir(exist_ok=True)
    # It has the name that Debian gives it, and the older kind of hash table.
    c10 = "libc10.so.1.13"
    build("c10_double.c", c10, "-shared", f"-Wl,-soname,{c10},--hash-style=sysv")
    build("plugin.c", "libplugin.so", "-shared", "-lstdc++")
    for name in names:
        build(f"{name}.c", name, "-Wl,--no-as-needed", folder / c10, f"-Wl,-rpath,$ORIGIN:{folder}", "-pthread", "-ldl")
    return folder


if __name__ == "__main__":
    build_guests(Path(sys.argv[1]), sys.argv[2:])
