"""What the operators share that make a layer's logits a chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor

# The logits of a chunk, and the rows that pay for reading the weight again. A GPU's products are
# so much faster than its memory that it needs far more; those figures are estimates.
CHUNKS = {"cpu": (1 << 23, 128), "cuda": (1 << 26, 2048)}


def is_captured(tensor: Tensor) -> bool:
    """Whether the host cannot read it now."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def size_for_a_capture(keep: Tensor, size: int | None) -> int | None:
    return keep.numel() if size is None and is_captured(keep) else size


def chunks_of(rows: int, width: int, device: torch.device) -> list[slice]:
    """All of about one length. `width` is how many numbers are held for each row."""
    logits, least_rows = CHUNKS[device.type]
    most = max(logits // max(width, 1), least_rows)
    count = -(-rows // most)
    return [slice(rows * n // count, rows * (n + 1) // count) for n in range(count)]


def scale_for(grad: Tensor, keep: Tensor) -> Tensor:
    """For gradients that were made early. Of no rows they stay 0, though `loss / 0` makes `grad`
    infinite."""
    return torch.where(keep.any(), grad, 0)


def may_differentiate_early(input: Tensor) -> bool:
    """float16 gradients need the loss scale first, and an exported program may never want any."""
    is_trained = torch.is_grad_enabled() and not torch.compiler.is_exporting()
    return is_trained and input.dtype != torch.float16


def add_layer_gradients(
    of_logits: Tensor, chunk: Tensor, of_weight: Tensor, of_bias: Tensor, is_first: bool
) -> None:
    """One that is not wanted is empty. `of_weight` need not be cleared before the first chunk."""
    if of_bias.numel():
        of_bias += of_logits.sum(0, dtype=of_bias.dtype)
    if of_weight.numel() and chunk.dtype == of_weight.dtype:
        of_weight.addmm_(of_logits.t(), chunk, beta=0 if is_first else 1)
    elif of_weight.numel():
        (of_weight.copy_ if is_first else of_weight.add_)(of_logits.to(chunk.dtype).t() @ chunk)


def define_sized_and_counted(
    name: str, arguments: str, results: str, kernel: Any, fake: Any
) -> list[str]:
    """An operator that is given its number of rows, and one that counts them on the host. `name`
    lacks the last word of each overload. Returns their full names."""
    forms = {"sized": (", SymInt size", ()), "counted": ("", (torch.Tag.cudagraph_unsafe,))}
    names = [f"torchmask::{name}{form}" for form in forms]
    for full_name, (size, tags) in zip(names, forms.values(), strict=True):
        schema = f"({arguments}{size}) -> {results}"
        torch.library.define(full_name, schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        torch.library.impl(full_name, ("cpu", "cuda"), kernel)
        torch.library.register_fake(full_name, fake)
    return names
