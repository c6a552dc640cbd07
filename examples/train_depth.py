"""Trains a small depth model on sparse measurements. The loss is ordinary mask indexing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import torchmask


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1), nn.Softplus()
    )


def draw_batch() -> tuple[Tensor, Tensor]:
    """Images, and a depth that follows their brightness. Where the sensor gave none, it is 0."""
    images = torch.rand(4, 3, 32, 32)
    depth = (2 * images.mean(1, keepdim=True)).exp()
    return images, depth * (torch.rand(depth.shape) < torch.empty(()).uniform_(0.1, 0.9))


def depth_loss(model: nn.Module, images: Tensor, depth: Tensor) -> Tensor:
    measured = depth > 0
    error = model(images)[measured].log() - depth[measured].log()
    return (error**2).mean() - 0.5 * error.mean() ** 2


def train(loss_of: Callable[..., Tensor], steps: int) -> list[float]:
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for _ in range(steps):
        loss = loss_of(model, *draw_batch())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main() -> None:
    print(torchmask.explain(depth_loss)(make_model(), *draw_batch()))
    losses = train(torchmask.compile(depth_loss), steps=100)
    print(f"loss {losses[0]:.3f} at first, and {losses[-1]:.3f} after {len(losses)} steps")


if __name__ == "__main__":
    main()
