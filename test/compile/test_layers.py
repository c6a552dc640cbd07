"""Layers compute only the rows that are read, and give eager code's results."""

from unittest import mock

import layer_programs
import pytest
import torch
from support import assert_close, no_sync
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformer_cases import multiplications, padded, results_of

import torchmask
from bench.measure import capture
from torchmask._compile.rewrite import head, layers

WIDTH = 16


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(layers, "LEAST_WORK", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(head, "LEAST_WORK", {"cpu": 0, "cuda": 0})


def layer(h, w, m, is_fused=True):
    q, k, v = (functional.linear(h, each).unflatten(2, (2, -1)).transpose(1, 2) for each in w[:3])
    if is_fused:
        mixed = functional.scaled_dot_product_attention(q, k, v, m[:, None, None])
    else:
        mixed = (q @ k.transpose(2, 3)).masked_fill(~m[:, None, None], -3e38).softmax(-1) @ v
    return functional.layer_norm(h + mixed.transpose(1, 2).flatten(2) @ w[3], [WIDTH])


def pooled(x, w, m, is_fused=True):
    return (layer(layer(x, w, m, is_fused), w, m, is_fused) * m[..., None]).sum(1)


def arguments(length=40, device="cpu", mask=None):
    reals = torch.randn(4, length, WIDTH), torch.randn(4, WIDTH, WIDTH) / 4
    mask = padded(4, length) if mask is None else mask
    return *(each.to(device).requires_grad_() for each in reals), mask.to(device)


def share_of_products(function, given, **options):
    """Of eager code's, once the results have been compared."""
    compiled = torchmask.compile(function, **{"backend": "aot_eager"} | options)
    ours, eager = (lambda f=f: results_of(f(*given), given[:2]) for f in (compiled, function))
    assert_close(ours(), eager(), atol=1e-4, rtol=1e-4)
    return multiplications(ours) / multiplications(eager)


VERDICTS = dict.fromkeys(range(12), "skips rows") | dict.fromkeys(
    [3, 6, 10, 11], "computes all rows"
)


@pytest.mark.parametrize(("seed", "verdict"), VERDICTS.items())
def test_a_generated_transformer(seed, verdict):
    assert layer_programs.check(seed) == verdict


@pytest.mark.slow
def test_lengths_that_vary_compile_as_often_as_under_torch_compile():
    def one_layer(x, w, m):
        return (layer(x, w, m) * m[..., None]).sum(1)

    def graphs_made_by(compiled):
        torch.compiler.reset()
        counters.clear()
        for given in map(arguments, (40, 33, 64, 2)):
            found, expected = (
                results_of(each(*given), given[:2]) for each in (compiled, one_layer)
            )
            assert_close(found, expected, atol=1e-4, rtol=1e-4)
        return counters["stats"]["unique_graphs"]

    assert graphs_made_by(torchmask.compile(one_layer)) == graphs_made_by(
        torch.compile(one_layer, backend="aot_eager")
    )


def test_a_classifier_needs_one_query_of_each_sequence_in_its_last_layer():
    share = share_of_products(lambda x, w, m: layer(x, w, m)[:, 0], arguments())
    assert share == pytest.approx((2 * padded(4, 40).sum() + 2 * 4) / (4 * 4 * 40))


def test_the_layers_after_one_that_mixes_rows_still_gain():
    def function(x, w, m):
        return pooled(layer(x, w, m).cumsum(1) / 40, w, m)

    assert 0.6 < share_of_products(function, arguments()) < 0.7
    (hint,) = torchmask.explain(function)(*arguments()).hints
    assert "`cumsum` needs all rows" in hint.reason


def test_explain_says_what_is_skipped_and_what_reads_the_padding():
    report = torchmask.explain(pooled)(*arguments())
    assert "skip the rows" in report.rewritten[0].reason and not report.static
    assert "token_capacity" in report.host_reads[0].advice
    assert "leave the compiled graph" in str(torchmask.explain(layer)(*arguments()).hints[0])


@pytest.mark.parametrize("options", [{"static": True}, {"mode": "reduce-overhead"}])
def test_a_graph_that_must_not_wait_needs_a_capacity(options):
    report = torchmask.explain(pooled, **options)(*arguments())
    assert report.static and "token_capacity=" in report.hints[0].advice
    report = torchmask.explain(pooled, token_capacity=0.6, **options)(*arguments())
    assert report.static and report.rewritten and not report.hints


@pytest.mark.parametrize("capacity", [96, 0.6])
def test_more_rows_than_the_capacity_are_an_error(capacity):
    options = {"static": True, "token_capacity": capacity}
    assert share_of_products(pooled, arguments(), **options) == pytest.approx(0.6)
    with pytest.raises(RuntimeError, match="than token_capacity allows"):
        torchmask.compile(pooled, backend="aot_eager", **options)(
            *arguments(mask=torch.ones(4, 40) > 0)
        )


def test_a_nan_in_the_padding_reaches_nothing():
    x, w, m = arguments()
    spoilt = x.detach().masked_fill(~m[..., None], torch.nan)
    found = results_of(torchmask.compile(pooled, backend="aot_eager")(spoilt, w, m), [w])
    assert_close(found, results_of(pooled(x, w, m), [w]), atol=1e-4, rtol=1e-4)


def test_a_target_out_of_range_in_a_skipped_row_is_still_an_error():
    def function(x, w, m, targets):
        losses = functional.cross_entropy(layer(x, w, m).flatten(0, 1), targets, reduction="none")
        return losses * m.flatten()

    x, w, m = arguments()
    with pytest.raises(RuntimeError, match="out of range"):
        torchmask.compile(function, backend="aot_eager")(x, w, m, (~m).flatten() * WIDTH)


def test_numpys_name_for_the_dimension_of_tokens():
    def function(x, w, m):
        return (x @ w[0]).topk(40, axis=1).values * m[..., None]

    assert share_of_products(function, arguments()) == 1


def test_backward_may_run_twice():
    x, w, m = arguments()
    result = torchmask.compile(pooled, backend="aot_eager")(x, w, m).sum()
    first, second = (torch.autograd.grad(result, w, retain_graph=True) for _ in range(2))
    assert_close(first, second)


def test_a_slice_that_turns_out_to_be_empty():
    def function(x, w, m, start):
        return (x @ w[0])[:, start:-1].tanh() * m[:, start + 1 :, None]

    verify = torchmask.verify(function, backend="aot_eager", dynamic=True)
    for start in (5, 39):
        verify(*arguments(), start)


def test_autocast():
    def function(x, w, m):
        with torch.autocast("cpu", torch.bfloat16):
            return pooled(x, w, m)

    torchmask.verify(function, backend="aot_eager")(*arguments())
    assert torchmask.explain(function)(*arguments()).rewritten


@pytest.mark.parametrize("length", [8, 40], ids=["padded", "by sequence"])
@pytest.mark.parametrize("step", [1, 2], ids=["fused", "unfused"])
def test_a_query_whose_keys_are_all_masked_has_the_gradient_of_torchs_kernel(length, step):
    def function(x, w, m):
        q, k, v = ((x @ each).view(4, length, 2, 8)[..., ::step].transpose(1, 2) for each in w[:3])
        is_seen = m[:, None, None] & torch.ones(length, length, dtype=torch.bool).tril()
        mask = torch.where(is_seen, 0, torch.finfo(x.dtype).min)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        return mixed[:, :, :-1] * m[:, None, 1:, None]

    assert share_of_products(function, arguments(length, mask=padded(4, length).flip(1))) <= 1


def test_a_float32_mask_keeps_its_digits_beside_bfloat16():
    def function(x, w, m):
        q, k, v = ((x @ each)[:, None].bfloat16() for each in w[:3])
        mask = torch.where(m, torch.arange(40) * 0.7 + 300, -torch.inf)[:, None, None]
        return functional.scaled_dot_product_attention(q, k, v, mask)[:, :, 0]

    given = arguments()
    assert_close(
        torchmask.compile(function, backend="aot_eager")(*given),
        function(*given),
        atol=0.02,
        rtol=0.02,
    )


def test_a_check_whose_result_is_not_used_gets_real_values():
    def function(x, w, m):
        h = x @ w[0] @ w[1]
        torch.linalg.cholesky(h[:, :2] @ h[:, :2].transpose(1, 2))
        return h * m[..., None]

    assert share_of_products(function, arguments()) < 0.6


class Dropping(nn.Module):
    def forward(self, x, w, m):
        return (functional.dropout(layer(x, w, m), 0.5, self.training) * m[..., None]).sum(1)


def test_dropout_is_packed_only_where_its_numbers_differ_anyway():
    def is_packed(**options):
        return bool(torchmask.explain(Dropping(), **options)(*arguments()).rewritten)

    assert is_packed() and is_packed(backend="aot_eager", static=True, token_capacity=1.0)
    assert not (is_packed(backend="aot_eager") or is_packed(options={"fallback_random": True}))


def test_verify_sees_the_packed_program_of_a_model_with_dropout(monkeypatch):
    monkeypatch.setattr("torchmask._ops.read_rows.at_least_two", lambda rows: rows.roll(1, 0))
    with pytest.raises(AssertionError, match="differs"):
        torchmask.verify(Dropping(), backend="aot_eager")(*arguments())


def test_log_probabilities_run_as_written_on_the_rows_that_are_read():
    weight = torch.randn(300, WIDTH)

    def function(x, w, m):
        scores = (x @ w[0] @ weight.T)[:, :-1].log_softmax(-1)
        return (scores[..., 3] - (scores.exp() * scores).sum(-1)) * m[:, 1:]

    assert share_of_products(function, arguments()) == pytest.approx(
        padded(4, 40)[:, 1:].sum() / 160
    )


@pytest.mark.parametrize("is_teacher_first", [False, True])
def test_two_heads_share_a_mask(is_teacher_first):
    weights = torch.randn(2, 300, WIDTH)

    def function(x, w, m):
        first, second = x @ w[0], x.flip(-1) @ w[1]
        first, second = first @ weights[0].T, functional.linear(second, weights[1])
        student, teacher = (second, first) if is_teacher_first else (first, second)
        scores, wanted = (student[m] / 2).log_softmax(-1), teacher.detach()[m].softmax(-1)
        return functional.kl_div(scores, wanted, reduction="batchmean")

    assert (
        share_of_products(function, arguments(mask=torch.arange(160).view(4, 40) % 8 == 0)) < 0.25
    )


class Setting:
    def __init__(self):
        self.scale = 1


@pytest.mark.parametrize("puts_it_back", [True, False])
def test_an_attribute_that_is_set_inside_a_checkpoint(puts_it_back):
    setting = Setting()

    def body(x, w, m):
        before, setting.scale = setting.scale, 2
        try:
            return layer(x * setting.scale, w, m)
        finally:
            setting.scale = before if puts_it_back else before + 2

    def function(x, w, m):
        return (checkpoint(body, x, w, m, use_reentrant=False) * m[..., None]).sum(1)

    def scale_after(run):
        setting.scale, given = 1, arguments()
        results_of(run(*given), given[:2])
        return setting.scale

    assert scale_after(torchmask.compile(function, backend="aot_eager")) == scale_after(function)
    assert (share_of_products(function, arguments()) < 0.6) == puts_it_back


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"static": True, "token_capacity": 0.7}], ids=str)
def test_a_capture_of_the_users_own_follows_new_masks(options):
    given = arguments(8, "cuda")
    compiled = torchmask.compile(pooled_by_hand, backend="aot_eager", **options)
    graph, results = capture(lambda: results_of(compiled(*given), given[:2]))
    for mask in (padded(4, 8).flip(0), padded(4, 8).flip(1)):
        given[2].copy_(mask)
        with no_sync("cuda"):
            graph.replay()
        assert_close(results, results_of(pooled_by_hand(*given), given[:2]), atol=1e-4, rtol=1e-4)
    assert torchmask.explain(pooled_by_hand, **options)(*given).rewritten


def pooled_by_hand(x, w, m):
    return (layer(x, w, m, is_fused=False) * m[..., None]).sum(1)


@pytest.mark.cuda
def test_a_token_capacity_replays_under_inductor():
    from cuda_graphs import assert_replays

    calls = [arguments(8, mask=padded(4, 8).roll(each, 0)) for each in range(3)]
    assert_replays(pooled_by_hand, calls, tolerance=1e-3, token_capacity=0.7)


def test_in_torchs_own_encoder_only_the_last_calls_skip():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(WIDTH, 2, 32, 0, batch_first=True), 2
    )

    def function(x, w, m):
        return (encoder(x @ w[0], src_key_padding_mask=~m) * m[..., None]).sum(1)

    share_of_products(function, given := arguments())
    with mock.patch.object(layers, "Packing", wraps=layers.Packing) as packing:
        torchmask.explain(function)(*given)
    packed = packing.call_args.args[1].tiers()
    assert sum(each.target is functional.linear for each in packed) == 2
