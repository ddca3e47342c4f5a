"""memprobe for Python: `inspect()`, and the pytest plugin. PYTEST_DONT_REWRITE"""

from .inspection import Heap, inspect

__all__ = ["Heap", "inspect"]
