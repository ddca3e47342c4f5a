#!/usr/bin/env python3
"""Measures the share of aten:: CPU schemas whose argument types can all be written on memprobe's command line.

A type counts as writable when memprobe accepts a literal for it, in a real operator that has it.

usage: PYTHON_WITH_TORCH bench/schema_coverage.py
"""

from __future__ import annotations

import collections
import re
import sys
from typing import Any

import torch
from common import run

TARGET = 0.98
CPU_KEYS = ["CPU", "SparseCPU", "SparseCsrCPU", "QuantizedCPU", "MkldnnCPU"]
CPU_KEYS += ["CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"]
LITERALS = {
    "Tensor": "f32:2",
    "Storage": "f32:2",
    "bool": "true",
    "str": "text",
    "Device": "cpu",
    "ScalarType": "f32",
    "Layout": "strided",
    "MemoryFormat": "contiguous_format",
}


def literal(type_name: str) -> str:
    wrapped = re.fullmatch(r"(Optional|List)\[(.*)\]", type_name)
    if wrapped is None:
        return LITERALS.get(type_name, "1")
    return literal(wrapped[2]) if wrapped[1] == "Optional" else f"[{literal(wrapped[2])}]"


def cpu_schemas() -> dict[str, Any]:
    return {
        name: torch._C._get_schema(*name.partition(".")[::2])
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and any(torch._C._dispatch_has_kernel_for_dispatch_key(name, k) for k in CPU_KEYS)
    }


def is_writable(type_name: str, operator: str, argument: str) -> bool:
    """Given that argument alone, memprobe either takes the call or asks for another argument."""
    finished = run("op", operator, f"{argument}={literal(type_name)}", "--torch", sys.executable)
    return finished.returncode != 2 or ") is missing" in finished.stderr


def main() -> int:
    schemas = cpu_schemas()
    example = {str(a.real_type): (name, a.name) for name, schema in schemas.items() for a in schema.arguments}
    unwritable = {type_name for type_name, where in example.items() if not is_writable(type_name, *where)}
    blockers = [unwritable & {str(a.real_type) for a in schema.arguments} for schema in schemas.values()]
    for type_name, count in collections.Counter(t for types in blockers for t in types).most_common():
        print(f"cannot be written: {type_name}, in {count} schemas")
    covered = blockers.count(set())
    share = covered / len(schemas)
    print(f"torch {torch.__version__}: {covered} of {len(schemas)} schemas, {share:.1%}; the target is {TARGET:.0%}")
    return 0 if share >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
