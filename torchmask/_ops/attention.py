"""Attention on the CPU for packed tokens, with each sequence on its own."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmask._compat.runtime import dispatch
from torchmask._ops.boolean import bool_all


class _Run(NamedTuple):
    """Sequences in a row whose tokens lie in the same places."""

    sequences: int
    queries: slice  # of the packed rows
    keys: slice
    options: dict[str, Any]  # for torch's kernel

    def of(self, rows: Tensor, part: slice) -> Tensor:
        """As [sequences, heads, tokens, ...]."""
        return rows[part].unflatten(0, (self.sequences, -1)).transpose(1, 2)


def _places(kept: Tensor) -> list[Any]:
    """For each sequence a range, or a tuple if its tokens have gaps."""
    ends = kept.sum(1), kept.byte().argmax(1), kept.shape[1] - kept.flip(1).byte().argmax(1)
    return [
        range(first, first + count)
        if count in (0, end - first)
        else tuple(kept[at].nonzero()[:, 0].tolist())
        for at, (count, first, end) in enumerate(torch.stack(ends, 1).tolist())
    ]


def _at(mask: Tensor, dim: int, places: Any) -> Tensor:
    if mask.shape[dim] == 1:
        return mask
    if isinstance(places, range):
        return mask.narrow(dim, places.start, len(places))
    return mask.index_select(dim, torch.tensor(places))


def _runs(like: Tensor, mask: Any, queries: Tensor, keys: Tensor, *options: Any) -> Iterator[_Run]:
    (is_causal, scale), length = options, keys.shape[-1]
    mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
    places = zip(*(_places(each.view(-1, length)) for each in (queries, keys)), strict=True)
    sequence = query = key = 0
    for (of_queries, of_keys), same in itertools.groupby(places):
        count, part = len(list(same)), None
        is_square = of_queries == of_keys
        if mask is not None:
            part = _at(
                _at(_at(mask, 0, range(sequence, sequence + count)), 2, of_queries), 3, of_keys
            )
        elif not is_square:
            part = (torch.tensor(of_keys) <= torch.tensor(of_queries)[:, None])[None, None]
        if part is not None and part.dtype == torch.bool:
            part = (
                None
                if bool_all(part)
                else like.new_zeros(part.shape).masked_fill_(~part, -math.inf)
            )
        part = None if part is None else part.expand(-1, -1, len(of_queries), len(of_keys))
        given = {"is_causal": is_causal and is_square, "attn_mask": part, "scale": scale}
        ends = query + count * len(of_queries), key + count * len(of_keys)
        if of_queries:
            yield _Run(
                count, slice(query, ends[0]), slice(key, ends[1]), given | {"dropout_p": 0.0}
            )
        sequence, (query, key) = sequence + count, ends


def _with_dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]


def _blanks(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


@torch.library.custom_op(
    "torchmask_layers::attention_by_sequence", mutates_args=(), device_types="cpu"
)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each query's sum."""
    results, (query, key, value) = _blanks(query), _with_dense_rows(query, key, value)
    for run in _runs(query, mask, queries, keys, is_causal, scale):
        given = run.of(query, run.queries), run.of(key, run.keys), run.of(value, run.keys)
        made = dispatch.ATTENTION_ON_THE_CPU(*given, **run.options)
        for result, part in zip(results, made, strict=True):
            run.of(result, run.queries).copy_(part)
    return results


@torch.library.custom_op(
    "torchmask_layers::attention_by_sequence_backward", mutates_args=(), device_types="cpu"
)
def _backward(
    tensors: list[Tensor],
    mask: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    is_causal: bool,
    scale: float | None,
) -> list[Tensor]:
    """`tensors` are the result's gradient, the query, key and value, and both results."""
    tensors = _with_dense_rows(*tensors)
    gradients = [each.new_zeros(each.shape) for each in tensors[1:4]]
    for run in _runs(tensors[1], mask, queries, keys, is_causal, scale):
        parts = run.queries, run.queries, run.keys, run.keys, run.queries, run.queries
        made = dispatch.ATTENTION_ON_THE_CPU_BACKWARD(*map(run.of, tensors, parts), **run.options)
        for gradient, part, each in zip(gradients, parts[1:], made, strict=False):
            run.of(gradient, part).copy_(each)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])


def _differentiate(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return *_backward([grad, *saved[:5]], *saved[5:], *ctx.options), *[None] * 5


_forward.register_fake(_blanks)
_backward.register_fake(lambda tensors, *rest: [x.new_empty(x.shape) for x in tensors[1:4]])
_forward.register_autograd(_differentiate, setup_context=_save)


def attention_by_sequence(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """For [rows, heads, width]. Then come the mask for all rows, or None for causal attention; a
    mask of the batch for the queries, and one for the keys, which holds them; is_causal; scale."""
    heads = query.shape[1]
    key, value = (
        each if each.shape[1] == heads else each.repeat_interleave(heads // each.shape[1], 1)
        for each in (key, value)
    )
    return _forward(query, key, value, *rest)[0]
