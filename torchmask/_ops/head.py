"""A linear layer and its cross entropy, over the rows whose target is not ignored.

One operator holds the loop over chunks of logits, so that a compiler sees no count. Where the rows
are summed, it also makes their gradients while it has the logits, and backward only scales them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from torchmask._compat.frontends.transforms import is_plain_tensor
from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call
from torchmask._ops.chunks import (
    add_layer_gradients,
    chunks_of,
    define_sized_and_counted,
    may_differentiate_early,
    scale_for,
    size_for_a_capture,
)
from torchmask._ops.select import pack
from torchmask._ops.sequences import spread_rows

_ONE_DEVICE = "expected all tensors on the same device"
_NAMESAKE = "torch.nn.functional.linear_cross_entropy"


class LossOptions(NamedTuple):
    """What the overloads `shaped_*` take beyond the others."""

    class_weights: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None


def _check_targets(targets: Tensor, classes: int) -> None:
    """On CUDA, the kernel asserts this."""
    if targets.is_cpu and len(targets):
        for extreme in map(int, targets.aminmax()):
            if not 0 <= extreme < classes:
                raise IndexError(
                    f"linear_cross_entropy: target {extreme} is out of bounds for {classes} classes"
                )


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
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the `wanted` gradients of input, weight and bias. `grad` weighs each row."""
    options, size = options_in(rest)
    wide = torch.promote_types(input.dtype, torch.float32)
    kept = target != ignore_index
    size = size_for_a_capture(kept, size)
    shares = input.new_ones((), dtype=wide) if grad is None else grad.to(wide)
    (rows, targets, shares), _ = pack((input, target, shares.expand(target.shape)), kept, size)
    _check_targets(targets, len(weight))
    losses = torch.empty_like(shares)
    of_weight = weight.new_empty(weight.shape if wanted[1] else 0, dtype=wide)
    of_bias = weight.new_zeros(len(weight) if wanted[2] else 0, dtype=wide)
    class_weights = (
        None if options.class_weights is None else options.class_weights.to(wide).contiguous()
    )
    settings = class_weights, smoothing, options.scale, options.softcap or 0
    with torch.autocast(input.device.type, enabled=False):
        for part in chunks_of(len(rows), len(weight), rows.device):
            chunk = rows[part]
            logits = functional.linear(chunk, weight, bias)
            logits = logits.to(wide) if logits.is_cpu else logits
            given = targets[part], shares[part] if any(wanted) else None  # a spare row's share is 0
            losses[part] = ops._cross_entropy_of_rows_(logits, *given, *settings)
            add_layer_gradients(logits, chunk, of_weight, of_bias, part.start == 0)
            if wanted[0]:
                torch.mm(logits.to(input.dtype), weight, out=chunk)
            del logits  # before the next chunk's are made
    losses = spread_rows(losses, kept)
    return (
        losses.sum() if sums else losses,
        spread_rows(rows, kept) if wanted[0] else input.new_empty(0),
        of_weight if len(rows) else of_weight.zero_(),
        of_bias,
    )


def options_in(rest: Sequence[Any]) -> tuple[LossOptions, Any]:
    """From the arguments after `wanted`, of any overload. The second is the size, or None."""
    is_shaped = len(rest) >= len(LossOptions._fields)
    options = LossOptions(*rest[: len(LossOptions._fields)]) if is_shaped else LossOptions()
    return options, rest[-1] if len(rest) % len(LossOptions._fields) else None


def _fake_head(input: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> Any:
    sums, wanted = rest[3:5]
    wide = torch.promote_types(input.dtype, torch.float32)
    return (
        input.new_empty(() if sums else target.shape, dtype=wide),
        input.new_empty(input.shape if wanted[0] else 0),
        weight.new_empty(weight.shape if wanted[1] else 0, dtype=wide),
        weight.new_empty(weight.shape[0] if wanted[2] else 0, dtype=wide),
    )


def _call(arguments: Sequence[Any], options: LossOptions, size: Any) -> Any:
    head = ops._linear_cross_entropy
    is_plain = options.class_weights is None and options.scale == 1 and options.softcap is None
    if is_plain:
        return head.counted(*arguments) if size is None else head.sized(*arguments, size)
    if size is None:
        return head.shaped_counted(*arguments, *options)
    return head.shaped_sized(*arguments, *options, size)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.ignore_index, ctx.smoothing, ctx.sums, ctx.made = inputs[5:9]
    (class_weights, ctx.scale, ctx.softcap), ctx.size = options_in(inputs[9:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], class_weights, *output[1:])


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative, so no create_graph=True")
    *tensors, class_weights, of_input, of_weight, of_bias = ctx.saved_tensors
    needed = [int(each) for each in ctx.needs_input_grad[:3]]
    grad = scale_for(grad, tensors[3] != ctx.ignore_index) if ctx.sums else grad
    if not ctx.sums or any(each and not made for made, each in zip(ctx.made, needed, strict=True)):
        arguments = *tensors, grad, ctx.ignore_index, ctx.smoothing, True, needed
        gradients = _call(arguments, LossOptions(class_weights, ctx.scale, ctx.softcap), ctx.size)[
            1:
        ]
    elif not torch.compiler.is_compiling() and all(map(is_plain_tensor, (grad, of_weight))):
        # In place, to spare a copy of the largest tensor. A second backward makes them again.
        gradients = [each.data.mul_(grad) for each in (of_input, of_weight, of_bias)]
        ctx.made = [0, 0, 0]
    else:
        gradients = [of_input * grad, of_weight * grad, of_bias * grad]
    kept = [each if need else None for each, need in zip(gradients, needed, strict=True)]
    return (*kept, *[None] * (len(ctx.needs_input_grad) - 3))


_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? grad, int ignore_index,"
    " float smoothing, bool sums, int[] wanted"
)


def _define(prefix: str, arguments: str) -> None:
    name, results = f"_linear_cross_entropy.{prefix}", "(Tensor, Tensor, Tensor, Tensor)"
    for each in define_sized_and_counted(name, arguments, results, _head, _fake_head):
        torch.library.register_autograd(each, _backward, setup_context=_save)


_define("", _ARGUMENTS)
_define("shaped_", f"{_ARGUMENTS}, Tensor? class_weights, float scale, float? softcap")


def _complaint(input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> str | None:
    if weight.dim() > 2:
        return f"a linear_weight of more than two dimensions needs {_NAMESAKE}"
    if target.is_floating_point():
        return f"target must hold class indices as int64; probabilities need {_NAMESAKE}"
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
        return _ONE_DEVICE
    return None


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    lowers = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if lowers else tensor


def _complaint_of_options(options: LossOptions, weight: Tensor) -> str | None:
    class_weights, scale, softcap = options
    if not -math.inf < scale < math.inf:
        return f"scale must be finite, but is {scale}"
    if softcap is not None and not 0 < softcap < math.inf:
        return f"softcap must be positive and finite, but is {softcap}"
    if class_weights is None:
        return None
    if class_weights.shape != weight.shape[:1] or not class_weights.is_floating_point():
        found = f"{list(class_weights.shape)} and {class_weights.dtype}"
        return f"weight must have shape [{weight.shape[0]}] and a floating dtype, but has {found}"
    if class_weights.requires_grad and torch.is_grad_enabled():
        return "there is no derivative for weight, so it must not require a gradient"
    return None if class_weights.device == weight.device else _ONE_DEVICE


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0,
    size: int | None = None,
    scale: float = 1,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
    options: Any = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, for `input` of [..., H].

    It computes no logits for ignored rows, and holds only a chunk of the others' at a time. With
    `size`, the most rows that have a target, it does not wait for the device. The logits are
    multiplied by `scale`, and then become `softcap * tanh(logits / softcap)`.
    `dtype` is the loss's. `options`, which torch's function of this name takes, is ignored.
    """
    if isinstance(input, Proxy):
        named = {"linear_bias": linear_bias, "weight": weight, "reduction": reduction}
        shaped = {"size": size, "scale": scale, "softcap": softcap, "dtype": dtype}
        return as_fx_call(
            linear_cross_entropy,
            input,
            linear_weight,
            target,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            **named,
            **shaped,
        )
    if dtype is not None and not dtype.is_floating_point:
        raise RuntimeError(f"linear_cross_entropy: dtype must be floating, but is {dtype}")
    tensors = [input, linear_weight, linear_bias]
    device = input.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device)
    if autocasts:
        tensors = [_autocast(each, torch.get_autocast_dtype(device)) for each in tensors]
    ignored = -100 if ignore_index is None else ignore_index
    options = LossOptions(weight, scale, softcap)
    loss = head_loss(tensors, target, reduction, ignored, label_smoothing, size, options)
    return loss.to(dtype or (loss if autocasts else input).dtype)


def mean_loss(total: Tensor, target: Tensor, ignore_index: int, class_weights: Any) -> Tensor:
    """As cross_entropy's: NaN with a gradient of zeros, where no target counts."""
    kept = target != ignore_index
    if class_weights is None:
        count = ops.bool_sum.default(kept)
    else:
        each = class_weights.detach().to(total.dtype)[target.clamp(0, len(class_weights) - 1)]
        count = ops.masked_sum.default(each, kept)
    has_targets = count != 0 if class_weights is None else ops.bool_any.default(kept)
    return torch.where(has_targets, total / torch.where(has_targets, count, 1), math.nan)


def head_loss(
    tensors: Sequence[Any],
    target: Tensor,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    size: int | None,
    options: LossOptions,
) -> Tensor:
    """Takes input, weight and bias as they are. A half type gives float32."""
    input, weight, bias = tensors
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(
            f'linear_cross_entropy: reduction must be "mean", "sum" or "none", but is {reduction!r}'
        )
    complaint = _complaint(input, weight, bias, target) or _complaint_of_options(options, weight)
    if not 0 <= smoothing <= 1:
        complaint = f"label_smoothing must be between 0 and 1, but is {smoothing}"
    if complaint:
        raise RuntimeError(f"linear_cross_entropy: {complaint}")
    target, sums = target.long(), reduction != "none"
    early = sums and may_differentiate_early(input)
    wanted = [int(early and each is not None and each.requires_grad) for each in tensors]
    arguments = input, weight, bias, target, None, ignore_index, smoothing, sums, wanted
    loss = _call(arguments, options, size)[0]
    if reduction == "mean":
        return mean_loss(loss, target, ignore_index, options.class_weights)
    return loss
