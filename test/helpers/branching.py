"""What the tests of branches on data share. Every expected value is eager code's."""

import comparison
import pytest
import torch

import torchmask

SIZE = 6


def vector(seed=0, size=SIZE):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, dtype=torch.float64, generator=generator).requires_grad_()


def masks(size=SIZE):
    generator = torch.Generator().manual_seed(1)
    return [torch.randperm(size, generator=generator) < count for count in (3, 0, 1, 2, size)]


def calls(*more):
    """A vector and a mask, for counts of some, 0, 1, 2 and all."""
    return [(vector(seed), mask, *more) for seed, mask in enumerate(masks())]


def assert_static(function, arguments=None, backend="aot_eager", **options):
    arguments = calls() if arguments is None else arguments
    verdict = comparison.verdict_on(function, arguments, static=True, backend=backend, **options)
    assert verdict == comparison.PADDED


def compiled(function, **options):
    return torchmask.compile(function, **{"static": True, "backend": "aot_eager"} | options)


def refusal_of(function, *arguments, **options):
    with pytest.raises(RuntimeError, match=r"torchmask\.compile\(static=True\)") as raised:
        compiled(function, **options)(*(arguments or calls()[0]))
    return str(raised.value).partition("\n\n")[0]


def place_of(function, offset):
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + offset}:"


def each_of(*functions):
    return pytest.mark.parametrize("function", functions, ids=lambda each: each.__name__)
