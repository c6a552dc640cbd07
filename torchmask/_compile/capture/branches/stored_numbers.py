"""The numbers that leave a call as 0-dim tensors, and that a later call reads as numbers again."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.interpreter import Interpreter
from torchmask._compat.dynamo.variables import Variable
from torchmask._compat.graphs import symbols
from torchmask._compat.runtime import fake
from torchmask._compile.capture.branches.sides import Recorder
from torchmask._compile.ir import marks
from torchmask._compile.report.findings import Entry, Refusal, entry_at
from torchmask._types import STANDS_FOR_A_NUMBER

_DTYPES_OF_NUMBERS = (torch.int64, torch.float64, torch.bool)


class StoredNumbers:
    def __init__(
        self,
        interpreter: Interpreter,
        recorder: Recorder,
    ) -> None:
        self._interpreter, self._recorder = interpreter, recorder
        self._read: dict[Node, Variable] = {}
        self._has_returned = False
        self.results: dict[Node, Entry] = {}  # the results that stand for one

    def as_input(self, variable: Variable, value: Any, source: Any) -> Variable:
        """A number that an earlier call has left as a tensor is a number again."""
        node = variables.built_node_of(variable) if isinstance(value, Tensor) else None
        if node is None or self._has_returned or not fake.is_plain_example(example_of(node)):
            return variable
        if type(value) is not Tensor or value.dim() or value.dtype not in _DTYPES_OF_NUMBERS:
            return variable
        if not variables.guard_on_attribute(value, source, STANDS_FOR_A_NUMBER):
            return variable
        if node not in self._read:
            recorder, outside = self._recorder, self._recorder.outside
            with recorder.working_for(outside, outside.extras, outside.graph):
                number = recorder.emit(marks.read_number, node)
            self._read[node] = self._interpreter.variable_of(number)
        self._interpreter.replace_input(source, self._read[node])
        return self._read[node]

    def screen_readers(self) -> None:
        for user in (
            x for node in self._read for x in node.users if x.target is not marks.read_number
        ):
            reason = "a number that an earlier call has stored is read as a tensor here"
            raise Refusal(reason, "Store a tensor, such as mask.sum().", user)

    def as_result(self, variable: Variable) -> Variable:
        self._has_returned = True
        node = variables.number_node_of(variable)
        if node is None or not symbols.counts_in(example_of(node)):
            return variable
        tensor = self._recorder.as_tensor(node)
        self.results[tensor] = entry_at(node, "a number leaves the graph as a 0-dim tensor")
        return self._interpreter.variable_of(tensor)

    def places_in(self, graph: Graph) -> list[int]:
        results: Any = graph.output_node().args[0]
        return [place for place, node in enumerate(results) if node in self.results]
