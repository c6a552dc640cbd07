"""Two processes over gloo on loopback: DistributedDataParallel, and DTensor's sharding rules."""

import copy
import itertools
import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from catalogue import CASES, HEADS, inputs
from torch import nn
from transformer_cases import multiplications

import torchmask as tm

RANKS = 2

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def join_and_run(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=RANKS, rank=rank
    )
    check_data_parallel(rank)
    check_skipped_rows(rank)
    check_sharding()
    check_every_operator()
    check_shards_stay_where_they_are()
    dist.barrier()
    dist.destroy_process_group()


class Head(nn.Linear):
    def forward(self, x, mask):
        rows, _ = tm.pack(x, mask, len(x))
        return tm.masked_sum(tm.unpack(x, mask, super().forward(rows)).square(), mask[:, None])


def check_data_parallel(rank):
    model = Head(4, 4)
    reference = copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(model)
    for masks in (torch.rand(RANKS, 9) < 0.5, torch.tensor([[True], [False]]).expand(RANKS, 9)):
        x = torch.randn(RANKS, 9, 4)
        parallel(x[rank], masks[rank]).backward()
        (nn.Linear.forward(reference, x[masks]).square().sum() / RANKS).backward()
        torch.testing.assert_close(model.weight.grad, reference.weight.grad)


class Pooling(nn.Sequential):
    def forward(self, x, mask):
        return (super().forward(x) * mask[..., None]).square().sum() / 512


def check_skipped_rows(rank):
    """Each layer has a bucket of its own, at which DDP would cut the graph."""
    model = Pooling(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 512))
    reference = copy.deepcopy(model)
    tm.compile_module(model, backend="aot_eager")
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    x, masks = torch.randn(RANKS, 4, 64, 512), torch.rand(RANKS, 4, 64) < 0.25
    parallel(x[rank], masks[rank]).backward()
    (reference(x, masks) / RANKS).backward()
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)
    work = multiplications(lambda: parallel(x[rank], masks[rank]).backward())
    assert work < 0.4 * multiplications(lambda: reference(x[rank], masks[rank]).backward())


def check_sharding():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (RANKS,))
    x, y = torch.randn(2, 5, 3, 4, 6).unbind()
    mask, std = x > 0, torch.tensor([1.0, 2.0, 4.0])
    scale = std.view(3, 1, 1)
    cases = [
        (tm.where, torch.where, (mask, x, y)),
        (tm.where, torch.where, (mask[0, :, :1], x, y[:, :1])),
        (tm.where, torch.where, (mask, x.int(), 1)),
        (tm.where, torch.where, (mask, x.int(), 1.0)),
        (tm.where, torch.where, (mask, 2, y)),
        (tm.where, torch.where, (mask, 2, 0.5)),
        (tm.masked_fill, torch.masked_fill, (x, mask[0], 3)),
        (tm.masked_fill, torch.masked_fill, (x, mask, y[0, 0, 0, 0])),
        (lambda a, m: tm.masked_fill_(a * 1, m, 3), lambda a, m: a.masked_fill(m, 3), (x, mask)),
        (tm.bool_add, torch.logical_or, (mask, y[0] > 0)),
        (tm.bool_mul, torch.logical_and, (mask, y > 0)),
        (tm.bool_not, torch.logical_not, (mask,)),
        (lambda a: tm.normalize(a, [1], [1, 2, 4]), lambda a: (a - 1) / scale, (x,)),
        (lambda a: tm.normalize(a, 1, 2, dtype=torch.double), lambda a: (a.double() - 1) / 2, (x,)),
        (lambda a, s: tm.normalize(a, [1], s), lambda a, s: (a - 1) / s.view(3, 1, 1), (x, std)),
        (lambda a: tm.normalize_(a * 1, [1], [1, 2, 4]), lambda a: (a - 1) / scale, (x,)),
    ]

    def distribute(value, dim):
        if not isinstance(value, torch.Tensor):
            return value
        shardable = value.dim() >= -dim and value.shape[dim] > 1 and value is not std
        placement = Shard(value.dim() + dim) if shardable else Replicate()
        return distribute_tensor(value, mesh, [placement]).requires_grad_(value.is_floating_point())

    def gradients(result, arguments):
        leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
        return torch.autograd.grad(result.square().sum(), leaves) if leaves else ()

    for (ours, stock, args), dim in itertools.product(cases, (-4, -3, -1)):
        sharded = [distribute(each, dim) for each in args]
        with CommDebugMode() as traffic:
            result = ours(*sharded)
        if dim != -3:  # normalize gathers the channels
            assert result.placements == (Shard(4 + dim),)
            assert traffic.get_total_counts() == 0
        whole = [
            each.clone().requires_grad_(each.is_floating_point()) if torch.is_tensor(each) else each
            for each in args
        ]
        expected = stock(*whole)
        assert result.dtype == expected.dtype
        torch.testing.assert_close(result.full_tensor(), expected)
        torch.testing.assert_close(
            [each.full_tensor() for each in gradients(result, sharded)],
            list(gradients(expected, whole)),
            rtol=1e-4,
            atol=1e-4,
        )

    mismatched = tm.where(distribute(mask, -1), distribute(x, -4), distribute(y, -2))
    torch.testing.assert_close(mismatched.full_tensor(), torch.where(mask, x, y))
    with torch.inference_mode():
        filled = tm.masked_fill_(distribute(x.int(), -4), distribute(mask, -1), 9)
    assert torch.equal(filled.full_tensor(), x.int().masked_fill(mask, 9))
    with pytest.raises(ValueError, match="std"):
        tm.normalize(distribute(x, -3), [0], [1, 1, 0])
    compiled = torch.compile(
        lambda m, a: tm.where(m, a, 0) + 1, backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(
        compiled(distribute(mask, -4), distribute(x, -4)).full_tensor(), x.relu() + 1
    )


def compare_distributed(call, arguments, mesh, placements):
    """Values and gradients against those of whole tensors. Returns the forward collectives."""
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    def run(tensors, gather):
        leaves = [each.requires_grad_() for each in tensors if each.is_floating_point()]
        with CommDebugMode() as traffic:
            results = call(*tensors)
        results = [gather(each) for each in (results if isinstance(results, tuple) else [results])]
        if results[0].requires_grad:
            gradients = torch.autograd.grad(results[0].sin().sum(), leaves, allow_unused=True)
            results += [gather(each) for each in gradients if each is not None]
        return results, traffic.get_total_counts()

    shards = [distribute_tensor(x, mesh, [p]) for x, p in zip(arguments, placements, strict=True)]
    ours, collectives = run(shards, lambda each: each.full_tensor())
    torch.testing.assert_close(ours, run([x.clone() for x in arguments], lambda each: each)[0])
    return collectives


def check_every_operator():
    from torch.distributed.tensor import Replicate, init_device_mesh

    mesh = init_device_mesh("cpu", (RANKS,))
    for call in (*(case.ours for case in CASES.values()), *HEADS):
        assert compare_distributed(call, inputs(), mesh, [Replicate()] * 3) == 0


def check_shards_stay_where_they_are():
    from torch.distributed.tensor import Replicate, Shard, init_device_mesh

    mesh, whole = init_device_mesh("cpu", (RANKS,)), Replicate()
    x, y, m = inputs()
    tokens, rows = m[..., 0], y.flatten(0, 1)
    by_sample, by_column = [Shard(0)] * 3, [Shard(2), whole, Shard(1)]
    local = [
        (lambda x, m: tm.pack(x, m, 12), (x, tokens), by_column[:2]),
        (tm.pack, (x, tokens), by_column[:2]),
        (lambda x, m: tm.pack((x, -x), m)[0], (x, tokens), by_column[:2]),
        (lambda x, m: tm.pack(x, m, dim=2), (x, m[0, 0]), [Shard(0), whole]),
        (lambda x, m: tm.pack(x, m, 20, batch_dims=1), (x, m), by_sample[:2]),
        (lambda x, m: tm.pack(x, m, 20, batch_dims=1), (x, m), [Shard(0), whole]),
        (lambda m: tm.mask_indices(m, 20, batch_dims=1), (m,), by_sample[:1]),
        (lambda x, m: tm.unpad(x, m)[:], (x, tokens), by_column[:2]),
        (tm.repad, (rows, tokens), [Shard(1), whole]),
        (tm.unpack, (x, tokens, rows), by_column),
        (lambda x, m, r: tm.unpack_(x * 1, m, r), (x, tokens, rows), by_column),
        (lambda x, m, r: tm.unpack(x, m, r, batch_dims=1), (x, tokens, y), by_sample),
        (lambda m: tm.bool_sum(m, 0), (m,), [Shard(2)]),
        (lambda m: tm.bool_any(m, -1, True), (m,), [Shard(0)]),
    ]
    for name in (
        "sum",
        "mean",
        "amax",
        "argmin",
        "logsumexp",
        "softmax",
        "log_softmax",
        "whiten",
        "var",
    ):
        along_rows = partial(
            getattr(tm, f"masked_{name}"), dim=1, **{"log_softmax": {"fill": 0}}.get(name, {})
        )
        first_two = m | (torch.arange(4) < 2)[:, None]
        local += [
            (along_rows, (x, first_two), by_sample[:2]),
            (along_rows, (x, first_two[..., :1]), by_column[:2]),
        ]
    for call, arguments, placements in local:
        assert compare_distributed(call, arguments, mesh, placements) == 0, (call, placements)
    for call in (
        tm.masked_select,
        tm.masked_mean,
        tm.masked_argmax,
        partial(tm.masked_amax, dim=0),
    ):
        assert compare_distributed(call, (x, m | (x > -9)), mesh, by_sample[:2]) > 0


def test_data_parallel_and_sharding_in_two_processes(tmp_path):
    torch.multiprocessing.spawn(join_and_run, (tmp_path / "store",), nprocs=RANKS)
