"""Questions about traced sizes and strides. No means only "not known". It imports sympy."""

from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from torchmask._compat.runtime import fake

__all__ = ["guard_or_false", "statically_known_true"]


def is_known_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def broadcasts_to(shape: Any, target: Any) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        is_known_one(size) or statically_known_true(size == other) for size, other in pairs
    )


def is_writable(self: Tensor, *others: Tensor) -> bool:
    """Whether the elements of `self` are apart from each other and from `others`."""
    dims = list(zip(self.stride(), self.shape, strict=True))
    reach = 0
    while dims := [dim for dim in dims if not is_known_one(dim[1])]:
        # The next stride must step past everything that the smaller ones reach.
        for index, (stride, size) in enumerate(dims):
            if all(statically_known_true(stride <= other) for other, _ in dims):
                if not statically_known_true(stride > reach):
                    return False
                reach += stride * (size - 1)
                del dims[index]
                break
        else:
            return False
    return not any(fake.share_storage(self, other) for other in others)
