"""The blocks and counts of csrc/accelerate."""

import ctypes
from collections.abc import Iterator
from typing import Any

from torchmask._library import PATH

_library = ctypes.PyDLL(str(PATH))
_Names = ctypes.c_char_p * 2

open_block, close_block = _library.torchmask_open_block, _library.torchmask_close_block
open_block.argtypes = close_block.argtypes = [ctypes.c_int64]
open_block.restype = close_block.restype = None
# A block that keeps no count. It opens, and says so, only where no other is open.
open_own_block, close_own_block = (
    _library.torchmask_open_own_block,
    _library.torchmask_close_own_block,
)
open_own_block.restype, close_own_block.restype = ctypes.c_bool, None
_take_count = _library.torchmask_take_count
_take_count.argtypes, _take_count.restype = [ctypes.c_int64, _Names], ctypes.c_int64


def take_counts(report: int) -> Iterator[tuple[str, str | None, int]]:
    """Each operator, reason and count since the last call. A served call has no reason."""
    names: Any = _Names()
    while count := _take_count(report, names):
        yield names[0].decode(), names[1] and names[1].decode(), count
