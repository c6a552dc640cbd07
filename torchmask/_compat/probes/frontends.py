"""Probes of the hooks in export, ONNX and the tensor subclasses."""

import importlib.util
import warnings

import torch
from torch import Tensor, nn

import torchmask
from torchmask._compat.features import Feature
from torchmask._compat.probes.common import assert_raises, mask, probe_of, two_ranks, vector


class _Masked(nn.Module):
    def forward(self, x: Tensor, m: Tensor) -> Tensor:
        return (x[m] * 2).sum()


@probe_of(Feature.EXPORT)
def an_exported_program_is_ours() -> None:
    program = torchmask.export(_Masked(), (vector(), mask(1)), capacity=2).module()
    assert program(vector(), mask(2)) == 6
    assert_raises("capacity", program, vector(), mask(3))


class _Checked(nn.Module):
    def forward(self, m: Tensor) -> Tensor:
        torch._assert_async(m[0], "a mask selects more positions than capacity allows")
        return ~m


class _Operator(nn.Module):
    def forward(self, m: Tensor) -> Tensor:
        return torchmask.bool_not(m)


def _warnings_of_onnx_export(module: nn.Module) -> str | None:
    """None if the exporter's packages are not installed."""
    if not importlib.util.find_spec("onnxscript"):
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        torch.onnx.export(module.eval(), (mask(1),), dynamo=True, optimize=False, verbose=False)
    return str([each.message for each in caught])


@probe_of(Feature.ONNX)
def an_operator_becomes_onnx() -> None:
    _warnings_of_onnx_export(_Operator())


@probe_of(Feature.ONNX_WARNING)
def a_dropped_assert_is_seen() -> None:
    found = _warnings_of_onnx_export(_Checked())
    assert found is None or "silently loses rows" in found


@probe_of(Feature.DTENSOR)
def a_dtensor_stays_sharded() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    with two_ranks():
        m = DTensor.from_local(mask(1), init_device_mesh("cpu", (2,)), [Shard(0)])
        result = torchmask.bool_not(m)
    assert isinstance(result, DTensor) and result.placements == (Shard(0),)


@probe_of(Feature.JAGGED)
def a_jagged_tensor_gets_our_error() -> None:
    with torch.inference_mode():
        m = torch.nested.nested_tensor([mask(1), mask(2)], layout=torch.jagged)
        assert_raises("nested tensors are not supported", torchmask.bool_not, m)
