"""What `explain` returns."""

import linecache
from dataclasses import dataclass
from pathlib import Path

from torchmask._compile.notes import Entry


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
