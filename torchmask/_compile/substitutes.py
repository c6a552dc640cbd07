"""Functions that torch can trace only with a count in hand, written again so that it need not.

Each takes the place of its namesake in dynamo's graph, before that is given its fake value.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from torchmask._compat import symbols
from torchmask._compat.dynamo import example_of
from torchmask._compile.checks import check
from torchmask._compile.graph import broadcasts_to, name_of, side_of

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(["linear", "midpoint"], lambda ranks: ranks),
    **{"lower": Tensor.floor, "higher": Tensor.ceil, "nearest": Tensor.round},
}


def _quantile(
    x: Tensor, q: Any, dim: int | None, keepdim: bool, how: str, skips_nan: bool
) -> Tensor:
    shares = q if isinstance(q, Tensor) else torch.full((), q, dtype=x.dtype, device=x.device)
    if x.dtype not in (torch.float32, torch.float64) or shares.dtype != x.dtype or shares.dim() > 1:
        raise RuntimeError("quantile() takes float32 or float64, and q of at most one dimension")
    check((shares >= 0) & (shares <= 1), "quantile(): q must be from 0 to 1")
    size = torch.scalar_tensor(x.numel(), dtype=torch.int64, device=x.device)
    check(size > 0, "quantile(): the mask selects nothing")
    ordered = (x.flatten() if dim is None else x.movedim(dim, -1)).sort().values
    numbers = (~ordered.isnan()).sum(-1, keepdim=True)
    last = torch.full_like(numbers, ordered.shape[-1] - 1)
    if skips_nan:
        ranks = (shares.view(-1) * (numbers - 1)).clamp(min=0)
    else:  # the last element is then NaN
        ranks = torch.where(numbers <= last, last.to(x.dtype), shares.view(-1) * last)
    ranks = _ROUNDINGS[how](ranks)
    found = ordered.gather(-1, ranks.long())
    if how in ("linear", "midpoint"):
        weights = ranks - ranks.long() if how == "linear" else torch.full_like(ranks, 0.5)
        found = found.lerp(ordered.gather(-1, ranks.ceil().long()), weights)
    found = found.movedim(-1, 0)
    if keepdim:
        found = (
            found.view(-1, *[1] * x.dim()) if dim is None else found.unsqueeze(dim % x.dim() + 1)
        )
    return found if shares.dim() else found[0]


def quantile(
    input: Tensor, q: Any, dim: Any = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=False)


def nanquantile(
    input: Tensor, q: Any, dim: Any = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=True)


def repeat_interleave(
    input: Tensor, repeats: Tensor, dim: int | None = None, *, output_size: Any = None
) -> Tensor:
    """torch's own asks whether there is just one number of repeats."""
    input, dim = (input.flatten(), 0) if dim is None else (input, dim)
    repeats = repeats.expand(input.shape[dim])
    check(repeats >= 0, "repeat_interleave(): a number of repeats is negative")
    if output_size is not None:
        check(repeats.sum() == output_size, "repeat_interleave(): the repeats miss output_size")
    return input.index_select(dim, torch.repeat_interleave(repeats, output_size=output_size))


def bincount(input: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    """With exactly `minlength` entries."""
    if input.dim() != 1 or input.is_floating_point() or input.dtype == torch.bool:
        raise RuntimeError("bincount takes a vector of integers")
    input = input.long()
    check(input >= 0, "bincount takes no negative values")
    check(input < minlength, "bincount(): under static=True every value must be below minlength")
    terms = torch.ones_like(input, dtype=torch.int64) if weights is None else weights.detach()
    terms = terms if weights is None or terms.dtype == torch.float32 else terms.double()
    return terms.new_zeros(minlength).scatter_add(0, input.clamp(0, minlength - 1), terms)


def isin(
    elements: Any, test_elements: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """torch's own indexes the test elements, of which there may be none."""
    if not isinstance(elements, Tensor):
        return (test_elements == elements).any() != invert
    dtype = torch.promote_types(elements.dtype, test_elements.dtype)
    values, among = elements.detach().to(dtype), test_elements.detach().flatten().to(dtype)
    if dtype.is_floating_point:  # NaN equals nothing, and would mislead the search
        nans, among = among.isnan().sum(), torch.where(among.isnan(), torch.inf, among)
    ordered, flat = among.sort().values, values.flatten().contiguous()
    hits = torch.searchsorted(ordered, flat, right=True) - torch.searchsorted(ordered, flat)
    if dtype.is_floating_point:
        hits = torch.where(flat.isnan(), 0, hits - (flat == torch.inf) * nans)
    return ((hits > 0) != invert).view(values.shape)


def _neighbours(x: Tensor, dim: int) -> list[Tensor]:
    """`x[1:]` and `x[:-1]` along `dim`, whose gradients torch 2.11 cannot trace as slices. They
    keep the order of `x` in memory."""
    order = symbols.order_of_dims(x)
    back, own = [order.index(each) for each in range(x.dim())], order.index(dim % x.dim())
    places = torch.arange(torch.sym_max(x.shape[dim] - 1, 0), device=x.device)
    return [x.permute(order).index_select(own, each).permute(back) for each in (places + 1, places)]


def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    """torch's own asks whether there are more than `n` elements."""
    parts = [each for each in (prepend, input, append) if each is not None]
    x = torch.cat(parts, dim) if n and len(parts) > 1 else input.clone()
    for _ in range(n):
        x = (torch.ne if x.dtype == torch.bool else torch.sub)(*_neighbours(x, dim))
    return x


def logsumexp(input: Tensor, dim: Any, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """torch's own takes a maximum, which needs an element."""
    dims = [each % input.dim() for each in ([dim] if isinstance(dim, int) else dim)]
    x = input if input.is_floating_point() or input.is_complex() else input * 1.0
    for each in dims:
        if symbols.counts_in(x.shape[each]):
            x = functional.pad(x, [0, 0] * (x.dim() - 1 - each) + [0, 1], value=-torch.inf)
    return torch.logsumexp(x, dims, keepdim, out=out)


def trapezoid(y: Tensor, *, dx: Any = 1, dim: int = -1) -> Tensor:
    """torch's own reads the first element."""
    return torch.add(*_neighbours(y, dim)).sum(dim) * (dx / 2)


def affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    """For a selection of samples. The grid of the identity has the coordinates to transform."""
    count = torch.scalar_tensor(theta.shape[0], dtype=torch.int64, device=theta.device)
    least = 0 if align_corners and min(size[2:]) == 1 else 1
    fits = (count >= least) & (count == size[0])
    check(fits, "affine_grid(): size must have theta's samples, 1 or more")
    identity = torch.eye(*theta.shape[1:], dtype=theta.dtype, device=theta.device)
    points = functional.affine_grid(identity[None], [1, *size[1:]], bool(align_corners))
    points = functional.pad(points, (0, 1), value=1).flatten(0, -2)
    return (points * theta[:, :, None]).sum(-1).mT.unflatten(1, size[2:]).contiguous()


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """torch's own bounds the count by the size of `input`, though that may broadcast."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


def item(input: Tensor) -> Any:
    size = torch.scalar_tensor(input.numel(), dtype=torch.int64, device=input.device)
    check(size == 1, "item(): a selection has more or fewer elements than one")
    return torch.cat([input.detach().flatten(), input.new_zeros(1)])[0].item()


def pad(input: Tensor, pad: list[Any], mode: str, value: Any) -> Tensor:
    """With a count as the value."""
    filler = torch.scalar_tensor(value, dtype=input.dtype, device=input.device)
    is_old = functional.pad(torch.ones_like(input, dtype=torch.bool), pad)
    return torch.where(is_old, functional.pad(input, pad), filler)


def _with_a_vector_index(name: str) -> Callable[..., Tensor]:
    """An index of no dimensions, as squeeze makes of one element, decomposes into an error."""

    def call(input: Tensor, dim: int, index: Tensor, *args: Any, **options: Any) -> Tensor:
        return getattr(input, name)(dim, index.view(1), *args, **options)

    call.__name__ = name
    return call


def _with_numpys_names(function: Callable[..., Any], node: Node) -> Callable[..., Any]:
    """torch's own functions take these too."""
    names = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        return function(*args, **{names.get(name, name): x for name, x in options.items()})

    return call if names.keys() & node.kwargs.keys() else function


def _argument(node: Node, position: int, name: str) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name)


def has_a_minlength(node: Node) -> bool:
    given = example_of(_argument(node, 2, "minlength"))
    is_fixed = isinstance(given, (int, torch.SymInt)) and not symbols.counts_in(given)
    return name_of(node) == "bincount" and is_fixed and symbols.hint(given) > 0


def substitute(node: Node, fixes_bincounts: bool) -> None:
    name, values = name_of(node), [example_of(each) for each in node.all_input_nodes]
    found: Any = None
    if name in ("quantile", "nanquantile") and symbols.counts_in(values[0].shape):
        found = quantile if name == "quantile" else nanquantile
    elif name == "logsumexp" or node.target is torch.special.logsumexp:
        is_usual = symbols.counts_in(values[0].shape) and _argument(node, 1, "dim") not in ((), [])
        found = logsumexp if is_usual else None
    elif name == "masked_select" and not broadcasts_to(values[-1].shape, values[0].shape):
        found = masked_select
    elif name in ("trapezoid", "trapz") and len(values) == 1 and symbols.counts_in(values[0].shape):
        found = trapezoid if len(node.args) == 1 and values[0].is_floating_point() else None
    elif name == "diff" and symbols.counts_in([getattr(each, "shape", ()) for each in values]):
        found = diff if example_of(_argument(node, 1, "n")) in (None, *range(9)) else None
    elif node.target is functional.affine_grid and symbols.counts_in(values[0].shape[:1]):
        found = affine_grid if values[0].shape[1:] in ((2, 3), (3, 4)) else None
    elif name == "repeat_interleave":
        repeats = example_of(_argument(node, 1, "repeats"))
        is_selection = isinstance(repeats, Tensor) and symbols.counts_in(repeats.shape)
        found = repeat_interleave if is_selection and repeats.dim() == 1 else None
    elif name == "item" and symbols.counts_in(getattr(values[0], "shape", ())):
        found = item
    elif name == "isin" and symbols.counts_in(values):
        among = example_of(_argument(node, 1, "test_elements"))
        dtypes = [each.dtype for each in values if isinstance(each, Tensor)]
        is_ordered = not any(each.is_complex or each == torch.bool for each in dtypes)
        found = isin if isinstance(among, Tensor) and is_ordered else None
    elif name in ("index_select", "index_add", "index_add_") and len(node.args) > 2:
        is_squeezed = side_of(node) and example_of(node.args[2]).dim() == 0 < values[0].dim()
        found = _with_a_vector_index(name) if is_squeezed else None
    elif getattr(node.target, "__name__", "") == "pad" and node.args[2:3] == ("constant",):
        found = pad if symbols.counts_in([example_of(each) for each in node.args[3:]]) else None
    elif fixes_bincounts and has_a_minlength(node):
        found = bincount
    if found and (found is logsumexp or "out" not in node.kwargs):
        node.op, node.target = "call_function", _with_numpys_names(found, node)
