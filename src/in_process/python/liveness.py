"""Tells from a function's bytecode where one of its variables will not be read again.

It imports only what `dis` has, so that the program's modules stay the same.
"""

import dis
from types import CodeType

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

known: "dict[tuple[str, int, bytes, str], tuple[dict[int, int], set[int], set[int]]]" = {}


def is_named_within(code: CodeType, name: str) -> bool:
    inner = [one for one in code.co_consts if type(one) is CodeType]
    return any({name, *READS_ANY} & set(one.co_names) or is_named_within(one, name) for one in inner)


def first_access(instruction: dis.Instruction, name: str) -> str:
    """LOAD, STORE, DELETE or nothing. From 3.13 on, one instruction may name two variables."""
    words = instruction.opname.split("_")
    if not {"FAST", "NAME", "GLOBAL"} & set(words) or words[0] == "IMPORT":
        return ""
    verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
    names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
    return next((verb for verb, one in zip(verbs, names) if one == name), "")


def predecessors_in(code: CodeType, instructions: "list[dis.Instruction]") -> "dict[int, list[int]]":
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


def analyse(code: CodeType, name: str) -> "tuple[dict[int, int], set[int], set[int]]":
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


def idle_lines(code: CodeType, name: str, offset: int, module: "dict[str, object]") -> str:
    """If the variable is of no use on the line of that instruction: the line that last named it, and all such lines."""
    if code.co_name == "<module>":
        # Other modules may read it, or a notebook's later cells.
        is_script = module.get("__name__") == "__main__" and module.get("__file__", "<string>") == code.co_filename
        if not is_script or is_named_within(code, name):
            return ""
    if READS_ANY & set(code.co_names) or name in code.co_cellvars + code.co_freevars:
        return ""
    key = code.co_filename, code.co_firstlineno, code.co_code, name
    if key not in known:
        known[key] = analyse(code, name)
    unneeded, idle, named = known[key]
    line = unneeded[max((one for one in unneeded if one <= offset), default=0)]
    if line not in idle:
        return ""
    # Without an earlier line, the value is from the last turn of a loop, or an argument.
    last = max((one for one in named if one < line), default=max(named, default=code.co_firstlineno))
    return " ".join(map(str, [last, *sorted(idle)]))
