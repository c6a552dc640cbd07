"""Given nothing, a norm skips its arithmetic, which would make statistics and gradients NaN."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.variables import Variable
from torchmask._compat.graphs import symbols
from torchmask._compile.capture.branches.paths import Paths
from torchmask._compile.capture.branches.sides import Recorder

_INSTANCE_NORMS = (functional.instance_norm, torch.instance_norm)
NORMS = (functional.batch_norm, torch.batch_norm, *_INSTANCE_NORMS)


def _is_empty(tensor: Tensor) -> Any:
    return tensor.numel() == 0


def _of_nothing(empty: Tensor, *parameters: Tensor) -> Tensor:
    """They get gradients of zeros."""
    return sum((each.sum().to(empty.dtype) for each in parameters), empty.clone())


def result_if_empty(
    norm: Any, args: list[Variable], kwargs: Any, recorder: Recorder, paths: Paths
) -> Node | None:
    """Branches on that. None where the norm has something to work on."""
    node, *others = map(variables.node_of, [*(args or [kwargs["input"]]), *kwargs.values()])
    if not (node and symbols.counts_in(shape := example_of(node).shape)):
        return None
    has_state = any(each not in (None, node) for each in others)
    if norm in _INSTANCE_NORMS and has_state and symbols.counts_in(shape[0]):
        return None  # for no samples, eager code fails or makes the statistics NaN
    if not paths.decide(recorder.emit(_is_empty, node)):
        return None
    trained = (each for each in others if getattr(example_of(each), "requires_grad", False))
    return recorder.emit(_of_nothing, node, *trained)
