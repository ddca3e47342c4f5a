"""Runs first in each Python process that `run` guards, or `fit` simulates a GPU for. It imports only built-in
modules."""

import sys
from _io import open  # a test may have replaced the built-in one by the time of `load`

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any, Callable

# Each is told of the thread that a fault has stopped within an operator.
fault_listeners: "list[Callable[[int], None]]" = []


def start(unset: int, record_file: bytes, simulates: int) -> None:
    if simulates:
        simulation = load("simulation")
        simulation["leave_if_another_rank"]()
        sys.meta_path.insert(0, AfterTorchImport(simulation["start"]))
    if unset or record_file:
        sys.meta_path.insert(
            0, AfterTorchImport(lambda: load("modes")["start"](load, unset, record_file, fault_listeners))
        )


def load(name: str) -> "dict[str, Any]":
    """Runs a script beside this one, which leaves no trace in sys.modules or on the disk."""
    script = f"{start.__code__.co_filename.rpartition('/')[0]}/{name}.py"
    scope = {"__name__": f"memprobe_{name}", "__file__": script}
    with open(script, "rb") as source:
        exec(compile(source.read(), script, "exec"), scope)
    return scope


def running_operator(thread: int) -> str:
    """The innermost operator that the thread has called through torch.ops."""
    for listener in fault_listeners:
        listener(thread)
    frame: FrameType | None = sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_code.co_filename.endswith("/torch/_ops.py"):
            operator = frame.f_locals.get("self")
            fields = getattr(operator, "__dict__", {})
            if "_qualified_op_name" in fields:
                return str(fields["_qualified_op_name"])
            if "_schema" in fields:
                return ".".join(filter(None, (fields["_schema"].name, fields["_schema"].overload_name)))
        frame = frame.f_back
    return ""


class AfterTorchImport:
    """Calls a function as soon as torch has been imported."""

    def __init__(self, function: "Callable[[], None]") -> None:
        self.function = function

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "torch":
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_watch(module: "ModuleType") -> None:
            del spec.loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            self.function()

        spec.loader.exec_module = execute_and_watch
        return spec  # type: ignore[no-any-return]
