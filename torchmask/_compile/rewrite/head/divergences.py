"""Has `kl_div` add up each row first, so that what is left of it is narrow."""

from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import symbols
from torchmask._compile.ir.calls import arguments_of, plain_example_of
from torchmask._compile.ir.tags import side_of
from torchmask._compile.rewrite.editing import replace_call
from torchmask._compile.rewrite.head.guards import blank_like, traced_call_before
from torchmask._compile.rewrite.row_calls import same

_ARGUMENTS = "input", "target", "size_average", "reduce", "reduction", "log_target"


def _total(of_rows: Tensor, is_averaged: bool) -> Tensor:
    return of_rows.sum() / of_rows.shape[0] if is_averaged else of_rows.sum()


def split_divergence(node: Node, least_classes: int) -> None:
    given = arguments_of(node, *_ARGUMENTS) if node.target is functional.kl_div else None
    if (
        not given
        or side_of(node)
        or given[2:4] != [None] * 2
        or given[4] not in ("sum", "batchmean")
    ):
        return
    scores, wanted, result = (
        plain_example_of(given[0]),
        plain_example_of(given[1]),
        example_of(node),
    )
    if scores is None or wanted is None or not same(scores.shape, wanted.shape):
        return
    if (
        scores.dim() < 2
        or result.dtype.itemsize < 4
        or symbols.hint(scores.shape[-1]) < least_classes
    ):
        return  # a half type would round each row's sum

    def blank(shape: tuple[int, ...]) -> Tensor:
        return blank_like(scores, shape, result.dtype, result.requires_grad)

    terms = traced_call_before(node, blank(scores.shape), functional.kl_div, *given[:2])
    terms.kwargs = {"reduction": "none", "log_target": bool(given[5])}
    of_rows = traced_call_before(node, blank(scores.shape[:-1]), "sum", terms, -1)
    replace_call(node, _total, of_rows, given[4] == "batchmean")
