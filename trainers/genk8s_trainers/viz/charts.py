"""Charts for previews, as PNG files."""

import dataclasses
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from genk8s_trainers.utils.extras import needing_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Values = NDArray[np.float64]

_SHOWN = 0.995
"""The share of the data that the x axis covers; a heavy tail would squeeze the rest into one bin."""
_MOST_WHOLE_BINS = 200
_SCATTER_LIMITS = (-1.1, 1.1)


@dataclasses.dataclass
class Histogram:
    title: str
    data: Values
    samples: Values
    curve: Callable[[Values], Values] | None = None
    """The true density, or the mass of whole numbers."""


def histograms_png(panels: Sequence[Histogram], xsqrt: bool = False) -> bytes:
    """Draw the samples' histogram as a line over the data's filled one, with four panels to a row."""
    from matplotlib.figure import Figure

    columns, rows = min(len(panels), 4), -(-len(panels) // 4)
    figure = Figure((max(3 * columns, 6), max(2.3 * rows, 3.4)), layout="constrained")
    for number, panel in enumerate(panels, 1):
        _draw(figure.add_subplot(rows, columns, number), panel, xsqrt)
    figure.axes[0].legend(frameon=False, fontsize=8)
    return _png(figure)


def scatter_png(title: str, panels: Mapping[str, Values]) -> bytes:
    """Plot clouds of 2D points, each [count, 2], side by side."""
    with needing_extra("ebm"):
        from matplotlib.figure import Figure

    figure = Figure((3 * len(panels), 3.4), layout="constrained")
    figure.suptitle(title, fontsize=11)
    for axes, (name, points) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.scatter(*points.T, s=5, color="#1e3a5f", alpha=0.4, linewidths=0)
        axes.set(xlim=_SCATTER_LIMITS, ylim=_SCATTER_LIMITS, xticks=(-1, 0, 1), yticks=(-1, 0, 1), aspect="equal")
        axes.set_title(name, fontsize=10)
    return _png(figure)


def _png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png", dpi=90, metadata={"Software": None})
    return file.getvalue()


def _draw(axes: "Axes", panel: Histogram, xsqrt: bool) -> None:
    both = (panel.data, panel.samples)
    low = min(float(np.quantile(values, 1 - _SHOWN, method="lower")) for values in both)
    top, drawn_top = (float(np.quantile(values, _SHOWN, method="higher")) for values in both)
    high = max(top, min(drawn_top, top + (top - low)))
    is_whole = bool((panel.data % 1 == 0).all())
    bins = int(np.clip(np.sqrt(len(panel.data)), 10, 100))
    if is_whole:
        step = 1 if high - low <= min(_MOST_WHOLE_BINS, 2 * bins) else -(-(high - low) // bins)
        edges = np.arange(np.floor(low) - 0.5, high + step, step)
    else:
        edges = np.linspace(low, high if high > low else low + 1, bins + 1)
    data, samples = (np.histogram(values, edges)[0] / len(values) / np.diff(edges) for values in both)
    axes.stairs(data, edges, fill=True, color="#c5d3e6", label="data")
    axes.stairs(samples, edges, color="#c2410c", linewidth=1.3, label="samples")
    if panel.curve:
        middles = (edges[1:] + edges[:-1]) / 2
        middles = middles.round() if is_whole else middles
        axes.plot(middles, panel.curve(middles), color="#1e3a5f", linewidth=0.9, label="true")
    if data.any() and data.max() > 20 * (typical := float(np.median(data[data > 0]))):
        # A spike, as at 0, would hide the other modes.
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(typical)))
    if xsqrt:
        axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
    axes.set_title(" ".join(panel.title.split())[:40], fontsize=10, parse_math=False)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
