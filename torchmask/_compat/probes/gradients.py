"""Probes of what torchmask tells AOT autograd, and reads from its joint graph."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from torchmask._compat.features import Feature
from torchmask._compat.probes.common import Program, compiled, mask, probe_of, vector


def _assert_same_gradient(program: Program, **options: int) -> None:
    """Of the first result. The program gets a state too, which changes before backward."""

    def gradient(function: Program) -> Tensor:
        x, state = vector().requires_grad_(), vector()
        loss = function(x, mask(1), state)[0]
        state.add_(5)
        return torch.autograd.grad(loss, x)[0]

    torch.testing.assert_close(gradient(compiled(program, **options)), gradient(program))


@probe_of(Feature.FIXED_SHAPES)
def the_incoming_gradients_are_found() -> None:
    """That of the second result is zeros, and meets an infinity."""
    _assert_same_gradient(lambda x, m, state: (x.sum(), (x[m] * torch.inf).sum()))


@probe_of(Feature.FIXED_SHAPES)
def a_value_is_saved_when_torchmask_asks() -> None:
    """The partitioner would rather make `advanced` again, from the state."""

    def program(x: Tensor, m: Tensor, state: Tensor) -> list[Tensor]:
        advanced = state + 1
        return [x[m].sum() + (x * advanced).sum()]

    _assert_same_gradient(program)


@probe_of(Feature.FIXED_SHAPES)
def a_written_input_is_found() -> None:
    def program(x: Tensor, m: Tensor, state: Tensor) -> list[Tensor]:
        loss = (x * (state + 1)).sum()
        state.masked_scatter_(m, x.detach())
        return [loss]

    _assert_same_gradient(program)


@probe_of(Feature.FIXED_SHAPES)
def a_head_can_use_autograd_inside_its_operator() -> None:
    def program(x: Tensor, m: Tensor, state: Tensor) -> list[Tensor]:
        logits = functional.linear(x[:, None], torch.linspace(0, 1, 256)[:, None])
        return [functional.cross_entropy(logits.sin(), torch.where(m, 0, -100))]

    _assert_same_gradient(program, head_capacity=2)


_turns = itertools.count()


@torch.library.custom_op("torchmask_probes::draw", mutates_args=())
def _draw(x: Tensor) -> Tensor:
    return x + next(_turns)


_draw.register_fake(torch.empty_like)


@probe_of(Feature.FIXED_SHAPES)
def equal_calls_of_an_impure_operator_stay_apart() -> None:
    def program(x: Tensor, m: Tensor, state: Tensor) -> Tensor:
        return (x * (_draw(state) - _draw(state)))[m].sum()

    assert compiled(program)(vector().requires_grad_(), mask(1), vector()) == -1
