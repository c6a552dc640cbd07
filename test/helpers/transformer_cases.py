"""Tiny models of transformers on padded batches. Run it to list what each one skips."""

import logging
import sys
import warnings
from unittest import mock

import torch

import torchmask
from torchmask._compile.rewrite import layers

SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    **dict.fromkeys(
        ["bert", "roberta", "xlm-roberta", "electra", "albert", "mpnet"],
        ("SequenceClassification", {}),
    ),
    **dict.fromkeys(["deberta-v2", "roformer"], ("MaskedLM", {})),
    "convbert": ("SequenceClassification", {"embedding_size": 32}),
    "distilbert": ("TokenClassification", {"hidden_dim": 64}),
    "modernbert": ("MaskedLM", {"cls_token_id": 2, "sep_token_id": 2, "local_attention": 8}),
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"], ("CausalLM", _GROUPED)
    ),
    **dict.fromkeys(["phi3", "olmo2", "mixtral"], ("CausalLM", _GROUPED)),
    **dict.fromkeys(["gpt2", "gpt_neox", "phi", "bloom", "falcon"], ("CausalLM", {})),
    "opt": ("CausalLM", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "gptj": ("CausalLM", {"rotary_dim": 4}),
    "t5": (
        "Seq2SeqLM",
        {"d_ff": 64, "d_kv": 8, "decoder_start_token_id": 1, "num_decoder_layers": 2},
    ),
    "bart": ("Seq2SeqLM", {"decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}),
}


def padded(sequences, length):
    """A mask that keeps about half."""
    return torch.arange(length) < torch.linspace(1, length, sequences)[:, None]


def results_of(result, leaves):
    weighted = (
        result * torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    ).sum()
    return result, *torch.autograd.grad(weighted, list(leaves), materialize_grads=True)


def multiplications(run):
    """Those of its linear layers."""
    with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
        run()
    return sum(each.flops for each in profile.events() if each.name in ("aten::mm", "aten::addmm"))


def model_of(name, **options):
    import transformers

    task, extra = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **SIZES | extra, use_cache=False)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, **options).eval()


def batch_for(name, left=False):
    mask = padded(6, 48).flip(1) if left else padded(6, 48)
    ids, task = torch.randint(3, 300, mask.shape), ARCHITECTURES[name][0]
    labels = (ids % 2 if task.endswith("Classification") else ids).masked_fill(~mask, -100)
    labels = torch.arange(6) % 2 if task == "SequenceClassification" else labels
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def share_of_products(model, batch):
    """Of eager code's, once the loss and every gradient have been compared."""

    def loss():
        return model(**batch).loss

    torch.compiler.reset()
    compiled = torchmask.compile(loss, backend="aot_eager")
    trained = [each for each in model.parameters() if each.requires_grad]
    ours, eager = (lambda f=f: results_of(f(), trained) for f in (compiled, loss))
    with mock.patch.dict(layers.LEAST_WORK, cpu=0):
        expected = eager()
        torch.testing.assert_close(ours(), expected, rtol=1e-3, atol=1e-5)
    return multiplications(ours) / multiplications(eager)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", torchmask.FallbackWarning)
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or ARCHITECTURES:
        ways = (model_of(name), False), (model_of(name, attn_implementation="eager"), True)
        shares = [share_of_products(model, batch_for(name, left)) for model, left in ways]
        print(
            f"{name:12} {shares[0]:.2f}; written out and padded on the left {shares[1]:.2f}",
            flush=True,
        )
