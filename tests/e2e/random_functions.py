"""Small functions with loops, branches, handlers and finalizers around one large variable, each from a seed."""

import random
import re

START = """import sys, weakref
from held_objects import block, spike


class Noisy:
    def __init__(self, content):
        self.content = content

    def __len__(self):
        return len(self.content)

    def __del__(self):
        print("freed")


def watched(content):
    weakref.finalize(box := type("Box", (list,), {})([content]), print, "finalized")
    return box


def circle(content):
    ring = [content]
    ring.append(ring)
    return ring


def fail(really):
    if really:
        raise KeyError


def main(yes, no):
"""
VALUES = ["block(24)"] * 6 + ["{'rows': [block(24)]}", "Noisy(block(24))", "watched(block(24))", "circle(block(24))"]
SIMPLE = ["print(len(data))"] * 3 + [
    "print('step')",
    "fail(no)",
    "print(\n    len(data),\n)",
    "x = len(data); print(x)",
]


def indented(lines):
    return [f"    {line}" for line in lines]


def statements(choice, depth, in_loop=False):
    lines = []
    for _ in range(choice.randint(1, 3)):
        kind = choice.choice(["simple"] * 3 + ["spike"] + ["for", "while", "if", "try", "finally"] * (depth > 0))
        inner = [indented(statements(choice, depth - 1, in_loop)) if depth else [] for _ in range(2)]
        if kind == "simple":
            lines += choice.choice(SIMPLE + ["if no: continue", "if yes: break"] * in_loop).split("\n")
        elif kind == "spike":
            lines += ["spike(40)", "print('spiked')"]
        elif kind in ("for", "while"):
            count = f"n{depth}"
            head = (
                [f"for {count} in range(2):"]
                if kind == "for"
                else [f"{count} = 0", f"while ({count} := {count} + 1) < 3:"]
            )
            lines += head + indented(statements(choice, depth - 1, True))
        elif kind == "if":
            lines += [f"if {choice.choice(['yes', 'no'])}:", *inner[0], "else:", *inner[1]]
        else:
            ending = "except KeyError:" if kind == "try" else "finally:"
            failing = [f"    fail({choice.choice(['yes', 'no'])})"] * (kind == "try")
            lines += ["try:", *inner[0], *failing, ending, *indented(statements(choice, depth - 1))]
    return lines


def program(seed):
    choice = random.Random(seed)
    body = [f"data = {choice.choice(VALUES)}", *statements(choice, 2), "spike(56)"]
    if choice.random() < 0.4:
        body += statements(choice, 0)
    if choice.random() < 0.2:
        body.insert(body.index("spike(56)"), "if no: del data")
    if choice.random() < 0.3:
        body = ["for turn in range(2):", *indented(body)]
    return START + "\n".join(indented(body)) + "\n\n\nmain(True, False)\n"


def with_del(source, name, line, is_before, needs_none):
    """As a person would do it: beside the statement that has the line, and as far in."""
    lines = source.splitlines()
    first = line - 1
    while lines[first].strip() in (")", "len(data),"):
        first -= 1
    lines.insert(
        line - is_before, re.match(" *", lines[first])[0] + (f"{name} = None" if needs_none else f"del {name}")
    )
    return "\n".join(lines) + "\n"
