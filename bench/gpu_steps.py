"""Times whole training steps on a GPU: static=True against torch.compile, with reduce-overhead."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import torchmask
from bench import gpu_report
from bench.inputs import random_mask
from bench.measure import OURS, Case, Contender, measure
from examples import train_depth

COMPILED = "torch.compile"
BATCHES = 4  # torch.compile records a graph for each count, so few of them are its best case
WARM_UP_PASSES = 3
EXPERTS = 8


@dataclass
class Job:
    model: nn.Module
    loss_of: Callable[..., Tensor]  # of the model and a batch
    draw_batch: Callable[[], tuple[Tensor, ...]]
    options: dict[str, Any] = field(default_factory=dict)  # of torchmask.compile


def depth(scale: int) -> Job:
    def draw_batch() -> tuple[Tensor, Tensor]:
        images = torch.rand(2, 3, 8 * scale, 8 * scale)
        return images, (images[:, :1] + 1) * random_mask(*images[:, :1].shape, density=0.3)

    return Job(train_depth.make_model(), train_depth.depth_loss, draw_batch)


def detection_loss(model: nn.Module, features: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
    outputs, positive, counted = model(features), labels > 0, labels >= 0
    loss = functional.cross_entropy(outputs[counted][:, 4:], labels[counted])
    if positive.any():
        loss = loss + functional.smooth_l1_loss(outputs[positive, :4], boxes[positive])
    return loss


def detection(scale: int) -> Job:
    anchors = 64 * scale**2

    def draw_batch() -> tuple[Tensor, ...]:
        labels = torch.randint(1, 20, (anchors,)) * random_mask(anchors, density=0.05)
        ignored = random_mask(anchors, density=0.1)
        return torch.randn(anchors, 64), torch.randn(anchors, 4), labels.masked_fill(ignored, -1)

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 24))
    return Job(model, detection_loss, draw_batch)


def token_loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(model(tokens), labels)


def language(scale: int) -> Job:
    length, width, classes = 128 * scale, 16 * scale, 1024 * scale

    def draw_batch() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(classes, (length,))
        return tokens, tokens.masked_fill(random_mask(length, density=0.85), -100)

    layers = nn.Embedding(classes, width), nn.Linear(width, width), nn.GELU()
    model = nn.Sequential(*layers, nn.Linear(width, classes))
    return Job(model, token_loss, draw_batch, {"head_capacity": 0.3})


def routed_loss(experts: nn.ModuleList, tokens: Tensor, choices: Tensor) -> Tensor:
    out = torch.zeros_like(tokens)
    for number, expert in enumerate(experts):
        chosen = choices == number
        out[chosen] = expert(tokens[chosen]).relu()
    return functional.mse_loss(out, tokens)


def mixture(scale: int) -> Job:
    length, width = 128 * scale, 16 * scale

    def draw_batch() -> tuple[Tensor, Tensor]:
        return torch.randn(length, width), torch.randint(EXPERTS, (length,))

    experts = nn.ModuleList(nn.Linear(width, width) for _ in range(EXPERTS))
    return Job(experts, routed_loss, draw_batch, {"capacity": 2 / EXPERTS})


JOBS = {
    "depth model": depth,
    "detection losses, with a branch": detection,
    "vocabulary head, 15% labelled": language,
    "mixture of experts, with a capacity": mixture,
}


def training(job: Job, loss_of: Callable[..., Tensor], batches: list[Any]) -> Contender:
    """A step on each batch. At a rate of 0, the contenders go on computing the same losses."""
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0)

    def steps() -> list[Tensor]:
        losses = []
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            loss = loss_of(job.model, *batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach().clone())
        torch.cuda.synchronize()
        return losses

    for _ in range(WARM_UP_PASSES):
        steps()
    return steps


def run_job(name: str, rehearse: bool) -> dict[str, Any]:
    torch.compiler.reset()
    job = JOBS[name](1 if rehearse else 32)
    job.model.cuda()
    batches = [[each.cuda() for each in job.draw_batch()] for _ in range(BATCHES)]

    def own_frame(*arguments: Any) -> Tensor:
        """torch.compile may have dynamo skip that of `loss_of`, for every backend."""
        return job.loss_of(*arguments)

    versions = {
        OURS: torchmask.compile(own_frame, static=True, mode="reduce-overhead", **job.options),
        COMPILED: torch.compile(job.loss_of, mode="reduce-overhead"),
        "eager": job.loss_of,
    }
    contenders = {who: training(job, each, batches) for who, each in versions.items()}
    timings = measure(Case(name, contenders, tolerance=1e-2), rounds=2 if rehearse else 9)
    of_a_step = {who: replace(x, seconds=x.seconds / BATCHES) for who, x in timings.items()}
    return {
        "timings": {who: asdict(timing) for who, timing in of_a_step.items()},
        "targets": [gpu_report.target(f"speed over {COMPILED}", timings[COMPILED].ratio, 1)],
    }


if __name__ == "__main__":
    sys.exit(gpu_report.main(__doc__, {name: partial(run_job, name) for name in JOBS}))
