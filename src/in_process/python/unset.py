"""`memprobe run --unset`: finds results that depend on memory that was never written.

The guard heap fills new tensors with a mark. When an operator is given a tensor that still holds it, the operator is
first run on copies, with other values in place of the mark. If its result follows those values, and does not merely
hold them, it has computed with unset memory.
"""

from __future__ import annotations

import ctypes
from typing import Any, Callable, Iterator

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

MARK = 0x7FFA
WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
MARKS = {size: int.from_bytes(MARK.to_bytes(2, "little") * (size // 2), "little") for size in WORDS}
FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Narrower integers hold the mark by chance too often.
INTEGERS = {torch.int32, torch.int64}
# Every dtype holds the floats exactly, and the integers are valid as indices.
STAND_INS = ((-1.5, 0), (2.5, 1))
# These read no element of their arguments, and are too common to try.
NEVER_READ = {"fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "set_", "resize_", "resize_as_"}

library = ctypes.CDLL(None)
library.memprobe_report_unset.argtypes = [ctypes.c_size_t, ctypes.c_char_p]


def is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if not value.is_cpu or value.layout != torch.strided or value.is_nested or value._is_zerotensor():
        return False
    return bool(torch._C._has_storage(value)) and value.data_ptr() != 0 and not (value.is_conj() or value.is_neg())


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    return as_reals(tensor).view(WORDS[as_reals(tensor).element_size()])


def can_hold_mark(value: Any) -> bool:
    return is_plain(value) and (value.dtype in FLOATS or value.dtype in INTEGERS or value.is_complex())


def unset_elements(value: Any) -> torch.Tensor | None:
    """Where the tensor holds the mark, if it does at all."""
    if not can_hold_mark(value):
        return None
    words = as_words(value)
    marked = words.eq(MARKS[words.element_size()])
    count = int(torch.count_nonzero(marked))
    # Of a billion random 32-bit integers, one may well be the mark.
    by_chance = value.dtype == torch.int32 and count * 2**20 < words.numel()
    return marked if count != 0 and not by_chance else None


def stand_in(tensor: torch.Tensor, turn: int) -> float:
    return STAND_INS[turn][tensor.dtype in INTEGERS]


def written_arguments(operator: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield args[position] if position < len(args) else kwargs.get(argument.name)


def results_of(operator: Any, returned: Any, args: Any, kwargs: Any) -> list[Any]:
    return list(tree_flatten([returned, list(written_arguments(operator, args, kwargs))])[0])


class Trial:
    """One call that was given unset elements."""

    def __init__(self, operator: Any, args: Any, kwargs: Any, unset: dict[int, torch.Tensor]) -> None:
        self.operator, self.args, self.kwargs, self.unset = operator, args, kwargs, unset

    def run(self, turn: int) -> list[Any] | None:
        """The results with that turn's stand-ins; None when the operator refuses them."""

        def copied(value: Any) -> Any:
            if isinstance(value, torch.Generator):
                generator = torch.Generator(value.device)
                generator.set_state(value.get_state())
                return generator
            if id(value) not in self.unset:
                # Some operators, such as batch_norm, write to arguments that their schema does not mark.
                return value.clone() if is_plain(value) else value
            copy = value.clone()
            as_reals(copy).masked_fill_(self.unset[id(value)], stand_in(value, turn))
            return copy

        args, kwargs = tree_map(copied, (self.args, self.kwargs))
        random_state = torch.get_rng_state()
        try:
            return results_of(self.operator, self.operator(*args, **kwargs), args, kwargs)
        except (RuntimeError, IndexError, ValueError):
            return None
        finally:
            torch.set_rng_state(random_state)

    def moved_elements(self) -> list[torch.Tensor | None] | None:
        """For each result, where it merely holds an unset element. None when it is computed from one."""
        first, second = self.run(0), self.run(1)
        if first is None or second is None:
            return []
        moved = [differences(a, b) for a, b in zip(first, second)]
        if all(where is None or holds_stand_ins(a, b, where) for a, b, where in zip(first, second, moved)):
            return moved
        # A result that differs from run to run tells nothing.
        again = self.run(0)
        return None if again is not None and all(differences(a, b) is None for a, b in zip(first, again)) else []


def differences(a: Any, b: Any) -> torch.Tensor | None:
    """Where two results differ, if they do."""
    if not (is_plain(a) and is_plain(b)) or a.is_quantized:
        differ = isinstance(a, (bool, int, float, complex)) and a != b and (a == a or b == b)
        return torch.tensor(True) if differ or getattr(a, "shape", None) != getattr(b, "shape", None) else None
    if a.shape != b.shape:
        return torch.tensor(True)
    a, b = as_reals(a), as_reals(b)
    where = a.ne(b) & (a.eq(a) | b.eq(b))
    return where if bool(where.any()) else None


def holds_stand_ins(a: Any, b: Any, where: torch.Tensor) -> bool:
    if not can_hold_mark(a) or a.shape != b.shape:
        return False
    return all(bool(as_reals(one)[where].eq(stand_in(one, turn)).all()) for turn, one in enumerate((a, b)))


def is_worth_trying(operator: Any) -> bool:
    """Only LibTorch's own operators are known to do nothing but compute. Views read no element."""
    schema = operator._schema
    namespace, _, name = schema.name.partition("::")
    is_view = any(one.alias_info is not None and not one.alias_info.is_write for one in schema.returns)
    return namespace == "aten" and not is_view and name not in NEVER_READ and not name.endswith("_like")


def report(tensor: torch.Tensor, where: torch.Tensor, name: str) -> None:
    reals = as_reals(tensor)
    offset = sum(index * stride for index, stride in zip(where.nonzero()[0].tolist(), reals.stride()))
    library.memprobe_report_unset(reals.data_ptr() + offset * reals.element_size(), name.encode())


def clear(tensor: torch.Tensor, where: torch.Tensor) -> None:
    """Zeros take the place of what was reported, so that the NaN does not spread to every later line."""
    words = as_words(tensor.data)
    for dimension, stride in enumerate(words.stride()):
        if stride == 0:
            words, where = words.narrow(dimension, 0, 1), where.narrow(dimension, 0, 1)
    words.masked_fill_(where, 0)


class UnsetMode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, on_finding: Callable[[torch.Tensor, torch.Tensor, str], None] = report) -> None:
        super().__init__()
        self.on_finding = on_finding
        self.worth_trying: dict[Any, bool] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator not in self.worth_trying:
            self.worth_trying[operator] = hasattr(operator, "_schema") and is_worth_trying(operator)
        values = tree_flatten((args, kwargs))[0] if self.worth_trying[operator] else []
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        found = {id(one): unset_elements(one) for one in tensors} if all(map(is_plain, tensors)) else {}
        unset = {key: where for key, where in found.items() if where is not None}
        if not unset:
            return operator(*args, **kwargs)

        moved = Trial(operator, args, kwargs, unset).moved_elements()
        if moved is None:
            culprits = [one for one in tensors if id(one) in unset]
            name = ".".join(filter(None, (operator._schema.name, operator._schema.overload_name)))
            self.on_finding(culprits[0], unset[id(culprits[0])], name)
            for one in culprits:
                clear(one, unset[id(one)])
        returned = operator(*args, **kwargs)
        # A conversion to another dtype keeps an element unset, but not its mark.
        for result, where in zip(results_of(operator, returned, args, kwargs), moved or []):
            if where is not None:
                as_words(result).masked_fill_(where, MARKS[as_words(result).element_size()])
        return returned


def prove() -> bool:
    findings: list[str] = []
    with UnsetMode(lambda tensor, where, name: findings.append(name)):
        torch.empty(4, device="cpu").fill_(1).mul(2)
        torch.empty(4, device="cpu").clone().mul(2)
    return len(findings) == 1


def checked_tolist(tensor: torch.Tensor, tolist: Any = torch.Tensor.tolist) -> Any:
    """This one way to read a tensor calls no operator."""
    with no_dispatch():
        where = unset_elements(tensor)
        if where is not None:
            report(tensor, where, "")
            clear(tensor, where)
    return tolist(tensor)


def start() -> type[UnsetMode] | None:
    """Returns the class of the mode for each thread to enter, if it works."""
    if not prove():
        return None
    library.memprobe_unset_proven()
    torch.Tensor.tolist = checked_tolist
    return UnsetMode
