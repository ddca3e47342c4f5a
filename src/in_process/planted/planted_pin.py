"""Pin functions for the selftest: a correct one, and two with a planted fault."""

from collections.abc import Callable
from typing import Any


def _rebuild(data: Any, pin: Callable[[Any], Any]) -> Any:
    if hasattr(data, "pin_memory"):
        return data.pin_memory()
    if isinstance(data, dict):
        return {key: pin(item) for key, item in data.items()}
    if hasattr(data, "_fields"):
        return type(data)(*map(pin, data))
    if isinstance(data, (list, tuple)):
        return type(data)(map(pin, data))
    return data


def pin_correctly(data: Any) -> Any:
    return _rebuild(data, pin_correctly)


def forget_to_return(data: Any) -> Any:
    """Rebuilds a namedtuple and drops it, as torchdata 0.6.0 did."""
    rebuilt = _rebuild(data, forget_to_return)
    return None if hasattr(data, "_fields") else rebuilt


def skip_dicts(data: Any) -> Any:
    return data if isinstance(data, dict) else _rebuild(data, skip_dicts)
