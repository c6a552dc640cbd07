"""The state of an eager call, which torch has no public way to ask for."""

import torch


def in_function_transform() -> bool:
    """Whether `torch.vmap` or another `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def has_saved_tensor_hooks() -> bool:
    """Whether autograd hands what it saves to hooks, as it does inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
