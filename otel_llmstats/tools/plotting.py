"""The frame of every plot."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_llmstats.tools import files

_PLOT_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}


@contextlib.contextmanager
def figure(path: Path, width_in: float, height_in: float) -> Iterator[Any]:
    """A figure to draw on, which is saved when the block ends. It needs no display."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawing = Figure((width_in, height_in), dpi=130, layout="constrained")
        yield drawing
        image = io.BytesIO()
        drawing.savefig(image, format=path.suffix[1:].lower(), bbox_inches="tight")
    files.write(path, image.getvalue())
