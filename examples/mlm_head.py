"""A masked-language-model head that computes logits for the masked tokens only."""

import torch
from torch import Tensor
from torch.nn import functional

import torchmask

IGNORE = -100  # the label of a token that was not masked


def mlm_loss(hidden: Tensor, labels: Tensor, weight: Tensor, capacity: int) -> Tensor:
    """The loss over all [B, T] tokens, from the logits of `capacity` rows.

    Spare rows get the ignored label, so they add nothing to the loss or to any gradient.
    """
    masked = labels != IGNORE
    rows, _ = torchmask.pack(hidden, masked, capacity)
    targets, _ = torchmask.pack(labels, masked, capacity, fill=IGNORE)
    return functional.cross_entropy(functional.linear(rows, weight), targets, ignore_index=IGNORE)


def main() -> None:
    torch.manual_seed(0)
    hidden, weight = torch.randn(8, 128, 64), torch.randn(1000, 64) / 8
    labels = torchmask.masked_fill(torch.randint(1000, (8, 128)), torch.rand(8, 128) > 0.15, IGNORE)
    capacity = labels.numel() // 5  # 15% are masked on average, so this leaves a margin
    loss = mlm_loss(hidden, labels, weight, capacity)
    print(f"loss {loss:.3f} from the logits of {capacity} rows instead of {labels.numel()}")


if __name__ == "__main__":
    main()
