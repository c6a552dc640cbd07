"""One trace of one frame.

It captures every selection that has not been refused. If a later stage reports a failure, the
selections to blame are refused and the frame is traced again. A refused selection is a graph break,
exactly as under torch.compile. Where there is none to blame, the whole frame is refused: it is then
traced as torch.compile would, with nothing captured and nothing assumed. If the backend fails even
then, the early rewrites are refused too, since torch.compile may get by without them.
"""

import contextlib
from collections.abc import Callable, Iterable
from traceback import FrameSummary
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from torchmask._compat import frames, joint, symbols
from torchmask._compat.frames import Frame, Site
from torchmask._compile import assumptions
from torchmask._compile.decisions import Verdict
from torchmask._compile.graph import counts_of, site_of, tag_with_site
from torchmask._compile.notes import (
    STATIC_REFUSAL,
    USE_PACK,
    USE_STATIC,
    USE_WHERE,
    Entry,
    Failure,
    entry_at,
)

if TYPE_CHECKING:
    from torchmask._compile import Backend

_BREAKS = {
    "branch": ("Python branches on data", USE_WHERE),
    "selection": ("the graph breaks at this selection", USE_PACK),
    "number": ("a number is read from a tensor", "Keep it as a 0-dim tensor, or pass static=True."),
}


class _TraceAgain(Exception):
    """Ends a trace from inside the backend. Dynamo and inductor wrap it on its way out."""


class Trace:
    def __init__(self, backend: "Backend", frame: Frame) -> None:
        self.backend, self.frame, self.decisions = backend, frame, backend.decisions
        self.captures_scalars = backend.static
        self.is_frame_refused = self.decisions.is_refused(frame.site)
        self._site_of_rewrites = frame.site._replace(part=(frame.site.part, "rewrites"))
        self.may_rewrite = not self.decisions.is_refused(self._site_of_rewrites)
        self.has_reached_backend = False
        self.captured: dict[Node, Site] = {}
        self.visible_to_python: list[Failure] = []
        self.fixed: list[Entry] = []
        self._remaining: list[Entry] = []
        self._failures: list[Failure] = []

    # While dynamo traces

    def run(self, trace: Callable[[], None]) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for hook in self._hooks():
                    stack.enter_context(hook)
                trace()
        except Exception as error:
            if not frames.is_restart(error):
                self._recover_from(error)
            raise
        self.decisions.note(Verdict.FIXED, self.fixed)
        self.decisions.note(Verdict.REMAINS, self._remaining)
        if ending := self.frame.graph_break():
            self._note_break(*ending)

    def _hooks(self) -> Iterable[Any]:
        backend, shape_env = self.backend, self.frame.shape_env
        if not backend.static:
            yield symbols.watching_guards(shape_env, self._observe_guard)
        if self.is_frame_refused:
            return
        if backend.static:
            yield frames.capturing_scalars()
        if backend.pads and (backend.static or not self.frame.must_be_one_graph):
            yield symbols.answering_guards(shape_env, self._decide_guard)

    def captures(self, node: Node) -> bool:
        site = self.frame.current_site()
        if self.is_frame_refused or self.decisions.is_refused(site):
            return False
        if not self.backend.static and self.frame.a_caller_may_catch():
            return False
        self.captured[node] = site
        return True

    def observe(self, node: Node, operands: Any, result: Any) -> None:
        if not symbols.has_counts(self.frame.shape_env):
            return
        given, counts = map(symbols.original_counts_in, (operands, [operands, result]))
        if node in self.captured or counts - given:  # with fullgraph=True, dynamo captures too
            tag_with_site(node, self.frame.current_site())
        if self.backend.static or not counts:
            return
        if self.frame.may_catch():
            self._python_sees(counts, "an error on a count could be caught here")
        elif assumptions.is_visible_arithmetic(node, joint.leaves(operands)):
            self._python_sees(counts, "Python compares a count, or could fail on one")

    @property
    def _is_in_python(self) -> bool:
        return not (self.frame.in_operator or self.has_reached_backend)

    def _observe_guard(self, counts: set[Any]) -> None:
        if self._is_in_python:
            self._python_sees(counts, "Python branches on a count")

    def _python_sees(self, counts: set[Any], reason: str) -> None:
        selections = [node for node in self.captured if counts & counts_of(node)]
        entry = entry_at(self.frame.current_stack(), reason, USE_STATIC)
        self.visible_to_python.append(Failure(entry, selections))

    def _decide_guard(self, condition: Any) -> symbols.Answer | None:
        if not self._is_in_python:
            return assumptions.for_an_operator(condition)
        return assumptions.that_counts_are_equal(condition) if self.backend.static else None

    # While the backend runs

    def capturing(self) -> Any:
        """For the backend, which runs the captured operators again."""
        if self.is_frame_refused:
            return contextlib.nullcontext()
        return self.frame.capturing(self.captures_scalars)

    def retry_without(self, failures: Iterable[Failure]) -> None:
        """Ends this trace if there is a failure. In a refused frame it only notes them, since what
        is in that graph would be in torch.compile's too."""
        if self.is_frame_refused:
            self._remaining += [each.entry for each in failures]
            return
        self._failures += failures
        if self._failures:
            raise _TraceAgain

    # After a trace has failed

    def _recover_from(self, error: Exception) -> None:
        """Has the frame traced again, or refuses it. Returns if `error` is not of our making."""
        cause = frames.cause_of(error)
        if frames.turn_off_if_misfit(cause):
            self.frame.trace_again()
        first_selection = next(iter(self.captured), None)
        failures = self._failures
        stack = frames.stack_of(error) or frames.stack_of(cause)
        if self._is_about_a_count(cause):
            reason = "torch cannot trace this without the count of a selection"
            place = stack or first_selection or self.frame.current_stack()
            failures = [Failure(entry_at(place, reason, USE_PACK), [])]
        elif self.has_reached_backend and frames.is_write_to_a_saved_tensor(cause):
            reason = "a tensor that backward needs is written in place; torch's warning says which"
            place = first_selection or self.frame.current_stack()
            failures = [Failure(entry_at(place, reason, "Write to a clone() of it."), [])]
        of_dynamo = _describe_break(str(cause), stack or self.frame.current_stack())
        if self.backend.static and not self.backend.explains:
            if failures or frames.is_graph_break(error) or symbols.is_guard_on_a_count(error):
                entries = [each.entry for each in failures] or [of_dynamo]
                frames.refuse("\n".join([STATIC_REFUSAL, *map(str, entries)]))
        elif self.is_frame_refused and self.fixed:
            self.decisions.refuse(self._site_of_rewrites, of_dynamo)
            self.frame.trace_again()
        elif self.is_frame_refused or not (self.captured or self.has_reached_backend):
            self._note_break(str(cause), stack)
        else:
            self._refuse_sites(failures or [Failure(of_dynamo, [])])
            self.frame.trace_again()

    def _is_about_a_count(self, error: BaseException) -> bool:
        if symbols.is_lost_count(error):
            return True
        if self.has_reached_backend:
            return symbols.is_about_a_count(error, self.frame.shape_env)
        has_counts = bool(symbols.counts_in(self.frame.last_operands))
        return has_counts and frames.is_error_of_an_operator(error)

    def _refuse_sites(self, failures: list[Failure]) -> None:
        captured = set(self.captured.values())
        blamed = {
            site: entry
            for entry, nodes in reversed(failures)
            for site in captured.intersection(map(site_of, nodes))
        }
        if not blamed:
            blamed = dict.fromkeys(captured or [self.frame.site], failures[0].entry)
        for site, entry in blamed.items():
            self.decisions.refuse(site, entry)
        self.decisions.note(Verdict.REMAINS, (each.entry for each in failures))

    def _note_break(self, message: str, stack: list[FrameSummary]) -> None:
        """The break at a refused selection says less than the reason for the refusal."""
        if not (stack and self.decisions.is_refused_line(stack[-1].filename, stack[-1].lineno)):
            self.decisions.note(Verdict.REMAINS, [_describe_break(message, stack)])


def _describe_break(message: str, stack: list[FrameSummary]) -> Entry:
    first_line = message.strip().partition("\n")[0]
    other = f"dynamo cannot trace this: {first_line[:120]}", "Move it out of the compiled function."
    return entry_at(stack, *_BREAKS.get(frames.kind_of_break(message), other))
