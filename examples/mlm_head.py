"""A masked-language-model head that computes logits for the masked tokens only."""

import torch
from torch import Tensor

import torchmask

IGNORE = -100  # the label of a token that was not masked


def mlm_loss(hidden: Tensor, labels: Tensor, weight: Tensor, capacity: int) -> Tensor:
    """The loss over all [B, T] tokens, from the logits of `capacity` rows."""
    return torchmask.linear_cross_entropy(
        hidden, weight, labels, ignore_index=IGNORE, size=capacity
    )


def main() -> None:
    torch.manual_seed(0)
    hidden, weight = torch.randn(8, 128, 64), torch.randn(1000, 64) / 8
    labels = torchmask.masked_fill(torch.randint(1000, (8, 128)), torch.rand(8, 128) > 0.15, IGNORE)
    capacity = labels.numel() // 5  # 15% are masked on average, so this leaves a margin
    loss = mlm_loss(hidden, labels, weight, capacity)
    print(f"loss {loss:.3f} from the logits of {capacity} rows instead of {labels.numel()}")


if __name__ == "__main__":
    main()
