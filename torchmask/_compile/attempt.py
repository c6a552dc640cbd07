"""One trace of a frame. It captures every selection that has not been refused, and if that does not
work out, refuses the ones to blame and has the frame traced again. A refused selection is a graph
break, exactly as under torch.compile.
"""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import sympy
from torch.fx import Node

from torchmask._compat import frames, symbols
from torchmask._compile.notes import BREAKS_AT_SELECTION, USE_PACK, USE_WHERE, Entry, entry_at
from torchmask._compile.report import Journal

_MOST_REFUSALS = 6  # for one frame, before it captures nothing at all
# Their formulas test for counts of 0 and 1 only to take a shortcut.
_RIGHT_FOR_ANY_COUNT = ("Cumsum", "Var", "Std", "Logsumexp", "Logcumsumexp")


class _Blamed(Exception):
    pass


def _stack(node: Node) -> str:
    return node.meta.get("stack_trace") or ""


class Attempt:
    def __init__(self, journal: Journal, static: bool, pads: bool, explains: bool) -> None:
        self.journal, self.static, self.pads, self.explains = journal, static, pads, explains
        self.captures_scalars = static
        self.captured: dict[Node, Hashable] = {}
        self.rewritten: list[Entry] = []
        self.remaining: list[Entry] = []
        self.graphs = 0
        self._blamed: set[Hashable] = set()
        self._causes: list[Entry] = []

    @property
    def is_plain(self) -> bool:
        """Whether this trace captures only what torch.compile does."""
        return bool(self.frame.memory.get("plain"))

    def captures(self, node: Node, site: Hashable) -> bool:
        if self.is_plain or site in self.journal.refused:
            return False
        self.captured[node] = site
        return True

    def capturing(self) -> Any:
        """For the backend, which runs the captured operators again."""
        return contextlib.nullcontext() if self.is_plain else self.frame.capturing(self.static)

    def give_up(self, failures: Iterable[tuple[Entry, Iterable[Node]]]) -> None:
        """Takes each cause with the nodes that it concerns. Returns only if all of them can stay in
        the graph with sizes that depend on data, since torch.compile would have them there too."""
        for entry, nodes in failures:
            stacks = set(map(_stack, nodes))
            self._blamed |= {site for x, site in self.captured.items() if _stack(x) in stacks}
            (self.remaining if self.is_plain else self._causes).append(entry)
        if self._causes:
            raise _Blamed

    @property
    def raises(self) -> bool:
        return self.static and not self.explains

    def run(self, frame: frames.Frame, trace: Callable[[], None]) -> None:
        self.frame = frame
        try:
            with contextlib.ExitStack() as stack:
                if self.pads and not self.is_plain and (self.static or not frame.must_be_one_graph):
                    stack.enter_context(symbols.answering_guards(frame.shape_env, self._answer))
                if self.static and not self.is_plain:
                    stack.enter_context(frames.capturing_scalars())
                trace()
        except Exception as error:
            if not frames.is_restart(error):
                self._recover(error)
            raise
        if self.explains:
            self.journal.rewritten += self.rewritten
            self.journal.remaining += self.remaining
            if ending := frame.graph_break():
                self._note(_describe_break(*ending))

    def _recover(self, error: Exception) -> None:
        cause = frames.cause_of(error)
        first = next(iter(self.captured), None)
        stack = frames.stack_of(error) or frames.stack_of(cause) or first or []
        causes = self._causes or [_describe_break(str(cause), stack)]
        if symbols.is_lost_count(cause) or (self.graphs and symbols.is_guard_on_a_count(cause)):
            reason = "torch cannot trace this without the count of a selection"
            causes = self._causes = [entry_at(first or self.frame.place(), reason, USE_PACK)]
        if self.raises:
            if self._causes or frames.is_graph_break(error):
                frames.refuse("\n".join(["torchmask.compile(static=True):", *map(str, causes)]))
            return
        for each in causes:
            self._note(each)
        if self.is_plain or not (self.captured or self.graphs):
            return
        memory = self.frame.memory
        memory["refusals"] = memory.get("refusals", 0) + 1
        memory["plain"] = not self._blamed or memory["refusals"] > _MOST_REFUSALS
        self.journal.refused |= self._blamed or set(self.captured.values())
        frames.trace_again(self.frame)

    def _note(self, entry: Entry | None) -> None:
        if entry and self.explains:
            self.journal.remaining.append(entry)

    def _answer(self, condition: Any) -> tuple[bool, bool] | None:
        """Takes two counts to be equal, and, for torch's own code, a count to be more than 1."""
        counts = symbols.counts_in(condition)
        if not all(each.is_integer for each in counts):
            return None
        compares_counts = isinstance(condition, (sympy.Eq, sympy.Ne)) and all(
            map(symbols.counts_in, condition.args)
        )
        if compares_counts and len(counts) > 1:
            return isinstance(condition, sympy.Eq), True
        if not (self.frame.in_operator or self.graphs):
            return None
        others = dict.fromkeys(condition.free_symbols - counts, sympy.Integer(2))
        truths = {
            condition.xreplace(others | dict.fromkeys(counts, sympy.Integer(n)))
            for n in (2, 3, 2**30)
        }
        if truths not in ({sympy.true}, {sympy.false}):
            return None
        formula = symbols.backward_node_name() or ""
        return sympy.true in truths, not formula.startswith(_RIGHT_FOR_ANY_COUNT)


def _describe_break(message: str, place: Any) -> Entry:
    first = next(iter(message.strip().splitlines()), "")
    if re.search("ata-dependent (branch|jump)|guard on data-dependent|generic_jump", message):
        return entry_at(place, "Python branches on data", USE_WHERE)
    if "Dynamic shape operator" in message:
        return entry_at(place, BREAKS_AT_SELECTION, USE_PACK)
    if "Tensor.item" in message or "Data dependent operator" in message or "tolist" in first:
        return entry_at(
            place,
            "a number is read from a tensor",
            "Keep it as a 0-dim tensor, or pass static=True.",
        )
    return entry_at(
        place, f"dynamo cannot trace this: {first[:120]}", "Move it out of the compiled function."
    )
