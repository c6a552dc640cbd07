"""Autocast, inference mode, checkpoints, tensors that are not dense, and the cost of importing."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torchmask as tm


def ours(x, weight, mask):
    hidden = tm.masked_fill_(x @ weight, tm.bool_not(mask)[:, None], 1)
    rows, _ = tm.pack(hidden, mask, 6)
    hidden = tm.unpack(hidden, mask, rows @ weight)
    mixed = tm.where(hidden > 0, hidden, x)
    return hidden, tm.masked_mean(tm.normalize(mixed[None], [1], [2])[0], mask[:, None], 0)


def stock(x, weight, mask):
    hidden = (x @ weight).masked_fill_(~mask[:, None], 1)
    hidden = hidden.index_put((mask,), hidden[mask] @ weight)
    return hidden, ((torch.where(hidden > 0, hidden, x) - 1) / 2)[mask].mean(0)


@pytest.fixture
def inputs(device):
    """Small whole numbers, so that bfloat16 rounds nothing in the products."""
    x, weight = (torch.randint(-2, 3, (n, 4), device=device).float() for n in (6, 4))
    return x.requires_grad_(), weight.requires_grad_(), torch.arange(6, device=device) % 3 > 0


def with_gradients(results, inputs):
    return results, torch.autograd.grad(results[1].sum(), inputs[:2])


def test_autocast_keeps_the_dtypes_that_stock_does(device, inputs):
    with torch.autocast(device, torch.bfloat16):
        results = [each(*inputs) for each in (ours, stock)]
    assert [each.dtype for each in results[0]] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(*(with_gradients(each, inputs) for each in results))


def test_inference_mode(inputs):
    with torch.inference_mode():
        results = ours(*inputs)
    torch.testing.assert_close(results, stock(*inputs))
    assert all(each.is_inference() for each in results)
    with pytest.raises(RuntimeError, match="inference tensor"):
        tm.masked_fill_(results[0], inputs[2][:, None], 0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(inputs, use_reentrant):
    checkpoint(ours, *inputs, use_reentrant=use_reentrant)[1].sum().backward()
    expected = with_gradients(stock(*inputs), inputs)[1]
    torch.testing.assert_close((inputs[0].grad, inputs[1].grad), expected)


KINDS = {
    "sparse": lambda x: x.to_sparse(),
    "sparse CSR": lambda x: x.to_sparse_csr(),
    "nested": lambda x: torch.nested.as_nested_tensor([x[0], x[1]]),
    "nested jagged": lambda x: torch.nested.as_nested_tensor([x[0], x[1]], layout=torch.jagged),
    "quantized": lambda x: torch.quantize_per_tensor(x.float(), 0.1, 0, torch.quint8),
}
X = torch.ones(2, 3)
MASK = X > 0
CALLS = {
    "masked_select": lambda odd: tm.masked_select(odd(X), MASK),
    "masked_scatter": lambda odd: tm.masked_scatter(X, MASK, odd(X)),
    "masked_fill": lambda odd: tm.masked_fill(X, odd(MASK), 0),
    "masked_fill_": lambda odd: tm.masked_fill_(odd(X), MASK, 0),
    "where": lambda odd: tm.where(MASK, 0, odd(X)),
    "pack": lambda odd: tm.pack(odd(X), MASK, 6),
    "unpack_": lambda odd: tm.unpack_(odd(X), MASK, X.flatten()),
    "mask_indices": lambda odd: tm.mask_indices(odd(MASK)),
    "normalize": lambda odd: tm.normalize(odd(X), [0], [1]),
    "bool_not": lambda odd: tm.bool_not(odd(MASK)),
    "masked_sum": lambda odd: tm.masked_sum(odd(X), MASK),
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls these prototypes or deprecated
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_tensors_that_are_not_dense_get_a_clear_error(kind, inference):
    for name, call in CALLS.items():
        message = f"{name}: {kind.split()[0]} tensors are not supported"
        with torch.inference_mode(inference), pytest.raises(RuntimeError, match=message):
            call(KINDS[kind])


def run_python(code, *folders):
    path = [str(Path(tm.__file__).parents[1]), *map(str, folders)]
    code = f"import sys, torch; sys.path[:0] = {path}\n{code}"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


FIND_BACKEND = """
found = torch._dynamo.lookup_backend("torchmask")
assert found is sys.modules["torchmask._compile"].backend
assert "torchmask" in torch.compiler.list_backends()
"""


def test_importing_is_cheap_and_names_the_backend():
    run_python(
        "import torchmask\n"
        "slow = {'torch._dynamo', 'torch._inductor', 'torch.distributed.tensor', 'sympy'}\n"
        "assert not slow & set(sys.modules)\n" + FIND_BACKEND
    )


def test_the_entry_point_does_not_clash_with_the_import_that_it_causes(tmp_path):
    installed = tmp_path / "torchmask-0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: torchmask\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(
        "[torch_dynamo_backends]\ntorchmask = torchmask._compile:backend\n"
    )
    run_python(FIND_BACKEND, tmp_path)
