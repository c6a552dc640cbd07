"""Fine-tunes a pretrained language model with transformers' Trainer, and one line added.

The layers skip the padding, and the vocabulary head also skips the prompts, which have no labels.
Usage: python -m examples.finetune [a name on Hugging Face, or a folder] [--lora] [--stock]
It needs accelerate, and with --lora also peft.
"""

import argparse
import tempfile
from typing import Any

import torch
import transformers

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


def samples_for(tokenizer: Any) -> list[dict[str, list[int]]]:
    """Each prompt has one more solved example than the last, so that their lengths differ."""
    samples, solved = [], INSTRUCTION
    for country, city in CAPITALS.items():
        question = f"{solved}What is the capital of {country}?\nAnswer:"
        prompt = tokenizer.encode(question)
        answer = tokenizer.encode(f" {city}.", add_special_tokens=False)
        tokens, labels = prompt + answer, [-100] * len(prompt) + answer
        samples.append({"input_ids": tokens, "attention_mask": [1] * len(tokens), "labels": labels})
        solved = f"{question} {city}.\n"
    return samples


def with_adapters(model: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lora", action="store_true", help="train adapters alone")
    parser.add_argument("--stock", action="store_true", help="leave the added line out")
    arguments = parser.parse_args(argv)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = with_adapters(model) if arguments.lora else model

    if not arguments.stock:
        torchmask.compile_module(model, training_outputs=["loss"])

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, max_steps=arguments.steps, logging_steps=1, save_strategy="no", report_to="none"
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(model, settings, collator, samples_for(tokenizer)).train()


if __name__ == "__main__":
    main()
