"""Draws vocabulary heads from a seed, and holds torchmask.compile against eager code on them.

For a longer search than the tests make: python test/helpers/head_programs.py --count 2000
"""

import random
import sys
from unittest import mock

import programs
import torch

import torchmask
from torchmask._compile.rewrite import head

BATCH, LENGTH, WIDTH, CLASSES = 3, 6, 4, 260

# The arguments: h of [BATCH, LENGTH, WIDTH], w and b of the layer, a learned number s, tokens u,
# labels t that are those with -100 where the mask m is clear, and another mask k.
PRODUCTS = ["F.linear(h, w)", "F.linear(h, w, b)", "h @ w.T", "torch.einsum('btd,vd->btv', h, w)"]
ON_LOGITS = [
    "z = z / 0.7", "z = torch.tanh(z / 3) * 3", "z = z + b", "z = z * s", "z = z + 1; z *= 0.5",
    "z = z.float().double()", "z = z - z.amax(-1, keepdim=True)", "z = z.log_softmax(-1)",
    "z = z * (1 + h[..., :1].square())", "z = z.masked_fill(k[..., None], 0.5)",
    "z = z.contiguous()", "z = z.clamp(-2, 2)", "z = z - z.mean(-1)[..., None].detach()",
    "z = F.normalize(z, dim=-1)", "z = z.reshape(-1, z.shape[-1]).view_as(h[..., :1] + b)",
    "z, t, u, m, k, h = (x[:, :-1] for x in (z, t, u, m, k, h))",
    "z, h = z[:, :-1], h[:, 1:]; t, u, m, k = (x[:, 1:] for x in (t, u, m, k))",
    "z, t, u, m, k, h = (x[1:] for x in (z, t, u, m, k, h))",
    # These mix the rows, or change what a reader will see.
    "z = z.softmax(1)", "z = z - z.mean()", "z = z.flip(0)", "t = t.clone(); t[0] = -100",
    "m = z[..., 0] > 0", "z = z + 1; view = z[:, :]; z.mul_(2); z = view", "m.logical_not_()",
]  # fmt: skip
FOR_EACH_ROW = [
    "z.log_softmax(-1).gather(-1, u[..., None]).squeeze(-1)", "z.logsumexp(-1)", "z.max(-1).values",
    "-(z.softmax(-1) * z.log_softmax(-1)).sum(-1)", "z.softmax(-1)[..., 3].log()", "z.var(-1)",
    "F.cross_entropy(z.transpose(1, 2), u, reduction='none')", "z.topk(3).values.sum(-1)",
    "F.cross_entropy(z.flatten(0, 1), t.flatten(), reduction='none').view(t.shape)",
    "1 / z.square().mean(-1)", "z.gather(-1, z.argmax(-1, keepdim=True))[..., 0]",
]  # fmt: skip
ON_ROWS = [
    "{}",
    "{}",
    "({} * 2 + s)",
    "{}.exp().log()",
    "({} * s)",
    "({} - h[..., 0])",
    "{}.detach()",
    "({} + (s - s.detach())).square().log()",
]
LOSS = "F.cross_entropy(z.flatten(0, 1), t.flatten(){})"
READERS = [
    *(LOSS.format(each) for each in ("", "", ", reduction='sum'", ", label_smoothing=0.1")),
    LOSS.format(", b.detach().exp(), label_smoothing=0.2"),
    "F.cross_entropy(z[:, 1:].flatten(0, 1), t[:, :-1].flatten(), reduction='sum')",
    "F.cross_entropy(z[m], u[m], reduction='sum')", "z[m].softmax(-1).square().sum(-1).sum()",
    "(z.argmax(-1) == t).sum()", "(z.argmax(-1)[:, 1:] != t[:, 1:]).sum()",
    "((z.argmax(-1) == u) & m).sum()", "(z.topk(9).indices == t[..., None]).any(-1)",
    "torch.where(m, {}, 0.5)", "torch.where(k, s, {})", "{}.masked_fill(~m, 0)", "{}[m].sum()",
    "({} * m).sum(1)", "({} * k.double() * m.long())", "{}[:, 1:].where(m[:, :-1], 0)",
    "torchmask.masked_sum({}, m)", "{}.where(m[:, :1], 0)", "{}.flatten()[m.flatten()].sum()",
    "F.cross_entropy((z[m] * s).tanh(), u[m], reduction='sum')", "(z[k] / 2).amax(-1).sum()",
    # These need all rows.
    "{}.mean()", "{}.cumsum(1).where(m, 0)", "z.argmax(-1)", "(z.argmax(-1) == 0).sum()",
    "({}[:, 1:] - z[:, :-1, 0]).where(m[:, 1:], 0)", "{}.softmax(1)[m].sum()",
]  # fmt: skip


def source_of(seed):
    chance = random.Random(seed)

    def reader():
        by_row = chance.choice(ON_ROWS).format(f"({chance.choice(FOR_EACH_ROW)})")
        if "t.flatten()" in by_row:  # the log of its 0 gives eager code a NaN from an unread row
            by_row = by_row.replace(".square().log()", ".square()")
        return chance.choice(READERS).format(by_row)

    lines = [f"z = {chance.choice(PRODUCTS)}", *chance.choices(ON_LOGITS, k=chance.randint(0, 2))]
    lines += [f"r{n} = {reader()}" for n in range(chance.choice([1, 1, 2, 3]))]
    lines.append("return " + ", ".join(each[:2] for each in lines if each.startswith("r")))
    return "\n    ".join(["def program(h, w, b, s, t, u, m, k):", *lines])


def draw_arguments(share, length, trains):
    shapes = (BATCH, length, WIDTH), (CLASSES, WIDTH), (CLASSES,), ()
    reals = [torch.randn(each, dtype=torch.float64).requires_grad_(trains) for each in shapes]
    u = torch.randint(3, (BATCH, length)) * torch.randint(CLASSES // 2, (BATCH, length))
    m, k = torch.rand(BATCH, length) < share, torch.rand(BATCH, length) < 0.5
    return *reals, u.masked_fill(~m, -100), u, m, k


def check(seed, backend="aot_eager"):
    """Raises AssertionError, or returns what became of the program."""
    source, chance = source_of(seed), random.Random(-seed - 1)
    trains, dynamic = chance.random() < 0.8, chance.random() < 0.2
    bounded = {"head_capacity": 1.0}
    options = chance.choice([{}, {}, bounded, bounded | {"static": True}, {"capacity": 1.0}])
    options = options | {"backend": backend, "dynamic": dynamic or None}
    torch.manual_seed(seed)
    torch.compiler.reset()
    verify = torchmask.verify(programs.function_of(source), **options)
    with (
        mock.patch.dict("torchmask._compile.rewrite.head.LEAST_WORK", cpu=0),
        mock.patch.dict("torchmask._ops.chunks.CHUNKS", cpu=(0, 4)),
        mock.patch("torchmask._ops.linear_rows._BLOCK_LOGITS", 3 * CLASSES),
        mock.patch.object(head, "_replace", wraps=head._replace) as replace,
    ):
        for n, share in enumerate([0.4, 0, 1, 0.6]):
            try:
                verify(*draw_arguments(share, LENGTH + dynamic * n, trains))
            except AssertionError as error:
                raise AssertionError(f"{trains=}, {options}\n{source}\n{error}") from error
            except RuntimeError as error:  # of eager code too, unless it is a refusal
                assert "static=True" not in str(error), f"{source}\n{error}"
                return "always an error"
    return "skips rows" if replace.called else "computes all rows"


if __name__ == "__main__":
    sys.exit(programs.main(check, __doc__))
