"""An iterator over a dict that can be copied and put back, and that still sees later writes.

From torch 2.13 on, dynamo holds Python's own, whose copy is a list of the values of that moment.
"""

import copy
import gc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Cursor:
    table: dict[Any, Any]
    view: str
    size: int
    keys_left: tuple[Any, ...]
    owners: list[Any] = field(default_factory=list)  # the table's variable; copies share the list

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if len(self.table) != self.size or any(x not in self.table for x in self.keys_left[:1]):
            raise RuntimeError("dictionary changed size during iteration")
        if not self.keys_left:
            raise StopIteration
        key, self.keys_left = self.keys_left[0], self.keys_left[1:]
        value = self.table[key]
        return {"keys": key, "values": value, "items": (key, value)}[self.view]

    def __length_hint__(self) -> int:
        return len(self.keys_left)

    @property
    def place(self) -> tuple[int, int]:
        return id(self.table), len(self.keys_left)


@dataclass(eq=False)
class Counted:
    """For one that cannot be put back, so that it shows whether a side has advanced it."""

    source: Iterator[Any]
    taken: int = 0

    def __iter__(self) -> "Counted":
        return self

    def __next__(self) -> Any:
        self.taken += 1
        return next(self.source)


def _identities(items: Iterator[Any]) -> list[Any]:
    return [list(map(id, x)) if type(x) is tuple else id(x) for x in copy.copy(items)]


def install_cursor(variable: Any) -> None:
    """If `variable` is dynamo's iterator over a dict."""
    running = vars(variable).get("_iter")
    if not isinstance(running, Iterator) or isinstance(running, (Cursor, Counted)):
        return
    variable._iter = Counted(running)
    if not type(running).__name__.startswith(("dict_", "odict_")):  # as over `vars(module)`
        return
    table = next((each for each in gc.get_referents(running) if isinstance(each, dict)), {})
    left = _identities(running)
    keys = tuple(table)[len(table) - len(left) :]
    cursor = Cursor(table, variable.view_type, len(table), keys)
    if _identities(cursor) == left:  # a reversed one is not
        variable._iter = cursor
