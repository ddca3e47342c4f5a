"""Tells where a variable can be deleted, and whether a loop carries its value from one turn to the next.

It finds out by putting `del` into the source, compiling that, and following every way through the result. It runs none
of it. memprobe starts it with the job's interpreter, in a process of its own. It reads its questions as JSON from
descriptor 4, and writes a line of JSON for each to descriptor 3.
"""

from __future__ import annotations

import ast
import dis
import json
import re
from types import CodeType
from typing import Any, Iterator

# Code that uses one of these may read any variable.
READING_FUNCTIONS = {"locals", "globals", "vars", "eval", "exec", "breakpoint"}
READING_ATTRIBUTES = {"f_locals", "f_globals", "set_trace", "embed", "interact"}
# Or it may reach one by its address.
READING_ATTRIBUTES |= {"data_ptr", "addressof", "data_as", "__array_interface__", "__cuda_array_interface__"}
# pandas, numexpr, DuckDB and statsmodels look up the names in a string among their caller's variables.
READS_STRINGS = {"query", "eval", "evaluate", "sql", "execute", "dmatrix", "dmatrices", "from_formula", "ols", "glm"}
ENDS_BLOCK = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACK", "JUMP_ABSOLUTE")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
LINE_OF_DEL = 1_000_000
UNBOUND, BOUND, DELETED = 1, 2, 4


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def accesses(instruction: dis.Instruction, name: str) -> list[str]:
    """Each is LOAD, STORE or DELETE. From 3.13 on, one instruction may name two variables."""
    words = instruction.opname.split("_")
    if not {"FAST", "NAME", "GLOBAL"} & set(words) or words[0] == "IMPORT":
        return []
    verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
    names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
    return [verb for verb, one in zip(verbs, names) if one == name]


def lines_of(code: CodeType) -> dict[int, int]:
    starts, line = dict(dis.findlinestarts(code)), 0
    return {one.offset: (line := starts.get(one.offset, line) or 0) for one in dis.get_instructions(code)}


def successors_in(code: CodeType) -> dict[int, list[int]]:
    instructions = list(dis.get_instructions(code))
    after: dict[int, list[int]] = {one.offset: [] for one in instructions}
    handlers = [(one.start, one.end, one.target) for one in getattr(dis.Bytecode(code), "exception_entries", ())]
    for one, following in zip(instructions, [*instructions[1:], None]):
        if following is not None and not one.opname.startswith(ENDS_BLOCK):
            after[one.offset].append(following.offset)
        if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs:
            after[one.offset].append(one.argval)
            if one.opname.startswith("SETUP_"):  # before 3.11
                handlers.append((one.offset, one.argval, one.argval))
    for start, end, target in handlers:
        for offset in after.keys() & range(start, end, 2):
            after[offset].append(target)
    # In 3.8, the end of a finally block goes back to whatever called it.
    returns = [one.offset + 2 for one in instructions if one.opname == "CALL_FINALLY"]
    for one in instructions:
        after[one.offset] += returns if one.opname == "END_FINALLY" else []
    return after


class Flow:
    """What may have become of the variable at each instruction, in code that has our `del`."""

    def __init__(self, code: CodeType, name: str, is_argument: bool) -> None:
        self.lines = lines_of(code)
        self.verbs = {one.offset: accesses(one, name) for one in dis.get_instructions(code)}
        self.states = dict.fromkeys(self.lines, 0)
        self.broken_lines: set[int] = set()
        self.may_delete_twice = False
        after, waiting = successors_in(code), [(0, BOUND if is_argument else UNBOUND)]
        while waiting:
            offset, state = waiting.pop()
            if state & ~self.states[offset]:
                self.states[offset] |= state
                state = self.step(offset, state)
                waiting += [(following, state) for following in after[offset]]

    def step(self, offset: int, state: int) -> int:
        line = self.lines[offset]
        for verb in self.verbs[offset]:
            is_ours = verb == "DELETE" and line == LINE_OF_DEL
            if verb == "LOAD" and state & DELETED:
                self.broken_lines.add(line)
            if verb == "DELETE" and (state != BOUND if is_ours else state & DELETED):
                self.may_delete_twice = True
            state = {"LOAD": state, "STORE": BOUND, "DELETE": DELETED if is_ours else UNBOUND}[verb]
        return state

    def freed_lines(self) -> set[int]:
        """What follows a store on its line concerns the new value."""
        states: dict[int, int] = {}
        stored = set()
        for offset, line in self.lines.items():
            states[line] = states.get(line, 0) | (0 if line in stored else self.states[offset])
            if "STORE" in self.verbs[offset]:
                stored.add(line)
        return {line for line, state in states.items() if state & DELETED and not state & BOUND} - {0, LINE_OF_DEL}


def blocks_in(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """Its lists of statements, without those of the functions and classes in it."""
    for _, value in ast.iter_fields(node):
        if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
            yield value
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef, ast.expr)):
            yield from blocks_in(child)


def reads_by_text(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id in READING_FUNCTIONS
    if isinstance(node, ast.Attribute):
        return node.attr in READING_ATTRIBUTES or (node.attr == "data" and getattr(node.value, "attr", "") == "ctypes")
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and re.search(rf"@{name}\b", node.value) is not None
    called = getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""
    if not isinstance(node, ast.Call) or called not in READS_STRINGS or not node.args:
        return False
    texts = [str(part.value) for part in ast.walk(node.args[0]) if isinstance(part, ast.Constant)]
    return any(re.search(rf"\b{name}\b", text) for text in texts) or (not texts and called in ("query", "eval"))


class Variable:
    """Raises LookupError if its file no longer has the code that is running."""

    def __init__(self, question: dict[str, Any]) -> None:
        self.name, self.place = question["name"], (question["function"], question["first_line"])
        with open(question["path"], "rb") as file:
            self.tree = ast.parse(file.read())
        self.code = self.compiled()
        table = getattr(self.code, "co_linetable" if hasattr(self.code, "co_linetable") else "co_lnotab")
        if table != bytes(question["line_table"]):
            raise LookupError
        functions = [node for node in ast.walk(self.tree) if isinstance(node, FUNCTIONS)]
        scopes: dict[tuple[str, int], ast.AST] = {
            (node.name, min(one.lineno for one in [node, *node.decorator_list])): node for node in functions
        }
        self.scope = self.tree if self.place[0] == "<module>" else scopes[self.place]
        signature = ast.walk(self.scope.args) if isinstance(self.scope, FUNCTIONS) else ()
        self.is_argument = any(isinstance(node, ast.arg) and node.arg == self.name for node in signature)

    def compiled(self) -> CodeType:
        module = compile(self.tree, "", "exec", dont_inherit=True)
        if self.place[0] == "<module>":
            return module
        return {(one.co_name, one.co_firstlineno): one for one in codes_in(module)}[self.place]

    def is_read_unseen(self) -> bool:
        """A call of `super()` reads the first argument, and any function a script's variable."""
        is_first = self.is_argument and self.code.co_varnames[0] == self.name
        inner = list(codes_in(self.code))[1:] if self.scope is self.tree else []
        return (
            any(reads_by_text(node, self.name) for node in ast.walk(self.scope))
            or (is_first and "super" in self.code.co_names)
            or any(
                "FAST" not in one.opname and accesses(one, self.name) for code in inner for one in dis.Bytecode(code)
            )
        )

    def uses_in(self, node: ast.AST) -> list[ast.Name]:
        return [one for one in ast.walk(node) if isinstance(one, ast.Name) and one.id == self.name]

    def flow_with_del(self, block: list[ast.stmt], position: int) -> Flow:
        statement = ast.parse(f"del {self.name}").body[0]
        block.insert(position, ast.increment_lineno(statement, LINE_OF_DEL - 1))
        try:
            return Flow(self.compiled(), self.name, self.is_argument)
        finally:
            del block[position]

    def places(self) -> Iterator[tuple[list[ast.stmt], int, int, bool]]:
        """Each has its block, its position, its line, and whether it is before that line.

        The last line of a loop or a branch would be taken for a place inside it.
        """
        for block in list(blocks_in(self.scope)):
            for position, (one, following) in enumerate(zip(block, [*block[1:], None]), 1):
                if not self.uses_in(one) or (following is not None and following.lineno == one.end_lineno):
                    continue
                if not any(blocks_in(one)):
                    yield block, position, one.end_lineno or one.lineno, False
                elif following is not None and not getattr(following, "decorator_list", ()):
                    yield block, position, following.lineno, True

    def best_deletion(self, offset: int) -> dict[str, Any]:
        """Of those that are safe and free the value on the running line, the one that frees it for most lines.

        Where `del` might find the variable gone, it can still be set to None.
        """
        lines = lines_of(self.code)
        line = lines[max(one for one in lines if one <= offset)]
        own = [one for one in dis.get_instructions(self.code) if one.offset < offset and lines[one.offset] == line]
        if any("STORE" in accesses(one, self.name) for one in own):
            return {}
        found: list[dict[str, Any]] = []
        for block, position, place, is_before in self.places():
            flow = self.flow_with_del(block, position)
            if not flow.broken_lines and line in flow.freed_lines():
                advice = {"line": place, "is_before": is_before, "needs_none": flow.may_delete_twice}
                found.append({**advice, "lines": sorted(flow.freed_lines())})
        return max(found, key=lambda one: (not one["needs_none"], len(one["lines"])), default={})

    def is_carried(self) -> bool | None:
        """Whether a turn of a loop that sets it reads what the last turn left. None if no loop sets it."""
        loops = [one for block in blocks_in(self.scope) for one in block if isinstance(one, LOOPS)]
        loops = [loop for loop in loops if any(isinstance(use.ctx, ast.Store) for use in self.uses_in(loop))]
        for loop in loops:
            broken = self.flow_with_del(loop.body, len(loop.body)).broken_lines
            if any(loop.lineno <= line <= (loop.end_lineno or 0) for line in broken):
                return True
        return False if loops else None


def answer(question: dict[str, Any]) -> dict[str, Any]:
    try:
        variable = Variable(question)
    except (OSError, SyntaxError, ValueError, LookupError):
        return {}
    if variable.is_read_unseen():
        return {}
    return {"is_carried": variable.is_carried(), **variable.best_deletion(question["offset"])}


if __name__ == "__main__":
    with open(4, "rb") as questions, open(3, "w", buffering=1) as answers:
        questions.seek(0)
        for question in json.load(questions):
            print(json.dumps(answer(question)), file=answers)
