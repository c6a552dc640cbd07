"""A linear layer and its cross entropy, over the rows whose target is not ignored.

One operator holds the loop over chunks of logits, so that a compiler sees no count. Where the rows
are summed, it also makes their gradients while it has the logits, and backward only scales them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call
from torchmask._ops.select import pack
from torchmask._ops.sequences import spread_rows

_CHUNK_LOGITS = 1 << 24
_LEAST_CHUNK_ROWS = 128  # fewer would not pay for reading the weight again


def _check_targets(targets: Tensor, classes: int) -> None:
    """On CUDA, gather asserts this."""
    if targets.is_cpu and len(targets):
        for extreme in map(int, targets.aminmax()):
            if not 0 <= extreme < classes:
                raise IndexError(
                    f"linear_cross_entropy: target {extreme} is out of bounds for {classes} classes"
                )


def _losses(log_probabilities: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    chosen = -log_probabilities.gather(1, targets)[:, 0]
    return chosen * (1 - smoothing) - log_probabilities.mean(1) * smoothing if smoothing else chosen


def _logit_gradient(log_probabilities: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Takes the place of its first argument."""
    gradient = log_probabilities.exp_()
    gradient.scatter_add_(1, targets, gradient.new_full(targets.shape, smoothing - 1))
    return gradient.sub_(smoothing / gradient.shape[1]) if smoothing else gradient


def _head(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    grad: Tensor | None,
    ignore_index: int,
    smoothing: float,
    sums: bool,
    wanted: Sequence[int],
    size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the `wanted` gradients of input, weight and bias. `grad` weighs each row."""
    wide = torch.promote_types(input.dtype, torch.float32)
    kept = target != ignore_index
    shares = input.new_ones((), dtype=wide) if grad is None else grad.to(wide)
    (rows, targets, shares), _ = pack((input, target, shares.expand(target.shape)), kept, size)
    _check_targets(targets, len(weight))
    losses = torch.empty_like(shares)
    of_weight = weight.new_empty(weight.shape if wanted[1] else 0, dtype=wide)
    of_bias = weight.new_zeros(len(weight) if wanted[2] else 0, dtype=wide)
    step = max(_CHUNK_LOGITS // max(len(weight), 1), _LEAST_CHUNK_ROWS)
    with torch.autocast(input.device.type, enabled=False):
        for first in range(0, len(rows), step):
            part = slice(first, first + step)
            chunk, labels = rows[part], targets[part, None]
            scores = functional.linear(chunk, weight, bias).log_softmax(1, dtype=wide)
            losses[part] = _losses(scores, labels, smoothing)
            if not any(wanted):
                continue
            scores = _logit_gradient(scores, labels, smoothing)
            if grad is not None or size is not None:  # a spare row has a share of 0
                scores.mul_(shares[part, None])
            if wanted[2]:
                of_bias += scores.sum(0)
            scores = scores.to(input.dtype)
            if wanted[1] and input.dtype == wide:
                of_weight.addmm_(scores.t(), chunk, beta=min(first, 1))
            elif wanted[1]:
                (of_weight.add_ if first else of_weight.copy_)(scores.t() @ chunk)
            if wanted[0]:
                torch.mm(scores, weight, out=chunk)
            del scores  # before the next chunk's are made
    losses = spread_rows(losses, kept)
    return (
        losses.sum() if sums else losses,
        spread_rows(rows, kept) if wanted[0] else input.new_empty(0),
        of_weight if len(rows) else of_weight.zero_(),
        of_bias,
    )


def _fake_head(input: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> Any:
    sums, wanted = rest[3:5]
    wide = torch.promote_types(input.dtype, torch.float32)
    return (
        input.new_empty(() if sums else target.shape, dtype=wide),
        input.new_empty(input.shape if wanted[0] else 0),
        weight.new_empty(weight.shape if wanted[1] else 0, dtype=wide),
        weight.new_empty(weight.shape[0] if wanted[2] else 0, dtype=wide),
    )


def _call(*arguments: Any) -> Any:
    if arguments[-1] is None:
        return ops._linear_cross_entropy.counted(*arguments[:-1])
    return ops._linear_cross_entropy.sized(*arguments)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.ignore_index, ctx.smoothing, ctx.sums, ctx.made = inputs[5:9]
    ctx.size = inputs[9] if len(inputs) > 9 else None
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output[1:])


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative, so no create_graph=True")
    *tensors, of_input, of_weight, of_bias = ctx.saved_tensors
    needed = [int(each) for each in ctx.needs_input_grad[:3]]
    if ctx.sums and all(made or not each for made, each in zip(ctx.made, needed, strict=True)):
        gradients = [of_input * grad, of_weight * grad, of_bias * grad]
    else:
        gradients = _call(*tensors, grad, ctx.ignore_index, ctx.smoothing, True, needed, ctx.size)[
            1:
        ]
    kept = [each if need else None for each, need in zip(gradients, needed, strict=True)]
    return (*kept, *[None] * (len(ctx.needs_input_grad) - 3))


def _define(overload: str, size: str, *tags: torch.Tag) -> None:
    name = f"torchmask::_linear_cross_entropy.{overload}"
    torch.library.define(
        name,
        "(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? grad, int ignore_index,"
        f" float smoothing, bool sums, int[] wanted{size}) -> (Tensor, Tensor, Tensor, Tensor)",
        tags=(torch.Tag.pt2_compliant_tag, *tags),
    )
    torch.library.impl(name, ("cpu", "cuda"), _head)
    torch.library.register_fake(name, _fake_head)
    torch.library.register_autograd(name, _backward, setup_context=_save)


_define("sized", ", SymInt size")
_define("counted", "", torch.Tag.cudagraph_unsafe)


def _complaint(input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> str | None:
    if weight.dim() != 2 or input.dim() == 0 or input.shape[-1] != weight.shape[1]:
        shapes = f"input {list(input.shape)} and linear_weight {list(weight.shape)}"
        return f"{shapes} must be [..., H] and [classes, H]"
    if bias is not None and bias.shape != weight.shape[:1]:
        return f"linear_bias must have shape [{weight.shape[0]}], but has {list(bias.shape)}"
    if target.shape != input.shape[:-1]:
        return f"target must have shape {list(input.shape[:-1])}, but has {list(target.shape)}"
    if target.dtype not in (torch.int64, torch.uint8):
        return f"target must hold class indices as int64, but its dtype is {target.dtype}"
    reals = [input, weight] if bias is None else [input, weight, bias]
    if not input.is_floating_point() or any(each.dtype != input.dtype for each in reals):
        return (
            f"input, weight and bias need one floating dtype, but have {[x.dtype for x in reals]}"
        )
    if any(each.device != target.device for each in reals):
        return "expected all tensors on the same device"
    return None


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    lowers = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if lowers else tensor


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0,
    size: int | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, for `input` of [..., H].

    It computes no logits for ignored rows, and holds only a chunk of the others' at a time. With
    `size`, the most rows that have a target, it does not wait for the device.
    """
    if isinstance(input, Proxy):
        options = {"linear_bias": linear_bias, "reduction": reduction, "ignore_index": ignore_index}
        return as_fx_call(
            linear_cross_entropy,
            input,
            linear_weight,
            target,
            label_smoothing=label_smoothing,
            size=size,
            **options,
        )
    tensors = [input, linear_weight, linear_bias]
    device = input.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device)
    if autocasts:
        tensors = [_autocast(each, torch.get_autocast_dtype(device)) for each in tensors]
    return head_loss(
        tensors, target, reduction, ignore_index, label_smoothing, size, widens=autocasts
    )


def head_loss(
    tensors: Sequence[Any],
    target: Tensor,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    size: int | None,
    widens: bool,
) -> Tensor:
    """Takes input, weight and bias as they are. With `widens`, a half type gives float32."""
    input, weight, bias = tensors
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(
            f'linear_cross_entropy: reduction must be "mean", "sum" or "none", but is {reduction!r}'
        )
    complaint = _complaint(input, weight, bias, target)
    if not 0 <= smoothing <= 1:
        complaint = f"label_smoothing must be between 0 and 1, but is {smoothing}"
    if complaint:
        raise RuntimeError(f"linear_cross_entropy: {complaint}")
    target, sums = target.long(), reduction != "none"
    # float16 gradients need the loss scale first, and an exported program may never want any.
    early = sums and torch.is_grad_enabled() and input.dtype != torch.float16
    early = early and not torch.compiler.is_exporting()
    wanted = [int(early and each is not None and each.requires_grad) for each in tensors]
    loss = _call(input, weight, bias, target, None, ignore_index, smoothing, sums, wanted, size)[0]
    if reduction == "mean":
        count = ops.bool_sum.default(target != ignore_index)
        loss = torch.where(count > 0, loss / count.clamp(min=1), math.nan)
    return loss if widens else loss.to(input.dtype)
