"""Draws small transformers with masks from a seed, and holds torchmask.compile against eager code.

For a longer search than the tests make: python test/helpers/layer_programs.py --count 2000
"""

import random
import sys
from unittest import mock

import programs
import torch

import torchmask
from torchmask._compile.rewrite import layers

BATCH, LENGTH, WIDTH = 4, 7, 8

# The arguments: x of [BATCH, LENGTH, WIDTH], six matrices w, a table p of [LENGTH, WIDTH], a mask m
# of the real tokens, and tokens u below WIDTH. t is u with -100 at the padding.
START = """
    B, T = m.shape; t = u.masked_fill(~m, -100); low = torch.finfo(x.dtype).min
    past = torch.ones(T, T, dtype=torch.bool).tril(); at = torch.arange(T)
    heads = lambda y: y.view(B, T, 2, -1).transpose(1, 2)
    h = x + p"""
SEES = [
    "m[:, None, None]",
    "m[:, None, None] & past",
    "m[:, None, None] & m[:, None, :, None]",
    "m[:, None, None] & ((at - at[:, None]).abs() < 2)",
    "past",
    "(u[:, None] % 2 == u[..., None] % 2)[:, None]",
    "torch.stack([m, m.roll(1, 1)], 1)[:, :, None]",
]
SCORES = "(q @ k.transpose(-1, -2) / 2)"
ATTENTIONS = [
    "F.scaled_dot_product_attention(q, k, v, s)",
    "F.scaled_dot_product_attention(q, k, v, s)",
    "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    "F.scaled_dot_product_attention(q, k, v, (~s).to(x.dtype) * low, scale=0.3)",
    "F.scaled_dot_product_attention(q, k, v, torch.where(s, p[:, 0].detach(), -torch.inf))",
    "F.scaled_dot_product_attention(q, k, v, torch.where(s, p[:, 0], low))",
    "F.scaled_dot_product_attention(q, k, v, (~s).to(x.dtype) * -4)",
    "F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], s, enable_gqa=True)",
    f"{SCORES}.masked_fill(~s, low).softmax(-1) @ v",
    f"({SCORES}.tanh() + (~s).to(x.dtype) * low).softmax(-1) @ v",
    f"({SCORES} + (~s).to(x.dtype) * low).tanh().softmax(-1) @ v",
    f"torch.where(s, {SCORES} + p[:, 1], low).softmax(-1)"
    ".flatten(0, 1).bmm(v.flatten(0, 1)).view_as(v)",
    "torch.einsum('bhqd,bhkd->bhqk', q, k).masked_fill_(~s, low).softmax(3).matmul(v)",
    f"{SCORES}.masked_fill(~s, low).softmax(-2) @ v",
    "F.scaled_dot_product_attention(q, k, v)",
]
ON_HEADS = [
    "{0}",
    "{0}",
    "{0} * p[:, :4] + torch.cat([-{0}[..., 2:], {0}[..., :2]], -1) * p[:, 4:]",
    "torch.stack({0}.chunk(2, -1), -1).flatten(-2)",
    "{0} / {0}.norm(dim=-1, keepdim=True)",
    "{0}[:, :1, None].expand(-1, -1, 2, -1, -1).reshape(B, 2, T, 4)",
]
BY_ROW = [
    "h = F.layer_norm(h, (8,), w[5][0], w[5][1])",
    "h = h * (h.square().mean(-1, True) + 1).rsqrt()",
    "h = h + F.gelu(F.linear(h, w[4], w[5][2])) @ w[5]",
    "h = h * 2; h += p",
    "h = h * 1; h.mul_(x)",
    "a, b = (h @ w[4]).split(4, -1); h = torch.cat([a * F.silu(b), b], 2)",
    "h = h / h.norm(dim=-1)[..., None]",
    "h = torch.addmm(w[5][0], h.reshape(-1, 8), w[4]).view(h.size())",
    "h = h * x[:, :1].type_as(h)",
    "h = (h.transpose(0, 1) @ w[4]).transpose(0, 1).contiguous()",
    "h = h * m[..., None].expand_as(h) + p",
    "h = h + torch.ones_like(h) * h.shape[1]",
    "h = h + h.detach().sin()",
    "h = h.softmax(-1).log()",
    "with torch.no_grad(): g = h @ w[4]\n    h = h + g",
    "h = F.dropout(h, 0.5)",
    # These mix the rows, or change what a reader will see.
    "h = h + h.roll(1, 1)",
    "h = h - h.mean(1, keepdim=True)",
    "h = h + h[:, :1]",
    "h = h.flip(0)",
    "h = h * 1; g = h[:, :, :2]; h.mul_(2); h = h + g.sum(-1, True)",
    "h = h * 1; h[:, 0] = 1",
    "m = m.clone(); m[:, -1] = True",
    "m = h[..., 0] > 0",
    "h = h.reshape(B, 8, T).transpose(1, 2)",
]
READERS = [
    "(h * m[..., None]).sum(1)",
    "h[:, 0]",
    "h[:, -1].tanh() @ w[0]",
    "h[m].sum(0)",
    "h[1:, 2:5, :3]",
    "h.masked_fill(~m[..., None], -9).amax(1)",
    "torch.where(m[..., None], h, x)",
    "h[torch.arange(B), (m.sum(1) - 1).clamp(min=0)]",
    "(m * at)[:, None].to(h.dtype) @ h",
    "torch.einsum('bt,btd->bd', m.double(), h)",
    "h.gather(1, (u[:, :2] % T)[..., None].expand(-1, -1, 8))",
    "h.index_select(1, u[0, :2] % T)",
    "torchmask.masked_sum(h, m[..., None], 1)",
    "F.cross_entropy((h @ w[0]).flatten(0, 1), t.flatten(), reduction='sum')",
    "F.cross_entropy((h @ w[0])[:, :-1].transpose(1, 2), t[:, 1:], reduction='sum')",
    "F.cross_entropy((h[:, :-1] @ w[0]).reshape(-1, 8), t[:, 1:].flatten(), reduction='none')",
    "F.cross_entropy(h.flatten(0, 1), u.flatten(), reduction='none').view(B, T) * m",
    "h[:, :-1].log_softmax(-1).gather(-1, u[:, 1:, None])[..., 0] * m[:, 1:]",
    "((h[:, 1:] - h[:, :-1]) * m[:, 1:, None]).sum(1)",
    "F.scaled_dot_product_attention(heads(x), heads(h @ w[0]), heads(h), m[:, None, None])",
    # These read the padding.
    "h",
    "h.mean(1)",
    "(h * (m[..., None] + p[:, :1])).sum(1)",
    "(h * ~m[..., None]).sum(1)",
]


def source_of(seed):
    chance = random.Random(seed)
    lines, sees = [], chance.choice(SEES)
    for number in range(chance.randint(1, 3)):
        sees = sees if chance.random() < 0.8 else chance.choice(SEES)
        on_heads, attention = chance.choice(ON_HEADS), chance.choice(ATTENTIONS)
        lines += [
            f"def layer{number}(h, s):",
            "    q, k, v = heads(F.linear(h, w[0])), heads(h @ w[1]), heads(h @ w[2])",
            f"    q, k = {on_heads.format('q')}, {on_heads.format('k')}",
            f"    return h + ({attention}).transpose(1, 2).reshape(B, T, 8) @ w[3]",
        ]
        call = f"checkpoint(layer{number}, h, {sees}, use_reentrant=False)"
        lines.append(f"h = {call if chance.random() < 0.2 else f'layer{number}(h, {sees})'}")
        weights = [3] * 16 + [1] * (len(BY_ROW) - 16)
        lines += chance.choices(BY_ROW, weights, k=chance.randint(0, 2))
    lines.append(f"return {', '.join(chance.sample(READERS, chance.choice([1, 1, 2])))}")
    return "\n    ".join([f"def program(x, w, p, m, u):{START}", *lines])


def draw_arguments(kind, length, trains):
    def real(*shape):
        return (torch.randn(shape, dtype=torch.float64) / 2).requires_grad_(trains)

    is_real = torch.arange(length) < torch.tensor([[length], [0], [1], [length // 2]])
    masks = {"right": is_real, "left": is_real.flip(1), "ragged": torch.rand(BATCH, length) < 0.5}
    masks |= {"none": is_real & False, "all": is_real | True}
    matrices, tokens = [real(WIDTH, WIDTH) for _ in range(6)], torch.randint(WIDTH, (BATCH, length))
    return real(BATCH, length, WIDTH), matrices, real(length, WIDTH), masks[kind], tokens


def check(seed, backend="aot_eager"):
    """Raises AssertionError, or returns what became of the program."""
    source, chance = source_of(seed), random.Random(-seed - 1)
    trains, dynamic = chance.random() < 0.8, chance.random() < 0.2
    options = chance.choice(
        [{}, {}, {}, {"token_capacity": 1.0}, {"token_capacity": 1.0, "static": True}]
    )
    options = options | {"backend": backend, "dynamic": None if dynamic else False}
    torch.manual_seed(seed)
    torch.compiler.reset()
    verify = torchmask.verify(programs.function_of(source), **options)
    with (
        mock.patch.dict(layers.LEAST_WORK, cpu=0),
        mock.patch.object(layers.packing, "_SHORTEST_ALONE", chance.choice([0, 0, 99])),
        mock.patch.object(layers, "Packing", wraps=layers.Packing) as packing,
    ):
        for n, kind in enumerate(["right", "left", "ragged", "none", "all"]):
            try:
                verify(*draw_arguments(kind, LENGTH + dynamic * 2 * n, trains))
            except Exception as error:
                raise AssertionError(f"{kind}, {trains=}, {options}\n{error}\n{source}") from error
    return "skips rows" if packing.called else "computes all rows"


if __name__ == "__main__":
    sys.exit(programs.main(check, __doc__))
