"""What the plots share. Importing this module loads Matplotlib."""

import io
from contextlib import AbstractContextManager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def style() -> AbstractContextManager[None]:
    """The settings to draw under. With them, the same data gives the same bytes."""
    return matplotlib.rc_context({"svg.hashsalt": "report", "font.size": 9, "axes.formatter.useoffset": False})


def new_axes(width: float, height: float) -> Axes:
    """In a figure of its own, sized in inches."""
    axes = Figure((width, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def svg(axes: Axes) -> str:
    """The figure that holds `axes`."""
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
