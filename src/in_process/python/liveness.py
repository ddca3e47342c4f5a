"""Tells from a copy of a function's bytecode where one of its variables will not be read again.

memprobe runs it with the job's interpreter, in a process of its own. It reads its questions as JSON from descriptor 4,
and writes a line for each to descriptor 3.
"""

from __future__ import annotations

import dis
import json
from types import CodeType
from typing import Any

# Code that names one of these may read any variable.
READS_ANY = {"locals", "globals", "vars", "eval", "exec", "breakpoint", "f_locals"}
ENDS_BLOCK = (
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
)


def as_compiled(bytecode: bytes) -> bytes | None:
    """From 3.11 on, the interpreter specialises instructions in place, and keeps caches after them.

    None if a debugger or the JIT has replaced one, which cannot be undone from here.
    """
    tables: Any = dis
    if not hasattr(tables, "_deoptop"):
        return bytecode
    caches, plain = tables._inline_cache_entries, bytearray()
    while len(plain) < len(bytecode):
        opcode, argument = bytecode[len(plain) : len(plain) + 2]
        name = tables._all_opname[tables._deoptop(opcode)].removeprefix("INSTRUMENTED_")
        if name not in dis.opmap or name == "ENTER_EXECUTOR":
            return None
        entries = caches.get(name, 0) if isinstance(caches, dict) else caches[dis.opmap[name]]
        plain += bytes([dis.opmap[name], argument]) + bytes(2 * entries)
    return bytes(plain)


def rebuilt(copy: dict[str, Any], bytecode: bytes) -> CodeType:
    """It is only ever disassembled."""
    empty = compile("", "", "exec")
    fields = {
        "co_code": bytecode,
        "co_firstlineno": copy["first_line"],
        "co_consts": (None,) * copy["constants"],
        "co_names": tuple(copy["names"]),
        "co_varnames": tuple(copy["variables"]),
        "co_nlocals": len(copy["variables"]),
        "co_linetable" if hasattr(empty, "co_linetable") else "co_lnotab": bytes(copy["line_table"]),
        "co_exceptiontable": bytes(copy["exception_table"]),
    }
    # Before 3.11, instructions name cells in a list of their own.
    if not hasattr(empty, "co_exceptiontable"):
        fields["co_freevars"] = tuple(f".{number}" for number in range(1024))
    return empty.replace(**{name: value for name, value in fields.items() if hasattr(empty, name)})


def first_access(instruction: dis.Instruction, name: str) -> str:
    """LOAD, STORE, DELETE or nothing. From 3.13 on, one instruction may name two variables."""
    words = instruction.opname.split("_")
    if not {"FAST", "NAME", "GLOBAL"} & set(words) or words[0] == "IMPORT":
        return ""
    verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
    names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
    return next((verb for verb, one in zip(verbs, names) if one == name), "")


def predecessors_in(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, list[int]]:
    before: dict[int, list[int]] = {one.offset: [] for one in instructions}
    handlers = [(one.start, one.end, one.target) for one in getattr(dis.Bytecode(code), "exception_entries", ())]
    for one, following in zip(instructions, [*instructions[1:], None]):
        if following is not None and not one.opname.startswith(ENDS_BLOCK):
            before[following.offset].append(one.offset)
        if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs:
            before[one.argval].append(one.offset)
            if one.opname.startswith("SETUP_"):  # before 3.11
                handlers.append((one.offset, one.argval, one.argval))
    for start, end, target in handlers:
        before[target] += [offset for offset in range(start, end, 2) if offset in before]
    return before


def analyse(code: CodeType, name: str) -> tuple[dict[int, int], set[int], set[int]]:
    """The line of each instruction at which the value is of no use, all lines that are so, and those that name it."""
    instructions = list(dis.get_instructions(code))
    access = {one.offset: first_access(one, name) for one in instructions}
    before = predecessors_in(code, instructions)
    waiting = [offset for offset, verb in access.items() if verb == "LOAD"]
    needed = set(waiting)
    while waiting:
        earlier = [one for one in before[waiting.pop()] if one not in needed and access[one] in ("", "LOAD")]
        needed.update(earlier)
        waiting += earlier
    starts, line = dict(dis.findlinestarts(code)), 0
    lines: dict[int, int] = {}
    for offset in access:
        line = lines[offset] = starts.get(offset, line) or 0
    # What follows a store on its line, such as the jump back of a loop, concerns the new value.
    stored = {lines[offset]: offset for offset in access if access[offset] == "STORE"}
    busy = {lines[offset] for offset in needed if access[offset] or offset < stored.get(lines[offset], offset + 1)}
    unneeded = {offset: 0 if offset in needed else line for offset, line in lines.items()}
    named = {lines[offset] for offset in access if access[offset] in ("LOAD", "STORE")}
    return unneeded, set(lines.values()) - busy - {0}, named


def idle_lines(copy: dict[str, Any]) -> str:
    """If the variable is of no use on the running line: the line that last named it, and all such lines."""
    name, offset, bytecode = copy["name"], copy["offset"], as_compiled(bytes(copy["bytecode"]))
    is_read_within = copy["is_module"] and {name, *READS_ANY} & set(copy["inner_names"])
    if bytecode is None or is_read_within or READS_ANY & set(copy["names"]):
        return ""
    code = rebuilt(copy, bytecode)
    unneeded, idle, named = analyse(code, name)
    line = unneeded[max((one for one in unneeded if one <= offset), default=0)]
    if line not in idle:
        return ""
    # Without an earlier line, the value is from the last turn of a loop, or an argument.
    last = max((one for one in named if one < line), default=max(named, default=code.co_firstlineno))
    return " ".join(map(str, [last, *sorted(idle)]))


if __name__ == "__main__":
    with open(4, "rb") as questions, open(3, "w", buffering=1) as answers:
        questions.seek(0)
        for question in json.load(questions):
            print(idle_lines(question), file=answers)
