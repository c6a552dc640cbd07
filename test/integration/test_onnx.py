"""torch.onnx.export(dynamo=True), run by onnxruntime on other inputs than it was traced with."""

import math

import pytest
import torch
from catalogue import CASES, HEADS, inputs, select
from support import python
from torch import nn

import torchmask as tm

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Calls(nn.Module):
    """Many calls in one export, which takes seconds whatever it holds."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, x, y, m):
        results = (call(x, y, m) for call in self.calls)
        return [each for own in results for each in (own if isinstance(own, tuple) else [own])]


def exported(calls, arguments, **options):
    return torch.onnx.export(Calls(calls).eval(), arguments, dynamo=True, verbose=False, **options)


def assert_agrees(program, calls, arguments):
    expected = Calls(calls)(*arguments)
    torch.testing.assert_close(list(program(*arguments)), expected, equal_nan=True)


def test_every_operator():
    ours = [case.ours for case in CASES.values()]
    program = exported([*ours, *HEADS], inputs())
    assert_agrees(program, [*(case.stock for case in CASES.values()), *HEADS], inputs())
    x, y, m = inputs()
    x[0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    for mask in (m, ~m, torch.zeros_like(m), torch.ones_like(m)):
        assert_agrees(program, [*ours, *HEADS], (x, y, mask))


def test_unpad_of_documents():
    def documents(x, y, m):
        return tuple(tm.unpad(x, m[..., 0] * (1 + m[..., 1]), 14, documents=12, cover=True))

    assert_agrees(exported([documents], inputs()), [documents], inputs())


REDUCTIONS = [
    lambda x, y, m, name=name: getattr(tm, f"masked_{name}")(x, m, 0)
    for name in ("sum", "amax", "amin", "argmax", "argmin")
]
MOVES = ["masked_select", "masked_scatter_", "masked_fill, tensor", "where", "pack, overflowing"]
MOVES += ["unpack, accumulate"]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.half, torch.double], ids=str
)
def test_other_dtypes(dtype):
    def arguments():
        x, y, m = inputs()
        factor = 2**59 if dtype == torch.int64 else 9
        return (x.clamp(min=0) * factor).to(dtype), (y.abs() * factor).to(dtype), m

    calls = [*REDUCTIONS, *(CASES[name].ours for name in MOVES)]
    if dtype.is_floating_point:
        calls += [CASES[name].ours for name in ("masked_softmax", "masked_var", "normalize")]
    assert_agrees(exported(calls, arguments()), calls, arguments())


def test_a_dynamic_size():
    names = ["pack", "unpack", "masked_mean", "masked_softmax", "masked_argmax", "normalize"]
    calls = [CASES[name].ours for name in (*names, *select(having="syncs"))]
    shapes = [{1: torch.export.Dim.DYNAMIC}] * 3
    assert_agrees(exported(calls, inputs(), dynamic_shapes=shapes), calls, inputs(height=7))


@pytest.mark.parametrize("first", ["torchmask", "torch.onnx._internal.exporter._core"])
def test_no_set_up_in_either_order_of_imports(first):
    code = f"""
import {first}, torch, torchmask
module = torchmask.Normalize([0.5], [0.25], scale=1 / 255, dtype=torch.float32).eval()
image = torch.full((1, 2, 2), 255, dtype=torch.uint8)
print(torch.onnx.export(module, (image,), dynamo=True, verbose=False)(image)[0].unique().item())
"""
    done = python("-c", code)
    assert done.stdout == "2.0\n", done.stderr
