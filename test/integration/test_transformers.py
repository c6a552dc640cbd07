"""Unedited models of transformers skip their padding, under the Trainer too."""

import pytest
import torch
import transformer_cases as cases
from thinning import IN_FULL

import torchmask
from torchmask._compile.rewrite import layers

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

# The most that is left of eager code's products. These three pass only some layers.
SHARES = dict.fromkeys(cases.ARCHITECTURES, 0.55) | dict.fromkeys(
    ["convbert", "bloom", "mixtral"], 1
)


@pytest.mark.parametrize("name", SHARES if IN_FULL else ["mpnet", "gpt2"])
def test_an_architecture(name):
    assert cases.share_of_products(cases.model_of(name), cases.batch_for(name)) <= SHARES[name]


def llama(has_adapters=False):
    model = cases.model_of("llama")
    if not has_adapters:
        return model
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # as docs/transformers.md advises
    return model


def trainer_for(model, folder, **settings):
    torch.manual_seed(0)
    batch = cases.batch_for("llama", left=True)
    samples = [dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        max_steps=2,
        learning_rate=1e-2,
        save_steps=1,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **settings,
    )
    return transformers.Trainer(model, arguments, train_dataset=samples, eval_dataset=samples)


@pytest.mark.parametrize(
    ("has_adapters", "settings"),
    [(False, {"bf16": True, "gradient_checkpointing": True}), (True, {})],
    ids=["bfloat16", "LoRA"],
)
def test_the_trainer_trains_evaluates_and_resumes(has_adapters, settings, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setitem(layers.LEAST_WORK, "cpu", 0)
    tolerance = 2e-2 if "bf16" in settings else 1e-4

    def outcome(model, folder):
        trainer = trainer_for(model, folder, **settings)
        losses = [trainer.train().training_loss]
        logits = trainer.predict(trainer.eval_dataset).predictions
        work = cases.multiplications(lambda: trainer.train(str(folder / "checkpoint-1")))
        return [*losses, trainer.evaluate()["eval_loss"]], torch.as_tensor(logits), work

    compiled = llama(has_adapters)
    torchmask.compile_module(compiled, training_outputs=["loss"], backend="aot_eager")
    *found, work = outcome(compiled, tmp_path / "compiled")
    *expected, eager_work = outcome(llama(has_adapters), tmp_path / "eager")
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=5 * tolerance)
    assert work < 0.7 * eager_work
