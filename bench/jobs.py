"""The vocabulary head and the examples as whole jobs, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torchmask
from bench.inputs import random_mask, with_backward
from bench.measure import OURS, STOCK, Case
from examples import filter_boxes, moe_layer, ppo_step, varlen_attention


def _trained(
    name: str, ours: Any, stock: Any, arguments: Any, leaves: list[int], target: float
) -> Case:
    for index in leaves:
        arguments[index].requires_grad_()
    contenders = {OURS: with_backward(ours, *arguments), STOCK: with_backward(stock, *arguments)}
    return Case(name, contenders, {STOCK: target}, tolerance=2e-3)


def _labels(*shape: int, classes: int, share: float) -> Tensor:
    return torch.randint(classes, shape).masked_fill(~random_mask(*shape, density=share), -100)


def _stock_head(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(
        functional.linear(hidden, weight).flatten(0, 1), labels.flatten()
    )


def _stock_filter(boxes: Tensor, scores: Tensor, labels: Tensor, capacity: int) -> list[Tensor]:
    passed = scores > 0.5
    boxes, scores, labels = boxes[passed], scores[passed], labels[passed]
    best = scores.topk(capacity, sorted=False).indices.sort().values
    return [boxes[best], scores[best], labels[best]]


def _distilbert(share: float, target: float) -> Case:
    from transformers import DistilBertConfig, DistilBertForMaskedLM

    model = DistilBertForMaskedLM(DistilBertConfig()).eval()
    ids, labels = torch.randint(30522, (4, 128)), _labels(4, 128, classes=30522, share=share)

    def step(loss_of: Callable[[], Tensor]) -> list[Tensor]:
        loss = loss_of()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return [loss, gradients[0], gradients[-1]]

    torch.compiler.reset()
    compilers: dict[str, Any] = {OURS: torchmask.compile, STOCK: torch.compile}
    contenders = {
        name: partial(step, compiler(lambda: model(input_ids=ids, labels=labels).loss))
        for name, compiler in compilers.items()
    }
    name = f"DistilBertForMaskedLM compiled, [4, 128], {share:.0%} labelled"
    return Case(name, contenders, {STOCK: target}, tolerance=1e-3)


def cases() -> Iterator[Case]:
    rollout = ppo_step.rollout(64, 128, 256)
    yield _trained(
        "PPO step, [64, 128, 256]", ppo_step.ppo_loss, ppo_step.stock_ppo_loss, rollout, [0], 1
    )
    for shape in ((4096, 256, 16), (4096, 64, 64)):
        name = "mixture of experts, {} tokens of {}, {} experts".format(*shape)
        yield _trained(
            name, moe_layer.moe, moe_layer.stock_moe, moe_layer.layer(*shape), [0, 1, 2], 1
        )
    attentions = varlen_attention.attention, varlen_attention.stock_attention
    yield _trained(
        "attention, [16, 256, 256]", *attentions, varlen_attention.batch(16, 256, 256), [0, 2], 1
    )
    found = torch.rand(8400, 4), torch.randperm(8400) / 8400, torch.randint(80, (8400,))
    contenders = {
        OURS: lambda: filter_boxes.filter_boxes(*found, 0.5, 300)[:3],
        STOCK: partial(_stock_filter, *found, 300),
    }
    yield Case("the best 300 of 8400 boxes", contenders, {STOCK: 1})
    head = (
        torch.randn(8, 512, 768),
        torch.randn(30000, 768) / 30,
        _labels(8, 512, classes=30000, share=0.15),
    )
    name = "linear_cross_entropy, [8, 512, 768], 15% labelled"
    yield _trained(name, torchmask.linear_cross_entropy, _stock_head, head, [0, 1], 4)
    yield _distilbert(0.15, 1.3)
    yield _distilbert(1, 0.97)
