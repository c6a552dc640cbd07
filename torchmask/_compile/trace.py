"""One trace of one frame.

It captures every selection, and under static=True every branch, that has not been refused. If a
later stage reports a failure, the sites to blame are refused and the frame is traced again. A
refused site is a graph break, exactly as under torch.compile. Where there is none to blame, the
whole frame is refused: it is then traced as torch.compile would, with nothing captured and nothing
assumed. If the backend fails even then, the early rewrites are refused too, since torch.compile may
get by without. After an error in torchmask's own code, the frame is not steered at all.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from traceback import FrameSummary
from typing import TYPE_CHECKING, Any, NoReturn

from torch.fx import Node

from torchmask._compat import faults, frames, joint, symbols, variables
from torchmask._compat.dynamo import example_of
from torchmask._compat.frames import Frame, Site
from torchmask._compile import assumptions, causes, effects
from torchmask._compile.branches.director import Director
from torchmask._compile.decisions import Verdict
from torchmask._compile.graph import FUNCTION, counts_of, site_of, tag_with_site
from torchmask._compile.notes import (
    DRAWS_DIFFER,
    STATIC_REFUSAL,
    USE_STATIC,
    Entry,
    Failure,
    Refusal,
    entry_at,
)
from torchmask._compile.serving import serve_running_function, uses_a_mask
from torchmask._compile.substitutes import substitute

if TYPE_CHECKING:
    from torchmask._compile import Backend


class _TraceAgain(faults.Signal):
    """Ends a trace from inside the backend. Dynamo and inductor wrap it on its way out."""


def trace_for(backend: "Backend", frame: Frame) -> "Trace | None":
    is_left_to_torch = backend.decisions.is_refused(_part_of(frame, "steering"))
    return Trace(backend, frame) if backend.fits_this_torch and not is_left_to_torch else None


def _part_of(frame: Frame, name: str) -> Site:
    """Under which something is refused for a whole frame."""
    return frame.site._replace(part=(frame.site.part, name))


class Trace:
    def __init__(self, backend: "Backend", frame: Frame) -> None:
        self.backend, self.frame, self.decisions = backend, frame, backend.decisions
        self.captures_scalars = backend.static
        self.is_frame_refused = self.decisions.is_refused(frame.site)
        self._site_of_rewrites = _part_of(frame, "rewrites")
        self.may_rewrite = not self.decisions.is_refused(self._site_of_rewrites)
        self.has_reached_backend = self.is_rewriting = False
        self.captured: dict[Node, Site] = {}
        self.visible_to_python: list[Failure] = []
        self.fixed: list[Entry] = []
        self.unchecked: list[Entry] = []
        self.hints: list[Entry] = []
        self.waits: list[Entry] = []
        self.waits_elsewhere: list[Entry] = []
        self.guesses: dict[Any, str] = {}  # each fact, with the function that asked about it
        self._running = ""  # the function that dynamo traces
        self._remaining: list[Entry] = []
        self._failures: list[Failure] = []
        self._unfinished_operands: Any = None  # of a node that has failed
        self._first_selection: list[FrameSummary] = []  # for an error that has no line of its own
        self.branches: Director | None = None
        if backend.static and not self.is_frame_refused:
            plan = self.decisions.plans[frame.site]
            self.branches = Director(frame, plan, self.decisions.is_refused, backend.pads)

    # While dynamo traces

    def run(self, trace: Callable[[], None]) -> None:
        try:
            with faults.own_code():
                self._run_with_hooks(trace)
        except faults.Fault as fault:
            self._recover_from_a_fault(fault.error)

    def _run_with_hooks(self, trace: Callable[[], None]) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for hook in self._hooks():
                    stack.enter_context(hook)
                trace()
        except Exception as error:
            if not frames.is_restart(error):
                self._recover_from(error)
            elif self.branches and self.branches.has_changed_its_plan:
                self.frame.trace_again()  # dynamo would expect the same instructions again
            raise
        self.decisions.note(Verdict.FIXED, (x for x in self.fixed if x.reason == DRAWS_DIFFER))
        if self.branches:
            self.branches.logs.issue()
            self.decisions.note(Verdict.FIXED, self.branches.entries())
        self.decisions.note(Verdict.FIXED, self.fixed)
        self.decisions.note(Verdict.UNCHECKED, self.unchecked)
        self.decisions.note(Verdict.HINT, self.hints)
        self.decisions.note(Verdict.WAITS, self.waits)
        self.decisions.note(Verdict.WAITS_ELSEWHERE, self.waits_elsewhere)
        self.decisions.note(Verdict.REMAINS, self._remaining)
        if ending := self.frame.graph_break():
            self._note_break(*ending)

    def _hooks(self) -> Iterable[Any]:
        backend, shape_env = self.backend, self.frame.shape_env
        if not backend.static:
            yield symbols.watching_guards(shape_env, self._observe_guard)
            yield variables.watching_identities(self._observe_identity)
        if self.is_frame_refused:
            return
        if backend.static:
            yield frames.capturing_scalars()
        if self.branches:
            yield self.branches.interpreter.directing()
        if backend.pads and (backend.static or not self.frame.must_be_one_graph):
            yield symbols.answering_guards(shape_env, self._decide_guard)

    def captures(self, node: Node) -> bool:
        site = self.frame.current_site()
        is_refused = self.is_frame_refused or self.decisions.is_refused(site)
        if is_refused or (not self.backend.static and self.frame.a_caller_may_catch()):
            if uses_a_mask(node):
                serve_running_function()
            return False
        self.captured[node] = site
        return True

    def build_input(self, build: Callable[[], Any], value: Any, source: Any) -> Any:
        return self.branches.build_input(build, value, source) if self.branches else build()

    def evaluate(self, node: Node, operands: Any, run: Callable[[], Any]) -> Any:
        if not (self.branches or self.is_frame_refused):
            substitute(node, fixes_bincounts=False)
        if assumptions.is_python_on_numbers(node, joint.leaves(operands)):
            self.frame.in_operator = False
        self._unfinished_operands, self._running = operands, joint.function_of(node)
        recorded = functools.partial(effects.record, node, run)
        result = self.branches.evaluate(node, operands, recorded) if self.branches else recorded()
        self._unfinished_operands = None
        self._observe(node, operands, result)
        return result

    def _observe(self, node: Node, operands: Any, result: Any) -> None:
        if not symbols.has_counts(self.frame.shape_env):
            return
        given, counts = map(symbols.original_counts_in, (operands, [operands, result]))
        if counts:
            joint.tag(node, FUNCTION, self._running)
        if node in self.captured or counts - given:  # with fullgraph=True, dynamo captures too
            tag_with_site(node, self.frame.current_site())
            self._first_selection = self._first_selection or self.frame.current_stack()
        if counts and assumptions.decides_on_a_regrouped_float(node):
            reason = "torch would regroup this arithmetic on a count, and so round it otherwise"
            if self.backend.static:
                raise Refusal(reason, "Combine the constants first.", self.frame.current_stack())
            self._python_sees(counts, reason)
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

    def _observe_identity(self, numbers: list[Node]) -> None:
        if counts := symbols.original_counts_in(list(map(example_of, numbers))):
            self._python_sees(counts, "Python compares a count with `is`")

    def _python_sees(self, counts: set[Any], reason: str) -> None:
        selections = [node for node in self.captured if counts & counts_of(node)]
        entry = entry_at(self.frame.current_stack(), reason, USE_STATIC)
        self.visible_to_python.append(Failure(entry, selections))

    def _decide_guard(self, condition: Any) -> symbols.Answer | None:
        if not self._is_in_python:
            asker = joint.running_tag(FUNCTION) if self.has_reached_backend else self._running
            asker = joint.running_formula() or asker or "an operator"
            answer = assumptions.for_an_operator(condition, asker)
            if answer and answer.is_a_guess:
                self.guesses[symbols.fact_of(condition, answer.truth)] = asker
            return answer
        # On a side, Python may still hold a count from outside it.
        may_assume = self.branches and not self.branches.is_on_a_side
        return assumptions.that_counts_are_equal(condition) if may_assume else None

    # While the backend runs

    def capturing(self) -> Any:
        """For the backend, which runs the captured operators again."""
        if self.is_frame_refused:
            return contextlib.nullcontext()
        return self.frame.capturing(self.captures_scalars)

    def fail_at_graph_break(self, blamed: list[Node]) -> None:
        message, stack = self.frame.graph_break() or ("", [])
        self.retry_without([Failure(causes.of_a_break(message, stack, static=True), blamed)])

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
        cause, static = frames.cause_of(error), self.backend.static
        if self.branches and self.branches.learns_from_a_failure():
            self.frame.trace_again()
        stack = frames.stack_of(error) or frames.stack_of(cause)
        known = self._known_cause(cause, stack)
        failures = [Failure(known, [])] if known else self._failures
        of_dynamo = causes.of_a_break(str(cause), stack or self.frame.current_stack(), static)
        if not (failures or frames.is_graph_break(error)) and self.branches and self.branches.sites:
            failures = self._failure_with_branches(cause, stack)
        if static and not self.backend.explains:
            if failures or frames.is_graph_break(error) or symbols.is_guard_on_a_count(cause):
                entries = dict.fromkeys(str(each.entry) for each in failures) or [str(of_dynamo)]
                frames.refuse("\n".join([STATIC_REFUSAL, *entries]))
        elif self.is_frame_refused and (self.fixed or self.is_rewriting):
            self.decisions.refuse(self._site_of_rewrites, of_dynamo)
            self.frame.trace_again()
        elif self.is_frame_refused or not (self._own_sites() or self.has_reached_backend):
            if not frames.is_frame_without_operators(cause):
                self._note_break(str(cause), stack)
                serve_running_function()  # dynamo leaves the whole frame to Python, unread
        else:
            self._refuse_sites(failures or [Failure(of_dynamo, [])])
            self.frame.trace_again()

    def _recover_from_a_fault(self, error: Exception) -> NoReturn:
        file, line, name = self.frame.site
        entry = causes.of_a_fault(error, [FrameSummary(file, line, str(name))])
        if self.branches and self.branches.learns_from_a_failure():
            self.frame.trace_again()
        if self.backend.static and not self.backend.explains:
            frames.refuse(f"{STATIC_REFUSAL}\n{entry}")
        self.decisions.refuse(_part_of(self.frame, "steering"), entry)
        if not self.decisions.has_warned_of_a_fault:  # the frames after a break may fail too
            self.decisions.has_warned_of_a_fault = True
            message = f"{entry.reason}, so this is compiled as by torch.compile. {entry.advice}"
            faults.warn_while_tracing(message, file, line)
        self.frame.trace_again()

    def _failure_with_branches(
        self, error: BaseException, stack: list[FrameSummary]
    ) -> list[Failure]:
        """Eager code may never take the side that is to blame, so the error is not the user's."""
        paths = self.branches.paths  # type: ignore[union-attr]
        branch = next(iter([*reversed(paths.open), *paths.merged.values()]), None)
        return [Failure(causes.of_a_crash(error, stack or branch.stack), [])] if branch else []

    def _known_cause(self, error: BaseException, stack: list[FrameSummary]) -> Entry | None:
        fallback = next(iter(self.captured), None) or self.frame.current_stack()
        merged = self.branches.paths.merged.values() if self.branches else ()
        fallback = fallback or self._first_selection or next((x.stack for x in merged), [])
        if isinstance(error, Refusal):
            return entry_at(error.place or fallback, error.reason, error.advice)
        if self.backend.static and frames.is_need_for_a_constant(error):
            return causes.of_a_number_that_python_needs(stack or fallback)
        if self._is_about_a_count(error):
            return causes.of_a_missing_count(stack or fallback)
        if self.has_reached_backend and frames.is_write_to_a_saved_tensor(error):
            return causes.of_a_write(fallback)
        return None

    def _is_about_a_count(self, error: BaseException) -> bool:
        if symbols.is_lost_count(error):
            return True
        if self.has_reached_backend:
            return symbols.is_about_a_count(error, self.frame.shape_env)
        if self.backend.static and frames.kind_of_break(str(error)) in ("branch", "number"):
            # An operator has asked for a count, and Python has not.
            shapes = [getattr(x, "shape", ()) for x in joint.leaves(self._unfinished_operands)]
            return bool(symbols.counts_in(shapes))
        has_counts = bool(symbols.counts_in(self.frame.last_operands))
        return has_counts and frames.is_error_of_an_operator(error)

    def _own_sites(self) -> set[Site]:
        """Where this trace has gone on, and that of torch.compile would have ended."""
        return {*self.captured.values(), *(self.branches.sites if self.branches else ())}

    def _refuse_sites(self, failures: list[Failure]) -> None:
        own = self._own_sites()
        blamed = {
            site: entry
            for entry, nodes in reversed(failures)
            for kind in ("selection", "branch")
            for site in own.intersection(site_of(each, kind) for each in nodes)
        }
        if not blamed:
            unfinished = self.branches.unfinished_sites() if self.branches else None
            blamed = dict.fromkeys(unfinished or own or [self.frame.site], failures[0].entry)
        for site, entry in blamed.items():
            self.decisions.refuse(site, entry)
        self.decisions.note(Verdict.REMAINS, (each.entry for each in failures))

    def _note_break(self, message: str, stack: list[FrameSummary]) -> None:
        """The break at a refused site says less than the reason for the refusal."""
        if not (stack and self.decisions.is_refused_line(stack[-1].filename, stack[-1].lineno)):
            entry = causes.of_a_break(message, stack, self.backend.static)
            self.decisions.note(Verdict.REMAINS, [entry])
