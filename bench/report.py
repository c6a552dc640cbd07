"""Shows results as table rows and as a chart."""

from dataclasses import dataclass
from pathlib import Path

from bench.measure import CHUNKED, LIMIT, OURS, STOCK, Timing


@dataclass
class Result:
    suite: str
    name: str
    timings: dict[str, Timing]
    targets: dict[str, float]

    def misses(self) -> list[str]:
        """The rivals against which even the upper quartile is short of the target."""
        return [
            name for name, least in self.targets.items() if self.timings[name].spread[1] < least
        ]


HEADER = (
    "| Work | Time | Scratch (stock's) | Their time over ours: median (quartiles) |\n"
    "|---|--:|--:|---|"
)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.999e-3 else f"{seconds * 1e3:.3g} ms"


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / 2**20:.1f} MB" if count >= 2**20 else f"{count / 2**10:.0f} KB"


def row(result: Result) -> str:
    ratios = []
    for name, timing in result.timings.items():
        if name != OURS:
            miss = f" **under {result.targets[name]:g}**" if name in result.misses() else ""
            low, high = timing.spread
            held = f", scratch {_size(timing.scratch_bytes)}" if name == CHUNKED else ""
            ratios.append(f"{name} {timing.ratio:.3g} ({low:.3g}-{high:.3g}){miss}{held}")
    ours, stock = result.timings[OURS], result.timings.get(STOCK)
    scratch = f"{_size(ours.scratch_bytes)} ({_size(stock.scratch_bytes if stock else None)})"
    return f"| {result.name} | {_duration(ours.seconds)} | {scratch} | {'; '.join(ratios)} |"


def draw_chart(results: list[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1.3 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    fastest = [
        min(
            (t.ratio, name)
            for name, t in r.timings.items()
            if name != OURS and not name.startswith(LIMIT)
        )
        for r in results
    ]
    best = [ratio for ratio, _ in fastest]
    series = {
        "stock PyTorch or torchvision": (
            [(r.timings[STOCK].ratio, "") for r in results],
            "#2f6db5",
        ),
        "the fastest rival, named": (fastest, "#e39a2d"),
    }
    for offset, (label, (bars, colour)) in zip((-0.2, 0.2), series.items(), strict=True):
        places = [index + offset for index in range(len(results))]
        lengths = [ratio - 1 for ratio, _ in bars]
        axes.barh(places, lengths, height=0.38, left=1, color=colour, label=label)
        for place, (ratio, rival) in zip(places, bars, strict=True):
            text = f"{ratio:.2f}x {rival}" if ratio < 2 else f"{ratio:.1f}x {rival}"
            axes.text(max(ratio, 1) * 1.03, place, text, va="center", fontsize=8)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xlim(min(0.9, *best) * 0.9, max(r.timings[STOCK].ratio for r in results) * 1.5)
    axes.set_yticks(range(len(results)), [r.name for r in results], fontsize=9)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"their time over torchmask's, on one thread\n{machine}", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
