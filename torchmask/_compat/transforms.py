"""The transforms of `torch.func`, which torch has no public way to ask about."""

import torch

ENTRY_KEY = "FuncTorchDynamicLayerFrontMode"  # where a call meets the innermost transform


def is_functionalizing() -> bool:
    functorch = torch._C._functorch
    layers = functorch.get_interpreter_stack() or ()
    return any(each.key() == functorch.TransformType.Functionalize for each in layers)
