"""Embeds sentences with a pretrained model, whose layers skip the padding, and ranks them.

Usage: python -m examples.embed [a name on Hugging Face, or a folder] [--query TEXT]
"""

import argparse
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import torchmask

SENTENCES = [
    "It rains.",
    "The train leaves at noon.",
    "Knead the dough, and let it rise for an hour.",
    "Owls hunt at night.",
    "The committee met for three days, heard eleven witnesses, read every letter that the two "
    "companies had exchanged since the merger, and in the end decided to meet again in spring.",
    "A flat tyre needs a patch, some glue and a pump.",
    "Salt the water before the pasta goes in.",
]


def embed(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """The pooling belongs in the compiled function, since it shows which tokens are read."""
    states = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    weights = attention_mask[..., None]
    return functional.normalize((states * weights).sum(1) / weights.sum(1), dim=1)


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--query", default="How do I bake bread?")
    arguments = parser.parse_args(argv)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModel.from_pretrained(arguments.model, dtype=torch.float32)
    batch = tokenizer([arguments.query, *SENTENCES], padding=True, return_tensors="pt")

    vectors = torchmask.compile(embed)(model, batch["input_ids"], batch["attention_mask"])

    print(f"{1 - batch['attention_mask'].float().mean():.0%} of the batch is padding")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True))[::-1]:
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
