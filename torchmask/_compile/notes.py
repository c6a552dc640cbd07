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

_NOT_THE_USERS = tuple(
    f"{Path(each).parent}{os.sep}" for each in (torch.__file__, Path(__file__).parent)
)


@dataclass(frozen=True)
class Entry:
    file: str
    line: int
    reason: str
    advice: str = ""  # what to write in its place

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}. {self.advice}".strip()


class Refusal(Exception):
    """Why a selection cannot be given a fixed shape, and what to write in its place."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


class Failure(NamedTuple):
    """A reason to keep a graph break. The selections among `nodes` are to blame."""

    entry: Entry
    nodes: Sequence[Node]


STATIC_REFUSAL = "torchmask.compile(static=True):"
ASSUMED = ": tracing assumed this under static=True"
DRAWS_DIFFER = "random numbers are drawn for a padded selection, and differ from eager code's"
USE_PACK = (
    "Write rows, count = torchmask.pack(x, mask, size). Only the first `count` rows are real."
)
USE_STATIC = "Pass static=True to make that an assert on the device."
USE_WHERE = "Compute both sides, and choose between them with torch.where."


def entry_at(place: Node | list[FrameSummary], reason: str, advice: str = "") -> Entry:
    """For the innermost line of a node's or a traceback's stack that is not torch's."""
    if isinstance(place, Node):
        found = re.findall(r'File "(.+?)", line (\d+)', place.meta.get("stack_trace") or "")
    else:
        found = [(each.filename, each.lineno) for each in place]
    own = [each for each in found if not each[0].startswith(_NOT_THE_USERS)] or found
    file, line = own[-1] if own else ("<unknown>", 0)
    return Entry(file, int(line or 0), reason, advice)
