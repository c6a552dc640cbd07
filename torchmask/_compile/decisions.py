"""The one record of what a backend has decided, by site. It lasts until torch.compiler.reset()."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from torchmask._compat.frames import Site
from torchmask._compile.branches.refusals import Plan
from torchmask._compile.notes import Entry
from torchmask._compile.report import Report


class Verdict(Enum):
    FIXED = "it has a fixed shape"
    REFUSED = "it is left to torch.compile from now on"
    UNCHECKED = "it is another library's operator, which may sync unseen"
    HINT = "it has a fixed shape, but does more work than it need"
    WAITS = "it is in the graph, and has the host read from a tensor"
    WAITS_ELSEWHERE = "it would on a GPU"
    REMAINS = "it breaks the graph or needs the host, and torchmask had no choice"


class Decision(NamedTuple):
    verdict: Verdict
    cause: Entry  # may name another line: that of an operator with no rule, say


class Decisions:
    def __init__(self) -> None:
        self._by_site: dict[Site, Decision] = {}
        self.plans: dict[Site, Plan] = defaultdict(Plan)  # by frame
        self.zero_gradients: dict[str, None] = {}  # by name, in order
        self.has_warned_of_a_fault = False

    def refuse(self, site: Site, cause: Entry) -> None:
        """`site` is that of a selection, or that of a whole frame."""
        self._by_site[site] = Decision(Verdict.REFUSED, cause)

    def is_refused(self, site: Site) -> bool:
        return site in self._by_site and self._by_site[site].verdict is Verdict.REFUSED

    def is_refused_line(self, file: str, line: int | None) -> bool:
        return any(self.is_refused(site) for site in self._by_site if site[:2] == (file, line))

    def note(self, verdict: Verdict, entries: Iterable[Entry]) -> None:
        """What only `explain` reads."""
        for entry in entries:
            self._by_site.setdefault(
                Site(entry.file, entry.line, verdict), Decision(verdict, entry)
            )

    def report(self) -> Report:
        remaining = self._first_for_each_line(Verdict.REFUSED, Verdict.REMAINS)
        kinds = Verdict.FIXED, Verdict.UNCHECKED, Verdict.HINT
        fixed, unchecked, hints = map(self._first_for_each_line, kinds)
        waits, elsewhere = map(self._first_for_each_line, (Verdict.WAITS, Verdict.WAITS_ELSEWHERE))
        is_static, zeros = not (remaining or waits), list(self.zero_gradients)
        return Report(is_static, fixed, remaining, unchecked, hints, waits + elsewhere, zeros)

    def _first_for_each_line(self, *verdicts: Verdict) -> list[Entry]:
        first: dict[tuple[str, int], Entry] = {}
        for verdict, cause in self._by_site.values():
            if verdict in verdicts:
                first.setdefault((cause.file, cause.line), cause)
        return [first[place] for place in sorted(first)]
