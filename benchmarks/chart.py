"""The comparisons with the peers, as one picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.plan import CONTENDERS
from benchmarks.report import number
from benchmarks.results import Results, shrunk

# Workload, size, figure and the title.
_PANELS = (
    ("streams", 64, "event_us", "Streams over TLS\nCPU µs per event, {} streams"),
    ("W", 1000, "cpu_us", "Overhead, with an instant model\nCPU µs per run, {} at once"),
    ("M", 2000, "kib", "Memory\nKiB per run, {} waiting for their model"),
)
_OUR_COLOUR, _THEIR_COLOUR = "#1565c0", "#a7b0b8"


def draw(results: Results, path: Path) -> None:
    """Draws nothing if no compared workload was measured."""
    panels = []
    for workload, size, figure, title in _PANELS:
        medians = {name: results.median(workload, size, name, figure) for name in CONTENDERS}
        if bars := {name: value for name, value in medians.items() if value is not None}:
            panels.append((title.format(f"{shrunk(size, results.shrink):,}"), bars))
    if not panels:
        return
    heights = [len(bars) + 2 for _, bars in panels]
    picture = Figure(figsize=(8, 0.28 * sum(heights) + 0.5), layout="constrained")
    grid = picture.add_gridspec(len(panels), height_ratios=heights)
    picture.get_layout_engine().set(hspace=0.08, wspace=0.04)
    for place, (title, bars) in enumerate(panels):
        _draw_panel(picture.add_subplot(grid[place]), title, bars)
    picture.supxlabel("Shorter is better. Each panel has its own linear scale.", fontsize=9)
    picture.savefig(path, dpi=120)


def _draw_panel(axes: Axes, title: str, bars: dict[str, float]) -> None:
    names = sorted(bars, key=bars.__getitem__, reverse=True)
    drawn = axes.barh(
        [CONTENDERS[name].title for name in names],
        [bars[name] for name in names],
        color=[_THEIR_COLOUR if CONTENDERS[name].module else _OUR_COLOUR for name in names],
    )
    axes.bar_label(drawn, [number(bars[name]) for name in names], padding=4)
    axes.set_title(title, loc="left", fontsize=11)
    axes.margins(x=0.15)
    axes.xaxis.set_visible(False)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
