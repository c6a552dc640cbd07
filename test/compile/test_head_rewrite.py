"""torchmask.compile skips the rows that a cross entropy ignores, where that changes nothing."""

import pytest
import torch
from support import assert_close, no_sync, outputs
from torch.nn.functional import cross_entropy, linear

import torchmask

CLASSES = 1100


def shifted(logits, labels):
    logits = logits.float()[..., :-1, :].contiguous()
    return cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].reshape(-1))


def flat(logits, labels, **options):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


SKIPS = {
    "flattened": flat,
    "shifted": shifted,
    "transposed": lambda z, y: cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "permuted": lambda z, y: torch.nn.CrossEntropyLoss()(z[:, 1:].permute(0, 2, 1), y[:, :-1]),
    "smoothed": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0, label_smoothing=0.1),
}
STAYS = {
    "returned": lambda z, y: (flat(z, y), z),
    "read twice": lambda z, y: flat(z, y) + z.square().mean(),
    "scaled": lambda z, y: flat(z / 2, y),
    "scaled in place": lambda z, y: flat(z.div_(2), y),
    "fewer classes": lambda z, y: flat(z[..., 1:], y.clamp(max=9)),
    "regrouped": lambda z, y: cross_entropy(
        z.view(-1, CLASSES // 2), y.clamp(max=9).repeat(1, 2).view(-1)
    ),
    "narrowed": lambda z, y: flat(z.bfloat16(), y).float(),
    "weighted": lambda z, y: flat(z, y, weight=torch.arange(1.0, CLASSES + 1)),
    "soft targets": lambda z, y: cross_entropy(
        z.flatten(0, 1), torch.ones(y.numel(), CLASSES) / CLASSES
    ),
}


def arguments(length=70, share=0.2, device="cpu"):
    labels = torch.randint(CLASSES, (4, length)).masked_fill(torch.rand(4, length) >= share, -100)
    reals = torch.randn(4, length, 64), torch.randn(CLASSES, 64) / 8, torch.randn(CLASSES)
    return *(each.to(device).requires_grad_() for each in reals), labels.to(device)


def with_head(loss_of):
    return lambda x, weight, bias, labels: loss_of(linear(x, weight, bias), labels)


def step(function, given):
    results = outputs(function(*given))
    return results, torch.autograd.grad(sum(each.sum() for each in results), given[:3])


def skips_rows(function, given, tolerance=1e-4, **options):
    compiled, expected = torchmask.compile(function, **options), step(function, given)
    with torch.profiler.profile() as profile:
        assert_close(step(compiled, given), expected, atol=tolerance, rtol=tolerance)
    return any(each.name == "torchmask::_linear_cross_entropy" for each in profile.events())


@pytest.mark.parametrize("name", [*SKIPS, *STAYS])
def test_what_is_recognised(name):
    function = with_head((SKIPS | STAYS)[name])
    assert skips_rows(function, arguments(), backend="aot_eager") == (name in SKIPS)


@pytest.mark.parametrize("share", [0, 1])
def test_inductor_with_dynamic_shapes_and_no_logits(share):
    function = with_head(shifted)
    assert skips_rows(function, arguments(share=share), dynamic=True)
    compiled, given = torchmask.compile(function, dynamic=True), arguments(90, 0.1)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile(record_shapes=True) as profile,
    ):
        step(compiled, given)
    products = [each.input_shapes for each in profile.events() if each.name.endswith("mm")]
    assert products
    assert not any([4 * 90, 64] in shapes for shapes in products)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert skips_rows(with_head(flat), arguments(), tolerance=0.02, backend="aot_eager")


def test_a_write_between_the_layer_and_the_loss():
    def function(x, weight, bias, labels):
        hidden = x.detach().clone()
        logits = linear(hidden, weight.detach(), bias)
        hidden.zero_()
        return flat(logits, labels) + x.mean() + weight.mean()

    assert not skips_rows(function, arguments(), backend="aot_eager")


@pytest.mark.parametrize(
    "options", [{"backend": "eager"}, {"backend": "aot_eager", "static": True}]
)
def test_double_backward_and_static_graphs_are_kept(options):
    assert not skips_rows(with_head(flat), arguments(), **options)


@pytest.mark.parametrize("capacity", [120, 0.4])
def test_a_capacity_needs_no_sync(device, capacity):
    function, given = with_head(flat), arguments(device=device)
    options = {"backend": "aot_eager", "static": True, "capacity": capacity}
    assert skips_rows(function, given, **options)
    compiled = torchmask.compile(function, **options)
    with no_sync(device):
        step(compiled, given)
    if device == "cpu":
        with pytest.raises(RuntimeError, match="mask selects 280 rows"):
            compiled(*arguments(share=1))


@pytest.mark.cuda
def test_on_cuda_nothing_changes_without_a_capacity():
    assert not skips_rows(with_head(flat), arguments(device="cuda"), backend="aot_eager")


def test_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=CLASSES, n_layers=1, n_heads=2, dim=64, hidden_dim=64
    )
    model = transformers.DistilBertForMaskedLM(config).eval()
    given = (*list(model.parameters())[-3:], arguments()[-1])

    def loss_of(*given):
        return model(input_ids=given[-1].clamp(min=0), labels=given[-1]).loss

    assert skips_rows(loss_of, given, backend="aot_eager")
