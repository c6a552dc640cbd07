"""Unpad a batch of sequences, pad it again, and mean-pool it."""

import torch
from torch import Tensor
from torch.nn import functional

import torchmask


def unpad(hidden: Tensor, mask: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """The real tokens of a [B, T, H] batch as [capacity, H], and where each sequence starts."""
    tokens, _ = torchmask.pack(hidden, mask, capacity)
    ends = torchmask.bool_sum(mask, dim=1).cumsum(0, dtype=torch.int32)
    return tokens, functional.pad(ends, (1, 0))


def pad(tokens: Tensor, mask: Tensor) -> Tensor:
    """The inverse of `unpad`, with zeros for padding."""
    zeros = tokens.new_zeros(()).expand(*mask.shape, tokens.shape[-1])
    return torchmask.unpack(zeros, mask, tokens)


def encode(
    hidden: Tensor, mask: Tensor, weight: Tensor, capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs a layer on the real tokens alone. Returns its output, their mean and `cu_seqlens`."""
    tokens, cu_seqlens = unpad(hidden, mask, capacity)
    output = pad(functional.linear(tokens, weight), mask)
    return output, torchmask.masked_mean(output, mask[..., None], dim=1), cu_seqlens


def main() -> None:
    mask = torch.arange(8) < torch.tensor([[3], [8], [5]])
    output, pooled, cu_seqlens = encode(torch.randn(3, 8, 16), mask, torch.randn(4, 16), 20)
    print(f"cu_seqlens {cu_seqlens.tolist()}")
    print(f"output {list(output.shape)}, pooled {list(pooled.shape)}")


if __name__ == "__main__":
    main()
