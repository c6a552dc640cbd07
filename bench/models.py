"""Whole steps of unmodified models, and tiny calls, with and without `torchmask.accelerate()`.

The models are small and randomly initialised. The tests run the same steps.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torchvision.models.detection import RetinaNet

import torchmask
from bench.measure import OURS, STOCK, Case

Step = Callable[[], list[Tensor]]

VOCABULARY = 1000
SPECIAL_TOKEN = VOCABULARY - 1
IGNORED_LABEL = -100


def _transformer(width: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }


def _loss_and_gradients(model: Any, **batch: Tensor) -> list[Tensor]:
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return [output.loss, output.logits, *gradients]


def llava_step(width: int, patches_across: int) -> Step:
    """Forward and backward, on two samples that each have one image among their text."""
    side, image_tokens = 14 * patches_across, patches_across**2
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **_transformer(32), image_size=side, patch_size=14
        ),
        text_config=transformers.LlamaConfig(**_transformer(width), vocab_size=VOCABULARY),
        image_token_index=SPECIAL_TOKEN,
    )
    model = transformers.LlavaForConditionalGeneration(config).train()
    tokens = torch.randint(SPECIAL_TOKEN, (2, image_tokens + 24))
    for sample, start in enumerate((3, 11)):
        tokens[sample, start : start + image_tokens] = SPECIAL_TOKEN
    labels = tokens.masked_fill(tokens == SPECIAL_TOKEN, IGNORED_LABEL)
    images = torch.randn(2, 3, side, side)
    return lambda: _loss_and_gradients(model, input_ids=tokens, pixel_values=images, labels=labels)


def masked_lm_step(width: int, length: int) -> Step:
    """Hides 15% of the tokens, then runs ModernBERT, whose head selects those by a mask."""
    special = dict.fromkeys(("pad", "bos", "eos", "cls", "sep"), 0)
    config = transformers.ModernBertConfig(
        **_transformer(width),
        **{f"{name}_token_id": token for name, token in special.items()},
        vocab_size=VOCABULARY,
        sparse_prediction=True,
    )
    model = transformers.ModernBertForMaskedLM(config).train()
    tokens = torch.randint(1, SPECIAL_TOKEN, (4, length))
    hidden = torch.rand(tokens.shape) < 0.15

    def step() -> list[Tensor]:
        inputs, labels = tokens.clone(), tokens.clone()
        inputs[hidden] = SPECIAL_TOKEN
        labels[~hidden] = IGNORED_LABEL
        return _loss_and_gradients(model, input_ids=inputs, labels=labels)

    return step


def detection_step(anchors: int) -> Step:
    """RetinaNet's post-process: threshold, top k, decode and suppress, over 91 classes."""
    backbone: Any = torch.nn.Identity()
    backbone.out_channels = 8
    model = RetinaNet(backbone, num_classes=91, topk_candidates=200).eval()
    head = {
        "cls_logits": [torch.randn(1, anchors, 91) - 5],
        "bbox_regression": [torch.randn(1, anchors, 4) / 10],
    }
    corners = torch.rand(anchors, 2) * 400
    boxes = [[torch.cat([corners, corners + 64], dim=1)]]
    return lambda: list(model.postprocess_detections(head, boxes, [(512, 512)])[0].values())


def point_cloud_step(points: int) -> Step:
    """Crops a scan to a box, drops its ground, and clamps what is left."""
    cloud, features = torch.randn(points, 3), torch.randn(points, 4, requires_grad=True)

    def step() -> list[Tensor]:
        inside = cloud[:, 0].abs() < 1
        kept, own = cloud[inside], features[inside]
        loss = own[kept[:, 2] > -0.5].clamp(-1, 1).sum()
        return [kept, loss, *torch.autograd.grad(loss, features)]

    return step


def _repeat(call: Callable[[], Any]) -> Any:
    """So often that entering a block does not count."""
    for _ in range(500):
        result = call()
    return result


def small_calls() -> Iterator[Case]:
    x, y, mask, index = torch.randn(64), torch.randn(64), torch.rand(64) < 0.5, torch.arange(8)
    calls: list[tuple[str, Callable[[], Any], float]] = [
        ("x + y", lambda: x + y, 0.9),
        ("x.shape", lambda: x.shape, 0.9),
        ("x[indices]", lambda: x[index], 0.9),
        ("where", lambda: torch.where(mask, x, y), 0.9),
        ("masked_fill", lambda: x.masked_fill(mask, 0), 0.9),
        ("x[mask]", lambda: x[mask], 1),
    ]
    for name, call, goal in calls:
        stock = partial(_repeat, call)
        contenders = {OURS: torchmask.accelerate()(stock), STOCK: stock}
        yield Case(f"{name}, 500 calls on 64 elements", contenders, {STOCK: goal})


def cases() -> Iterator[Case]:
    yield from small_calls()
    torch.manual_seed(0)
    for name, step in (
        ("LLaVA training step", llava_step(width=256, patches_across=24)),
        ("masked-LM training step", masked_lm_step(width=256, length=256)),
        ("RetinaNet post-process", detection_step(anchors=20_000)),
        ("point-cloud step", point_cloud_step(points=500_000)),
    ):
        contenders = {OURS: torchmask.accelerate()(step), STOCK: step}
        yield Case(f"{name}, accelerate()", contenders, {STOCK: 1})
