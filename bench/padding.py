"""Unedited transformers on padded batches, under torchmask.compile and under torch.compile.

The two MiniLMs are pretrained, and are fetched from Hugging Face.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import onnxruntime
import torch
import transformers
from torch import Tensor, nn

import torchmask
from bench.measure import OURS, STOCK, Case

SEQUENCES, LENGTH = 16, 96
# The shortest sequence, and the target. The others are evenly spread from there to LENGTH.
BATCHES = {"half padding": (2, 1.6), "sorted by length": (80, 1.0), "no padding": (LENGTH, 0.97)}


def _batch(shortest: int) -> tuple[Tensor, Tensor]:
    lengths = torch.linspace(shortest, LENGTH, SEQUENCES).long()[torch.randperm(SEQUENCES)]
    return torch.randint(999, 8000, (SEQUENCES, LENGTH)), (
        torch.arange(LENGTH) < lengths[:, None]
    ).long()


def _compiled_both_ways(function: Any) -> dict[str, Any]:
    """Dynamo keeps compiled code by code object."""
    torch.compiler.reset()
    twin = FunctionType(function.__code__.replace(), globals())
    return {OURS: torchmask.compile(function), STOCK: torch.compile(twin)}


def _embed(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    weights = mask[..., None].float()
    return (model(ids, mask).last_hidden_state * weights).sum(1) / weights.sum(1)


class _Embedder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return _embed(self.model, ids, mask)


def _in_onnxruntime(model: nn.Module) -> Callable[..., Any]:
    exported: Any = torch.onnx.export(
        _Embedder(model).eval(), _batch(2), dynamo=True, verbose=False
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    return lambda ids, mask: session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0]


def _embeddings() -> Iterator[Case]:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ways: dict[str, Any] = {
        name: torch.no_grad()(partial(x, model)) for name, x in _compiled_both_ways(_embed).items()
    }
    ways["onnxruntime"] = _in_onnxruntime(model)
    for name, (shortest, goal) in BATCHES.items():
        batch = _batch(shortest)
        contenders = {way: partial(each, *batch) for way, each in ways.items()}
        yield Case(f"MiniLM embeddings, {name}", contenders, {STOCK: goal}, tolerance=1e-4)


def _ranking_loss(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(ids, mask).logits.view(-1, 2).log_softmax(1)[:, 0].mean().neg()


def _language_loss(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(ids, mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss


def _ways_to_train(model: nn.Module) -> dict[str, Any]:
    """Ours is the README's line. Stock is spared the logits too."""
    stock, ours = _compiled_both_ways(_language_loss)[STOCK], copy.copy(model)
    torchmask.compile_module(ours, training_outputs=["loss"])
    return {OURS: lambda _, *batch: _language_loss(ours, *batch), STOCK: stock}


def _training(title: str, model: nn.Module, ways: Any, has_dropout: bool) -> Iterator[Case]:
    def step(compiled: Any, *batch: Tensor) -> Tensor:
        model.zero_grad()
        (loss := compiled(model, *batch)).backward()
        return loss.isfinite() if has_dropout else loss.detach()

    for name, (shortest, goal) in BATCHES.items():
        batch = _batch(shortest)
        contenders = {way: partial(step, each, *batch) for way, each in ways.items()}
        yield Case(f"{title}, {name}", contenders, {STOCK: goal}, tolerance=1e-4)


def cases() -> Iterator[Case]:
    yield from _embeddings()
    kind = transformers.AutoModelForSequenceClassification
    reranker = kind.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2").train()
    yield from _training(
        "Training a MiniLM reranker", reranker, _compiled_both_ways(_ranking_loss), has_dropout=True
    )
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=8000, **sizes, **heads)
    ).train()
    yield from _training("Training a small Llama", llama, _ways_to_train(llama), has_dropout=False)
