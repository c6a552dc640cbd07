"""Has a frame traced again without the merges that hide what its code looks at, or refuses it."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Graph

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.activation import Activation
from torchmask._compat.dynamo.frames import Frame
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.interpreter import Interpreter
from torchmask._compat.runtime import fake
from torchmask._compile.capture.branches import looking
from torchmask._compile.capture.branches.differences import Difference, aspects_lost_by_a_copy
from torchmask._compile.capture.branches.observable import Aspect
from torchmask._compile.capture.branches.outcomes import SideMerger
from torchmask._compile.capture.branches.paths import Paths
from torchmask._compile.capture.branches.retrying import RetryPlan
from torchmask._compile.capture.branches.stored_tensors import StoredTensors
from torchmask._compile.report.findings import Refusal
from torchmask._compile.report.wording import USE_WHERE


class MergeScreen:
    def __init__(
        self,
        frame: Frame,
        interpreter: Interpreter,
        merging: SideMerger,
        paths: Paths,
        plan: RetryPlan,
    ) -> None:
        self._frame, self._interpreter, self._plan = frame, interpreter, plan
        self._merging, self._paths = merging, paths
        self._stored = StoredTensors(interpreter, merging)
        self.note_input = self._stored.note_input

    def compare_identities(self, activation: Activation) -> None:
        aliases = self._merging.aliases
        if any(variables.constant_if_built(each) is None for each in activation.stack[-2:]):
            return
        a, b = (example_of(variables.node_of(each)) for each in activation.stack[-2:])
        if not (fake.is_plain_example(a) and fake.is_plain_example(b)):
            return
        self.retrace_without_merging(
            {(site, Aspect.IDENTITY) for site in aliases.sites_between(a, b)}
        )
        for each in (a, b):
            self._stored.note_look(each, {Aspect.IDENTITY})
        if aliases.original(a) is aliases.original(b):
            activation.stack[-2] = activation.stack[-1]

    def screen_looks(self, looks: Iterable[looking.Look]) -> None:
        activation, aliases = self._interpreter.activation, self._merging.aliases
        for variable, aspects in looks:
            aspects = aspects - looking.harmless_in(activation.code)
            value: Any = example_of(variables.node_of(variable)) if aspects else None
            if not fake.is_plain_example(value):
                continue
            self._stored.note_look(value, aspects)
            if aspects & aspects_lost_by_a_copy(value, aliases):
                activation.arrive()
                reason = "one side of a branch asks which tensor this is, or how it was made"
                raise Refusal(reason, "Ask that before the branch.")
            self.retrace_without_merging(self._merging.differences.of([value], *aspects))

    def retrace_without_merging(self, differences: set[Difference]) -> None:
        """Has the trace begin again, without the merges that hide these."""
        if not differences:
            return
        if differences <= self._plan.kept_apart:
            site, aspect = min(differences, key=str)
            reason = f"the sides of this branch cannot be merged: they leave {aspect.value}"
            advice = "clone() it." if aspect is Aspect.IDENTITY else USE_WHERE
            raise Refusal(reason, advice, self._paths.stack_at(site))
        self._plan.kept_apart |= differences
        self._frame.trace_again()

    def screen_aliases(self, graph: Graph) -> None:
        sites = self._merging.aliases.sites_to_blame(graph)
        self.retrace_without_merging({(site, Aspect.IDENTITY) for site in sites})

    def screen_the_end(self) -> None:
        """At the return, for what nodes rely on, and what the next call would see."""
        self.retrace_without_merging(self._merging.differences.relied_on)
        for site, problem in sorted(self._stored.shown_by_a_later_call(), key=str):
            advice = "copy_() into the stored tensor instead."
            raise Refusal(f"this branch stores {problem}", advice, self._paths.stack_at(site))
