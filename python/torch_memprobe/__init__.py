"""memprobe for Python: `inspect()`, and the pytest plugin. PYTEST_DONT_REWRITE"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .inspection import Heap, inspect

__all__ = ["Heap", "inspect"]


def __getattr__(name: str) -> object:
    """Every run of pytest imports this package, so the rest waits until it is used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import inspection

    return getattr(inspection, name)
