"""What `explain` returns."""

import linecache
from dataclasses import dataclass, field
from pathlib import Path

from torchmask._compile.notes import Entry


@dataclass(frozen=True)
class Report:
    """`static` says that the code is one graph of fixed shapes, with no host sync.

    That is not known of the operators in `unchecked`, which are other libraries'. `hints` say
    why a vocabulary head computes all its rows.
    """

    static: bool
    rewritten: list[Entry]
    remaining: list[Entry]
    unchecked: list[Entry] = field(default_factory=list)
    hints: list[Entry] = field(default_factory=list)

    def __str__(self) -> str:
        rows = [("fixed", each) for each in self.rewritten]
        rows += [("remains", each) for each in self.remaining]
        rows += [("unknown", each) for each in self.unchecked]
        rows += [("hint", each) for each in self.hints]
        places = [f"{Path(each.file).name}:{each.line}" for _, each in rows]
        width = max(map(len, places), default=0)
        scope = " outside the unknown operators" if self.unchecked else ""
        summary = f"static: one graph, fixed shapes, no host sync{scope}"
        lines = [summary if self.static else "not static"]
        for (verdict, each), place in zip(rows, places, strict=True):
            code = linecache.getline(each.file, each.line).strip()
            lines.append(f"{verdict:<8} {place:<{width}}  {code}")
            lines += [
                f"{'':<{width + 11}}{text}"
                for text in (each.reason, each.advice, each.caller)
                if text
            ]
        return "\n".join(lines)
