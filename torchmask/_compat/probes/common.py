"""How a probe is declared, and compared with eager code."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torchmask
from torchmask._compat.features import Feature

Probe = Callable[[], None]
Program = Callable[..., Any]

PROBES: dict[Probe, Feature] = {}
SIZE = 3


def probe_of(feature: Feature) -> Callable[[Probe], Probe]:
    def register(probe: Probe) -> Probe:
        PROBES[probe] = feature
        return probe

    return register


def vector() -> Tensor:
    return torch.arange(1.0, SIZE + 1)


def mask(count: int) -> Tensor:
    return torch.arange(SIZE) < count


def compiled(program: Program, **options: Any) -> Program:
    return torchmask.compile(program, backend="aot_eager", **options)


def assert_agrees(program: Program, *counts: int, **options: Any) -> None:
    """For a program that takes a vector and a mask."""
    ours = compiled(program, **options)
    for count in counts:
        torch.testing.assert_close(ours(vector(), mask(count)), program(vector(), mask(count)))


def assert_raises(words: str, program: Program, *args: Any) -> None:
    try:
        program(*args)
    except RuntimeError as error:
        assert words in str(error), error
    else:
        raise AssertionError("an error is missing")


@contextlib.contextmanager
def two_ranks() -> Iterator[None]:
    """A process group whose collectives do nothing, and that opens no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
