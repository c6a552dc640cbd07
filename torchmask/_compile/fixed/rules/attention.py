"""The fused attention operators. Samples may be selected, and on the CPU queries and keys too."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmask._compat import dynamo
from torchmask._compile.fixed.context import Context, Result, data_of, rule
from torchmask._compile.fixed.layout import Padded, along

_ON_THE_CPU = "aten._scaled_dot_product_flash_attention_for_cpu"
_ON_CUDA = [f"aten._scaled_dot_product_{x}_attention" for x in ("flash", "efficient", "cudnn")]
_OF_KEYS = ("key", "value")
_MASKS = ("attn_mask", "attn_bias")


def _line_up(cx: Context, given: dict[str, Any], names: list[str], dim: int) -> None:
    """Packed, so that a slot is a position for `is_causal`."""
    if own := next(filter(None, (given[name].layouts[dim] for name in names)), None):
        target = cx.packed(own.length, own.slots) if dim else own
        given |= {name: cx.moved(given[name], dim, target) for name in names}


def _mask_of_keys(query: Padded, key: Padded, mask: Tensor | None, is_causal: bool) -> Tensor:
    allowed = along(key.layouts[2].valid, 3, 4)
    if is_causal:
        rows = torch.arange(query.data.shape[2], device=allowed.device)
        allowed = allowed & (key.layouts[2].iota() <= rows[:, None])
    return torch.where(allowed, query.data.new_zeros(()) if mask is None else mask, -math.inf)


@rule(*(name + part for name in (_ON_THE_CPU, *_ON_CUDA) for part in ("", "_backward")))
def _attention(cx: Context, *args: Any, **options: Any) -> Result:
    """All padding is zeroed, so a query that is padding adds nothing to a gradient."""
    given = dynamo.named_arguments(cx.op, args, options)
    tensors = [name for name, x in given.items() if isinstance(x, Padded) and x.ndim >= 3]
    rows = [name for name in tensors if name not in _MASKS]
    has_rows = any(given[name].layouts[2] for name in rows)
    if any(given[x].layouts[1] or any(given[x].layouts[3:]) for x in rows):
        cx.refuse("has no rule for a selection of heads or features")
    if has_rows and not str(cx.op).startswith(_ON_THE_CPU):
        cx.refuse("has a rule for selected tokens only with the math backend of sdpa_kernel")
    if given.get("dropout_p") and not cx.options.static:
        cx.refuse("would draw other random numbers for a padded selection")
    _line_up(cx, given, rows, 0)
    _line_up(cx, given, [name for name in rows if name in _OF_KEYS], 2)
    _line_up(cx, given, [name for name in rows if name not in _OF_KEYS], 2)
    query, key = given["query"], given["key"]
    scores = [*query.layouts[:3], key.layouts[2]]
    for name in filter(given.get, _MASKS):
        sizes = [*query.data.shape[:3], key.data.shape[2]]
        given[name] = cx.broadcast_to(given[name], scores, sizes)
    given = {
        name: x.filled(0) if isinstance(x, Padded) else data_of(x) for name, x in given.items()
    }
    if key.layouts[2]:
        mask = _mask_of_keys(query, key, given.get("attn_mask"), given.get("is_causal", False))
        given |= {"attn_mask": mask, "is_causal": False}
    is_backward = "grad_out" in given
    layouts = (
        [query.layouts, key.layouts, key.layouts, scores] if is_backward else [query.layouts] * 2
    )
    found = zip(cx.op(**given), [*layouts, *[[]] * len(cx.result)], strict=False)
    return [
        Padded(x, [*own, *[None] * x.dim()][: x.dim()]) if isinstance(x, Tensor) else None
        for x, own in found
    ]
