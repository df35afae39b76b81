"""Clouds of 2D points side by side."""

import io
from collections.abc import Mapping

from genk8s_trainers.families.ebm.plane import Points
from genk8s_trainers.utils.extras import missing_extra

_REACH = 1.1


def scatter_png(title: str, panels: Mapping[str, Points]) -> bytes:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise missing_extra("matplotlib", "ebm") from None

    figure = Figure((3 * len(panels), 3.4), layout="constrained")
    figure.suptitle(title, fontsize=11)
    for axes, (name, points) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.scatter(*points.T, s=5, color="#1e3a5f", alpha=0.4, linewidths=0)
        axes.set(xlim=(-_REACH, _REACH), ylim=(-_REACH, _REACH), xticks=(-1, 0, 1), yticks=(-1, 0, 1), aspect="equal")
        axes.set_title(name, fontsize=10)
    figure.savefig(file := io.BytesIO(), format="png", dpi=90, metadata={"Software": None})
    return file.getvalue()
