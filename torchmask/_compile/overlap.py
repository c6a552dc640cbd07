"""Inputs that share memory with one that the graph writes.

A graph is compiled for inputs that lie as its examples did, and dynamo has no guard for that. The
graph break that torchmask removed made a copy, so each call is checked here.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from torchmask._compat import fake
from torchmask._compat.dynamo import example_of
from torchmask._compat.writes import addresses_of, memory_of
from torchmask._compile.effects import effects_of
from torchmask._compile.notes import STATIC_REFUSAL, Failure, entry_at


class _Span(NamedTuple):
    start: int
    end: int
    position: int  # among the inputs


def written_inputs(module: GraphModule) -> set[int]:
    """By position."""
    values = (each for node in module.graph.nodes for each in effects_of(node).written)
    written = set(map(memory_of, filter(fake.is_plain_example, values)))
    examples = enumerate(map(example_of, module.graph.find_nodes(op="placeholder")))
    return {at for at, x in examples if fake.is_plain_example(x) and memory_of(x) in written}


class WrittenInputs:
    def __init__(self, module: GraphModule) -> None:
        self._module = module
        examples = enumerate(map(example_of, module.graph.find_nodes(op="placeholder")))
        self._examples = {index: each for index, each in examples if fake.is_plain_example(each)}
        self._written = written_inputs(module)
        self._examples_share_storage = any(
            index != other and fake.share_storage(self._examples[index], example)
            for index in self._written
            for other, example in self._examples.items()
        )

    def failures(self, selections: list[Node]) -> Iterator[Failure]:
        if selections and self._examples_share_storage:
            reason = "an input that is written shares memory with another"
            yield Failure(entry_at(selections[0], reason, "clone() one of them."), selections)

    def _overlaps(self, inputs: Sequence[Any]) -> list[tuple[int, ...]]:
        """Each pair of inputs whose memory may meet, with their offsets, if one is written."""
        plain = (i for i in self._examples if type(inputs[i]) in (Tensor, nn.Parameter))
        found, earlier = [], list[_Span]()
        for span in sorted(_Span(*addresses_of(inputs[i]), i) for i in plain if inputs[i].numel()):
            earlier = [each for each in earlier if each.end > span.start]
            for other in earlier:
                pair = other.position, span.position
                if self._written.intersection(pair):
                    found.append((*pair, *(inputs[i].storage_offset() for i in pair)))
            earlier.append(span)
        return found

    def guarding(
        self, compiled: Callable[..., Any], static: bool, has_branches: bool
    ) -> Callable[..., Any]:
        """`compiled`, but a call whose inputs overlap in another way runs the graph eagerly."""
        if not self._written or len(self._examples) < 2:
            return compiled
        # The examples are fake, so their addresses are those of the first call.
        expected = None if self._examples_share_storage else list[tuple[int, ...]]()
        overlaps_of, uncompiled = self._overlaps, self._module
        self._examples = dict.fromkeys(self._examples)  # lets go of the fake tensors

        @functools.wraps(compiled)
        def run(*inputs: Any) -> Any:
            nonlocal expected
            overlaps = overlaps_of(inputs)
            expected = overlaps if expected is None else expected
            if overlaps == expected:
                return compiled(*inputs)
            if has_branches:  # in eager mode, a side that is not taken could do harm
                raise RuntimeError(
                    f"{STATIC_REFUSAL} an input that is written shares memory with another, as it "
                    "did not when this graph was compiled. clone() one of them."
                )
            if static:
                message = "torchmask: this call is not static, since inputs that it writes overlap"
                warnings.warn(message, stacklevel=2)
            return uncompiled(*inputs)

        return run
