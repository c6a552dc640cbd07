"""A mixture of experts at a fixed capacity. An expert that is full drops its later tokens."""

import torch
from torch import Tensor
from torch.nn import functional

import torchmask

CHOICES = 2  # experts for each token


def route(tokens: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
    """Which tokens each expert gets, and with what weight: both [experts, tokens]."""
    gates = functional.linear(tokens, router).softmax(-1)
    chosen = torch.zeros_like(gates, dtype=torch.bool).scatter(1, gates.topk(CHOICES).indices, True)
    return chosen.t(), gates.t()


def moe(tokens: Tensor, router: Tensor, experts: Tensor, capacity: int) -> Tensor:
    """One dispatch, one batched product and one combine. A spare row has a gate of 0."""
    chosen, gates = route(tokens, router)
    places, _ = torchmask.mask_indices(chosen, capacity, batch_dims=1, fill=0, check="none")
    gates, _ = torchmask.pack(gates, chosen, capacity, batch_dims=1, check="none")
    rows = tokens.index_select(0, places.flatten()).unflatten(0, places.shape)
    outputs = (rows @ experts) * gates[..., None]
    return torch.zeros_like(tokens).index_add_(0, places.flatten(), outputs.flatten(0, 1))


def stock_moe(tokens: Tensor, router: Tensor, experts: Tensor, capacity: int) -> Tensor:
    output = torch.zeros_like(tokens)
    for chosen, gates, expert in zip(*route(tokens, router), experts, strict=True):
        places = chosen.nonzero()[:capacity, 0]
        output.index_add_(0, places, (tokens[places] @ expert) * gates[places, None])
    return output


def layer(tokens: int, width: int, experts: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """Made-up arguments, with a tenth more capacity than an even split needs."""
    weights = torch.randn(experts, width + 1, width) / width**0.5
    capacity = int(1.1 * CHOICES * tokens / experts)
    return torch.randn(tokens, width), weights[:, 0].clone(), weights[:, 1:].clone(), capacity


def main() -> None:
    arguments = layer(256, 32, 8)
    torch.testing.assert_close(moe(*arguments), stock_moe(*arguments))
    print(f"8 experts of capacity {arguments[-1]}: the output agrees with stock")


if __name__ == "__main__":
    main()
