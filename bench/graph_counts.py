"""Prints the README's table of the graphs in one training step of tiny, unedited models."""

import argparse
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._dynamo.utils import counters

import torchmask
from bench.whole_models import Work, retinanet, switch_transformers, wav2vec2_pretraining

VOCABULARY, IMAGE_TOKEN, IGNORED_LABEL = 40, 39, -100
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
TEXT: dict[str, Any] = TINY | {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False}
VISION = TINY | {"num_hidden_layers": 1, "patch_size": 4}
REFUSAL = re.compile(r"torchmask\.compile\(static=True\):\n.*?:\d+: (.+?)\.(?:\s|$)")


def _text(image_tokens: int = 0) -> dict[str, Tensor]:
    tokens = torch.randint(3, IMAGE_TOKEN, (2, 12))
    tokens[:, 2 : 2 + image_tokens] = IMAGE_TOKEN
    tokens[1, 9:] = 0
    labels = tokens.masked_fill((tokens == 0) | (tokens == IMAGE_TOKEN), IGNORED_LABEL)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def _work(model: nn.Module, **batch: Tensor) -> Work:
    return model, lambda: model(**batch).loss


def llama() -> Work:
    return _work(transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)), **_text())


def modernbert() -> Work:
    config = transformers.ModernBertConfig(
        **TEXT, cls_token_id=1, sep_token_id=2, sparse_prediction=True
    )
    return _work(transformers.ModernBertForMaskedLM(config), **_text())


def llava() -> Work:
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION, image_size=8),
        text_config=transformers.LlamaConfig(**DECODER),
        image_token_id=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    return _work(model, **_text(image_tokens=4), pixel_values=torch.randn(2, 3, 8, 8))


def idefics3() -> Work:
    config = transformers.Idefics3Config(
        vision_config=transformers.Idefics3VisionConfig(**VISION, image_size=16),
        text_config=transformers.LlamaConfig(**DECODER),
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
        use_cache=False,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    images = torch.randn(2, 2, 3, 16, 16)
    images[:, 1] = 0  # the model takes a blank image for padding, and drops it with a mask
    return _work(model, **_text(image_tokens=4), pixel_values=images)


def qwen2_5_vl() -> Work:
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 16}
    vision |= {"num_heads": 2, "patch_size": 2, "window_size": 8}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2_5_VLConfig(
        vision_config=vision | {"fullatt_block_indexes": [0]},
        text_config=DECODER | {"rope_parameters": rope},
        image_token_id=IMAGE_TOKEN,
    )
    batch = _text(image_tokens=4)
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).int()
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4], [1, 4, 4]])
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return _work(model, **batch, pixel_values=torch.randn(32, 24))


MODELS: list[tuple[str, str, Callable[[], Work]]] = [
    ("Llama", "transformers", llama),
    ("ModernBERT with sparse prediction", "transformers", modernbert),
    ("LLaVA", "transformers", llava),
    ("Idefics3", "transformers", idefics3),
    ("Wav2Vec2 pre-training", "transformers", lambda: wav2vec2_pretraining(0.25, 16)),
    ("Switch Transformer", "transformers", lambda: switch_transformers(12, 16, 3)),
    ("Qwen2.5-VL", "transformers", qwen2_5_vl),
    ("RetinaNet", "torchvision", lambda: retinanet(64, 32)),
]


def _step(model: nn.Module, loss_of: Callable[[], Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    model.zero_grad()
    loss = loss_of()
    loss.backward()
    # static=True may give zeros where eager code gives None.
    parameters = model.named_parameters()
    return loss, {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters}


def _stock_graphs(model: nn.Module, loss_of: Callable[[], Tensor]) -> str:
    torch.compiler.reset()
    counters.clear()
    _step(model, torch.compile(loss_of, backend="aot_eager"))
    return str(counters["stats"]["unique_graphs"])


def _static_graphs(model: nn.Module, loss_of: Callable[[], Tensor]) -> str:
    expected = _step(model, loss_of)
    torch.compiler.reset()
    counters.clear()
    # A function of its own: dynamo skips, for every wrapper, one that torch.compile left to Python.
    compiled = torchmask.compile(lambda: loss_of(), static=True, backend="aot_eager")
    try:
        actual = _step(model, compiled)
    except RuntimeError as error:
        if refusal := REFUSAL.match(str(error)):
            return f"Refused: {refusal[1]}"
        raise
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    return str(counters["stats"]["unique_graphs"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.graph_counts", description=__doc__)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the models that match")
    pattern = parser.parse_args().match
    print("| Model | From | `torch.compile` | `static=True` |\n|---|---|--:|--:|")
    for name, package, build in MODELS:
        if re.search(pattern, name):
            torch.manual_seed(0)
            work = build()
            stock, static = _stock_graphs(*work), _static_graphs(*work)
            print(f"| {name} | {package} | {stock} | {static} |", flush=True)


if __name__ == "__main__":
    main()
