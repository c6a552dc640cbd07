"""What became of one line of the user's code."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary
from typing import NamedTuple

import torch
from torch.fx import Node

from torchmask._compat.faults import Signal

_NOT_THE_USERS = tuple(
    f"{Path(each).parent}{os.sep}" for each in (torch.__file__, Path(__file__).parent)
)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")

Place = Node | list[FrameSummary]


@dataclass(frozen=True)
class Entry:
    file: str
    line: int
    reason: str
    advice: str = ""  # what to write in its place
    called_from: tuple[str, int] | None = None  # the user's own line, if `file` is a library's

    @property
    def caller(self) -> str:
        return "Called from {}:{}.".format(*self.called_from) if self.called_from else ""

    def __str__(self) -> str:
        parts = f"{self.file}:{self.line}: {self.reason}.", self.advice, self.caller
        return " ".join(filter(None, parts))


class Refusal(Signal):
    """Why some code cannot be made static, and what to write in its place."""

    def __init__(self, reason: str, advice: str, place: "Place | None" = None) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.place = reason, advice, place


class Failure(NamedTuple):
    """A reason to keep a graph break. The selections among `nodes` are to blame."""

    entry: Entry
    nodes: Sequence[Node]


STATIC_REFUSAL = "torchmask.compile(static=True):"
OVER_CAPACITY = "a mask selects more positions than capacity allows"
ASSUMED = ": tracing assumed this under static=True"
DRAWS_DIFFER = (
    "random numbers are drawn for a padded selection or on one side of a branch, "
    "and differ from eager code's"
)
USE_PACK = (
    "Write rows, count = torchmask.pack(x, mask, size). Only the first `count` rows are real."
)
USE_A_NUMBER = "Pass the size as a Python number."
USE_A_BACKEND = 'Use backend="inductor" or "aot_eager".'
USE_STATIC = "Pass static=True to make that an assert on the device."
USE_WHERE = "Compute both sides, and choose between them with torch.where."


def entry_at(place: Place, reason: str, advice: str = "") -> Entry:
    """For the innermost line of a node's or a traceback's stack that is not torch's."""
    if isinstance(place, Node):
        found = re.findall(r'File "(.+?)", line (\d+)', place.meta.get("stack_trace") or "")
    else:
        found = [(each.filename, each.lineno) for each in place]
    own = [each for each in found if not each[0].startswith(_NOT_THE_USERS)] or found
    file, line = own[-1] if own else ("<unknown>", 0)
    callers = [(name, int(at or 0)) for name, at in own if not _INSTALLED.search(name)]
    caller = callers[-1] if callers and _INSTALLED.search(file) else None
    return Entry(file, int(line or 0), reason, advice, caller)
