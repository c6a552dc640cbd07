"""Has a frame traced again without the merges that hide what its code looks at, or refuses it."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Graph

from torchmask._compat import fake, variables
from torchmask._compat.activation import Activation
from torchmask._compat.dynamo import example_of
from torchmask._compat.frames import Frame
from torchmask._compat.interpreter import Interpreter
from torchmask._compile.branches import looking
from torchmask._compile.branches.differences import Difference, aspects_lost_by_a_copy
from torchmask._compile.branches.observable import Aspect
from torchmask._compile.branches.outcomes import Merging
from torchmask._compile.branches.paths import Paths
from torchmask._compile.branches.refusals import Plan
from torchmask._compile.branches.stored_tensors import StoredTensors
from torchmask._compile.notes import USE_WHERE, Refusal


class Screening:
    def __init__(
        self, frame: Frame, interpreter: Interpreter, merging: Merging, paths: Paths, plan: Plan
    ) -> None:
        self._frame, self._interpreter, self._plan = frame, interpreter, plan
        self._merging, self._paths = merging, paths
        self._stored = StoredTensors(interpreter, merging)
        self.note_input = self._stored.note_input

    def compare_identities(self, own: Activation) -> None:
        aliases = self._merging.aliases
        if any(variables.constant_if_built(each) is None for each in own.stack[-2:]):
            return
        a, b = (example_of(variables.node_of(each)) for each in own.stack[-2:])
        if not (fake.is_plain_example(a) and fake.is_plain_example(b)):
            return
        self.keep_apart({(site, Aspect.IDENTITY) for site in aliases.sites_between(a, b)})
        for each in (a, b):
            self._stored.note_look(each, {Aspect.IDENTITY})
        if aliases.original(a) is aliases.original(b):
            own.stack[-2] = own.stack[-1]

    def look_at(self, looks: Iterable[looking.Look]) -> None:
        own, aliases = self._interpreter.activation, self._merging.aliases
        for variable, aspects in looks:
            aspects = aspects - looking.harmless_in(own.code)
            value: Any = example_of(variables.node_of(variable)) if aspects else None
            if not fake.is_plain_example(value):
                continue
            self._stored.note_look(value, aspects)
            if aspects & aspects_lost_by_a_copy(value, aliases):
                own.arrive()
                reason = "one side of a branch asks which tensor this is, or how it was made"
                raise Refusal(reason, "Ask that before the branch.")
            self.keep_apart(self._merging.differences.of([value], *aspects))

    def keep_apart(self, differences: set[Difference]) -> None:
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
        self.keep_apart({(site, Aspect.IDENTITY) for site in sites})

    def screen_the_end(self) -> None:
        """At the return, for what nodes rely on, and what the next call would see."""
        self.keep_apart(self._merging.differences.relied_on)
        for site, problem in sorted(self._stored.shown_by_a_later_call(), key=str):
            advice = "copy_() into the stored tensor instead."
            raise Refusal(f"this branch stores {problem}", advice, self._paths.stack_at(site))
