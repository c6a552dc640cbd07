"""Masked code with each kind of scatter, and a way to see how crowded its writes are."""

import collections

import torch
from torch.nn import functional


def put(out, rows, values):
    out[rows] = values
    return out


def put_elements(out, rows, values):
    out[rows, rows % 3] = values[:, 0]
    return out


def spread(rows):
    return rows[:, None].expand(-1, 3)


# Each gets a tensor of [N, 3], and selections of distinct row numbers and of as many rows.
SCATTERS = {
    "index_put": put,
    "index_put of elements": put_elements,
    "accumulating": lambda out, rows, values: out.index_put((rows,), values, accumulate=True),
    "scatter": lambda out, rows, values: out.scatter(0, spread(rows), values),
    "scatter_add": lambda out, rows, values: out.scatter_add(0, spread(rows), values),
    "scatter within rows": lambda out, rows, values: values.scatter(
        1, (rows[:, None] + torch.arange(3, device=out.device)) % 3, -values
    ).sum(0),
    "index_add": lambda out, rows, values: out.index_add(0, rows, values),
    "gathers": lambda out, rows, values: (
        out[rows] * functional.embedding(rows, out) * out.gather(0, spread(rows))
    ).sum(0),
    "bincount": lambda out, rows, values: rows.bincount(minlength=len(out)),
    "histc": lambda out, rows, values: rows.double().histc(len(out), 0, len(out)),
    "runs": lambda out, rows, values: rows.unique(return_counts=True)[1].sum(),
    "a side that is not taken": lambda out, rows, values: (
        put_elements(out.scatter(0, spread(rows), values), rows, values)
        if len(rows) > 5
        else out + 1
    ),
}


def program_of(name):
    return lambda x, m, rows: SCATTERS[name](x * 2, rows[m], x[m])


def arguments(count, size=64):
    return torch.randn(size, 3).double(), torch.randperm(size) < count, torch.randperm(size)


def _places(name, args):
    if "index_put" in name:
        indices = next(each for each in args if isinstance(each, (list, tuple)))
        return torch.broadcast_tensors(*(each.cpu() for each in indices if each is not None))
    index = args[2].cpu()
    others = list(torch.meshgrid(*map(torch.arange, index.shape), indexing="ij"))
    others[args[1] if index.dim() > 1 else 0] = index
    return others


class CrowdCounter(torch.fx.Interpreter):
    """Adds to `crowds` the most writes that each scatter sends to one place."""

    def __init__(self, module, crowds):
        super().__init__(module)
        self.crowds = crowds

    def call_function(self, target, args, kwargs):
        name = getattr(target, "__name__", "")
        if name.startswith(("scatter", "index_add", "index_reduce")) or "index_put" in name:
            places = zip(*(each.flatten().tolist() for each in _places(name, args)), strict=True)
            self.crowds.append(max(collections.Counter(places).values()))
        return super().call_function(target, args, kwargs)
