"""What the rules for tensor subclasses need."""

from collections.abc import Callable

import torch

from torchmask._compat.features import Feature
from torchmask._compat.hooks import when_imported


def operator_names(prefix: str) -> list[str]:
    """The qualified names of the registered overloads that start with `prefix`."""
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)]


def when_jagged_tensors_exist(callback: Callable[[type], None]) -> None:
    when_imported(
        "torch.nested._internal.nested_tensor",
        Feature.JAGGED,
        lambda module: callback(module.NestedTensor),
    )
