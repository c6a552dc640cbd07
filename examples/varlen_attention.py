"""Self-attention over the real tokens of a padded batch."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

import torchmask


def attend(qkv: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """From [B, T, 3 * H] to [B, T, H]."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def attention(
    hidden: Tensor, mask: Tensor, weight: Tensor, heads: int, size: int | None = None
) -> Tensor:
    """On a GPU, give a `size`, and hand `cu_seqlens` to a variable-length kernel, not to a loop.

    Such a kernel writes only the rows of its sequences. Without `cover`, the spare rows would keep
    whatever was in memory, and that would reach the gradient of `weight`.
    """
    tokens, cu_seqlens, _ = torchmask.unpad(hidden, mask, size, cover=size is not None)
    lengths = [end - start for start, end in pairwise(cu_seqlens.tolist()) if end > start]
    sequences = functional.linear(tokens, weight).split(lengths)
    return torchmask.repad(torch.cat([attend(qkv[None], heads)[0] for qkv in sequences]), mask)


def stock_attention(hidden: Tensor, mask: Tensor, weight: Tensor, heads: int) -> Tensor:
    output = attend(functional.linear(hidden, weight), heads, mask.bool()[:, None, None])
    return output * mask[..., None]


def batch(sequences: int, length: int, width: int) -> tuple[Tensor, Tensor, Tensor, int]:
    mask = torch.arange(length) < torch.randint(1, length + 1, (sequences, 1))
    weight = torch.randn(3 * width, width) / width**0.5
    return torch.randn(sequences, length, width), mask.long(), weight, 4


def main() -> None:
    arguments = batch(4, 32, 16)
    torch.testing.assert_close(attention(*arguments, size=128), stock_attention(*arguments))
    print(f"attention over {arguments[1].sum()} of {arguments[1].numel()} tokens agrees with stock")


if __name__ == "__main__":
    main()
