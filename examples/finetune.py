"""Fine-tunes a pretrained language model on prompts and answers, with the model unedited.

Only the answers have labels, so the vocabulary head skips the rows of the prompts and the padding.
Usage: python -m examples.finetune [a name on Hugging Face, or a folder] [--steps N]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchmask

INSTRUCTION = "Read the question, and answer it with the name of one city and nothing else.\n"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Canada": "Ottawa",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "New Zealand": "Wellington",
}


def batch_of(tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Tokens and labels. Padding comes last, where a causal model needs no mask for it."""
    tokens, labels = [], []
    for country, city in CAPITALS.items():
        prompt = tokenizer.encode(f"{INSTRUCTION}What is the capital of {country}?\nAnswer:")
        answer = tokenizer.encode(f" {city}.", add_special_tokens=False)
        tokens.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(tokens, batch_first=True), pad(labels, batch_first=True, padding_value=-100)


def loss_and_accuracy(model: Any, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits, targets = model(input_ids=tokens, use_cache=False).logits[:, :-1], labels[:, 1:]
    loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return loss, (logits.argmax(-1) == targets).sum() / (targets != -100).sum()


def trainer(model: Any, compiler: Any, *batch: Tensor) -> Callable[[], tuple[float, float, float]]:
    """One step, which gives its loss, its accuracy and its seconds."""
    compiled, optimizer = compiler(loss_and_accuracy), torch.optim.SGD(model.parameters(), 3e-4)

    def step() -> tuple[float, float, float]:
        start = time.perf_counter()
        loss, accuracy = compiled(model, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), accuracy.item(), time.perf_counter() - start

    return step


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args(argv)
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first step compiles")
    batch = batch_of(AutoTokenizer.from_pretrained(arguments.model))
    # In eval mode there is no dropout, so that the two losses can be compared.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    ours = trainer(copy.deepcopy(model), torchmask.compile, *batch)
    stock = trainer(model, torch.compile, *batch)

    print(f"{(batch[1] != -100).sum()} of {batch[1].numel()} tokens have a label")
    print("step  torchmask.compile: loss, accuracy, seconds  torch.compile: the same")
    ratios = []
    for number in range(arguments.steps):
        own, theirs = ours(), stock()
        ratios.append(theirs[2] / own[2])
        print(f"{number:4}", *("{:23.4f} {:5.0%} {:8.3f}".format(*each) for each in (own, theirs)))
    speed = statistics.median(ratios[1:])
    print(f"After compiling, a step ran at {speed:.2f} times the speed of torch.compile.")


if __name__ == "__main__":
    main()
