"""The transforms of `torch.func`, which torch has no public way to ask about."""

import torch

ENTRY_KEY = "FuncTorchDynamicLayerFrontMode"  # where a call meets the innermost transform


def is_functionalizing() -> bool:
    functorch = torch._C._functorch
    layers = functorch.get_interpreter_stack() or ()
    return any(each.key() == functorch.TransformType.Functionalize for each in layers)


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """No subclass, and no batch of any kind of vmap."""
    functorch = torch._C._functorch
    is_wrapped = functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) is torch.Tensor and not (
        is_wrapped or functorch.is_legacy_batchedtensor(tensor)
    )
