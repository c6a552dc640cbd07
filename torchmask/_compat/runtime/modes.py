"""The state of a thread that `torch.no_grad` and `torch.autocast` change."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_DEVICES = ("cpu", "cuda")

# The nodes that dynamo makes for those two.
SWITCHES = (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast)


class Modes(NamedTuple):
    has_grad: bool
    autocasts: tuple[tuple[bool, torch.dtype], ...]
    caches_casts: bool
    nesting: int  # of autocast


def current() -> Modes:
    torch.autocast_increment_nesting()
    casts = tuple((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES)
    caches = torch.is_autocast_cache_enabled()
    return Modes(torch.is_grad_enabled(), casts, caches, torch.autocast_decrement_nesting())


def switch(before: Modes, after: Modes) -> None:
    """The nesting changes by the difference, since a graph may run at another depth."""
    torch._C._set_grad_enabled(after.has_grad)
    for device, (is_on, dtype) in zip(_DEVICES, after.autocasts, strict=True):
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(after.caches_casts)
    for _ in range(after.nesting - before.nesting):
        torch.autocast_increment_nesting()
    for _ in range(before.nesting - after.nesting):
        torch.autocast_decrement_nesting()


def switching(before: Modes, after: Modes) -> Callable[[], None]:
    """A function for a node to call."""

    def switch_modes() -> None:
        switch(before, after)

    return switch_modes


def _enter_as_grad_mode(is_inference: bool) -> bool:
    before = torch.is_grad_enabled()
    torch._C._set_grad_enabled(not is_inference)
    return before


def replace_inference_mode(graph: torch.fx.Graph) -> None:
    """By the grad mode as which dynamo has traced it. AOT autograd cannot make a view inside, and
    an error there would leave the dispatcher's state broken."""
    grad_mode, blocks = torch.autograd.grad_mode, [False]
    for node in graph.nodes:
        if node.target is grad_mode._enter_inference_mode:
            node.target = _enter_as_grad_mode
            blocks.append(bool(node.args[0]))
        elif node.target is grad_mode._exit_inference_mode:
            node.target = torch._C._set_grad_enabled
            blocks.pop()
        elif node.target is torch._C._set_grad_enabled and blocks[-1]:
            node.args = (False,)


def keeping_version(tensor: torch.Tensor) -> Any:
    """For a write that autograd is not told of in eager code, such as a batch norm's."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


@contextlib.contextmanager
def recording_inside_an_operator() -> Iterator[None]:
    """Lets a kernel use autograd on tensors of its own, unseen by whatever watches its caller's.

    The dispatcher turns autograd off below its own key, and `enable_grad` does not turn it on.
    """
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        excluded(keys.AutogradFunctionality, False),
        excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch._dynamo.compiled_autograd._disable(),
    ):
        yield


@contextlib.contextmanager
def unseen_by_the_profiler() -> Iterator[None]:
    """It would take traced calls for work, and print a page of errors for each size that it cannot
    read."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
