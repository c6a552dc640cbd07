"""What `explain` returns."""

import linecache
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

from torchmask._compile.notes import BREAKS_AT_SELECTION, Entry


@dataclass(frozen=True)
class Report:
    """`static` says that the code is one graph of fixed shapes, with no host sync."""

    static: bool
    rewritten: list[Entry]
    remaining: list[Entry]

    def __str__(self) -> str:
        rows = [("fixed", each) for each in self.rewritten]
        rows += [("remains", each) for each in self.remaining]
        places = [f"{Path(each.file).name}:{each.line}" for _, each in rows]
        width = max(map(len, places), default=0)
        lines = ["static: one graph, fixed shapes, no host sync" if self.static else "not static"]
        for (verdict, each), place in zip(rows, places, strict=True):
            code = linecache.getline(each.file, each.line).strip()
            lines.append(f"{verdict:<8} {place:<{width}}  {code}")
            lines += [f"{'':<{width + 11}}{text}" for text in (each.reason, each.advice) if text]
        return "\n".join(lines)


@dataclass
class Journal:
    """What a backend has learnt over all its frames. Only `explain` fills the lists."""

    refused: set[Hashable] = field(default_factory=set)
    rewritten: list[Entry] = field(default_factory=list)
    remaining: list[Entry] = field(default_factory=list)

    def report(self) -> Report:
        # A refused selection breaks the graph, which says less than the reason for the refusal.
        causes = [each for each in self.remaining if each.reason != BREAKS_AT_SELECTION]
        remaining = _one_for_each_line(causes if self.refused and causes else self.remaining)
        return Report(not remaining, _one_for_each_line(self.rewritten), remaining)


def _one_for_each_line(entries: list[Entry]) -> list[Entry]:
    first = {(each.file, each.line): each for each in reversed(entries)}
    return [first[place] for place in sorted(first)]
