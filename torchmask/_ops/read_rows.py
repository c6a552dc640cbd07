"""The rows that a model's layers have to compute, as masks and as indices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmask._library import ops
from torchmask._ops.boolean import bool_any
from torchmask._ops.chunks import is_captured
from torchmask._ops.reduce import masked_sum
from torchmask._ops.select import mask_indices

LEAST_ROWS = 2  # so that tracing need not ask whether there are 0 or 1


def at_least_two(read: Tensor) -> Tensor:
    is_first = torch.arange(read.numel(), device=read.device).view(read.shape) < LEAST_ROWS
    return read | (is_first & (read.sum() < LEAST_ROWS))


class _Sight(NamedTuple):
    """What the queries of one attention see."""

    keys: Tensor  # [sequences or 1, queries or 1, keys or 1]
    # Where a finite number masks all keys of a query, softmax gives each of them a weight.
    sees_all: Tensor

    @staticmethod
    def of(mask: Tensor, lowest: float) -> "_Sight":
        """For [sequences or 1, heads, queries or 1, keys or 1]."""
        mask = mask[tuple(slice(None) if step else slice(1) for step in mask.stride())]
        if mask.dtype == torch.bool:
            return _Sight(bool_any(mask, 1), mask.new_zeros(1, 1))
        is_open = ~(mask <= lowest)
        sees_all = ~bool_any(is_open, 3) & (mask.amax(3) > -math.inf)
        return _Sight(bool_any(is_open, 1), bool_any(sees_all, 1))

    def of_queries(self, queries: Tensor) -> Tensor:
        ones = queries[:, :, None].float().expand(-1, -1, self.keys.shape[2])
        return (masked_sum(ones, self.keys, 1) > 0) | self.is_all_seen_by(queries)

    def is_all_seen_by(self, queries: Tensor) -> Tensor:
        return bool_any(self.sees_all & queries, 1, keepdim=True)


@torch.library.custom_op("torchmask_layers::with_keys", mutates_args=())
def with_keys(read: Tensor, masks: list[Tensor], lowest: list[float], is_causal: bool) -> Tensor:
    """For [sequences, tokens]: some rows that hold those that are `read`, and every key that one of
    them sees. They are the fewest, if one round of attention finds all."""
    sights = list(map(_Sight.of, masks, lowest))

    def after_a_round(rows: Tensor) -> Tensor:
        found = rows.flip(1).cumsum(1).flip(1) > 0 if is_causal else rows
        for each in sights:
            found = found | each.of_queries(rows)
        return found

    once = after_a_round(read)
    is_unfinished = bool_any(after_a_round(once) != once, 1, keepdim=True)
    most = once | is_causal
    for each in sights:
        most = most | bool_any(each.keys, 1)
    for each in sights:
        most = most | each.is_all_seen_by(most)
    return torch.where(is_unfinished, most, once).contiguous()


with_keys.register_fake(lambda read, *rest: read.new_empty(read.shape))


@torch.library.custom_op("torchmask_layers::keys_of_all_queries", mutates_args=())
def keys_of_all_queries(mask: Tensor, lowest: float) -> Tensor:
    sight = _Sight.of(mask, lowest)
    seen = bool_any(sight.keys, 1) | bool_any(sight.sees_all, 1, keepdim=True)
    return seen.expand(mask.shape[0], mask.shape[3]).contiguous()


keys_of_all_queries.register_fake(
    lambda mask, lowest: mask.new_empty(mask.shape[0], mask.shape[3], dtype=torch.bool)
)


@torch.library.custom_op(
    "torchmask_layers::counted_rows", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def counted(masks: list[Tensor]) -> list[Tensor]:
    """Each mask, and then its flat positions. While a stream captures, that is all rows."""
    if any(map(is_captured, masks)):
        masks = [each.new_ones(each.shape) for each in masks]
        counts: Sequence[int] = [each.numel() for each in masks]
    else:
        masks = [each.clone(memory_format=torch.contiguous_format) for each in masks]
        totals = [ops.bool_sum.default(each).to(masks[0].device) for each in masks]
        counts = torch.stack(totals).tolist()
    pairs = zip(masks, counts, strict=True)
    return [each for mask, n in pairs for each in (mask, mask_indices(mask.flatten(), n)[0])]


@counted.register_fake
def _(masks: list[Tensor]) -> list[Tensor]:
    made = []
    for each in masks:
        count = torch.library.get_ctx().new_dynamic_size(min=LEAST_ROWS)
        made += [each.new_empty(each.shape), each.new_empty(count, dtype=torch.int64)]
    return made


COUNTED_ROWS = torch.ops.torchmask_layers.counted_rows.default


def sized(mask: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """The same with `size` positions. A spare one repeats the first, which can do no harm."""
    index = mask_indices(mask.flatten(), size, fill=-1, check="none")[0]
    return mask, torch.where(index < 0, index[:1], index)
