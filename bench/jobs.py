"""The vocabulary head and the examples as whole jobs, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

import torchmask
from bench.inputs import random_mask, with_backward
from bench.measure import CHUNKED, OURS, STOCK, Case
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
    return functional.cross_entropy(functional.linear(hidden, weight), labels)


def _stock_filter(boxes: Tensor, scores: Tensor, labels: Tensor, capacity: int) -> list[Tensor]:
    passed = scores > 0.5
    boxes, scores, labels = boxes[passed], scores[passed], labels[passed]
    best = scores.topk(capacity, sorted=False).indices.sort().values
    return [boxes[best], scores[best], labels[best]]


def _compiled_step(name: str, model: Any, classes: int, share: float, target: float) -> Case:
    ids, labels = torch.randint(classes, (4, 128)), _labels(4, 128, classes=classes, share=share)

    def step(loss_of: Callable[[], Tensor]) -> list[Tensor]:
        loss = loss_of()
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    torch.compiler.reset()
    compilers: dict[str, Any] = {OURS: torchmask.compile, STOCK: torch.compile}
    contenders = {
        each: partial(step, compiler(lambda: model(input_ids=ids, labels=labels).loss))
        for each, compiler in compilers.items()
    }
    name = f"{name} compiled, [4, 128], {share:.0%} labelled"
    return Case(name, contenders, {STOCK: target}, tolerance=1e-3)


def _whole_steps() -> Iterator[Case]:
    import transformers

    bert = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig()).eval()
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, "vocab_size": 32000}
    heads: dict[str, Any] = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.Gemma2Config(num_hidden_layers=2, **heads | sizes)
    gemma = transformers.Gemma2ForCausalLM(config)
    for model, classes, share, target in ((bert, 30522, 0.15, 1.3), (gemma, 32000, 0.25, 1.8)):
        yield _compiled_step(type(model).__name__, model, classes, share, target)
        yield _compiled_step(type(model).__name__, model, classes, 1, 1 if model is gemma else 0.95)


def _policy_step(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    logits = functional.linear(hidden, weight) / 0.7
    chosen = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
    return torch.where(mask, chosen + 0.01 * entropy, 0).sum() / mask.sum()


def _in_small_chunks(step: Callable[[], Any]) -> Callable[[], Any]:
    """With no more memory than torch's chunked form takes, to show what the rest buys."""
    return mock.patch.dict("torchmask._ops.chunks.CHUNKS", cpu=(1 << 20, 1))(step)


def heads() -> Iterator[Case]:
    layer = torch.randn(2048, 256), torch.randn(32000, 256) / 16
    for share in (0.15, 1):
        given = (*layer, _labels(2048, classes=32000, share=share))
        name = f"linear_cross_entropy, [2048, 256], 32K classes, {share:.0%} labelled"
        case = _trained(name, torchmask.linear_cross_entropy, _stock_head, given, [0, 1], 1)
        if hasattr(functional, "linear_cross_entropy"):  # from torch 2.14 on
            plain = functional.linear_cross_entropy
            chunked = partial(plain, options=torch.nn.LinearCrossEntropyOptions())
            rivals: dict[str, Any] = {STOCK: plain, CHUNKED: chunked}
            case.contenders = {OURS: case.contenders[OURS]}
            case.contenders |= {each: with_backward(own, *given) for each, own in rivals.items()}
        case.contenders = {
            **case.contenders,
            "torchmask in chunks of 4 MB": _in_small_chunks(case.contenders[OURS]),
        }
        yield case
    for share in (0.25, 1):
        torch.compiler.reset()
        tokens, mask = torch.randint(32000, (4, 128)), random_mask(4, 128, density=share)
        rollout = torch.randn(4, 128, 256), layer[1], tokens, mask
        name = f"log-probabilities and entropy compiled, [4, 128, 256], {share:.0%} read"
        ours, stock = torchmask.compile(_policy_step), torch.compile(_policy_step)
        yield _trained(name, ours, stock, rollout, [0, 1], 0.95)
    yield from _whole_steps()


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
