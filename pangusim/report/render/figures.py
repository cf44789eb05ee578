"""Saving the matplotlib figure of a `--plot` option."""

import io
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from pangusim.errors import InputError
from pangusim.io.files import write_file

FORMATS = ("png", "svg", "pdf")


def save_figure(figure: Figure, path: Path) -> None:
    if (suffix := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise InputError(f"--plot {path}: is not a picture's name; end it in .png, .svg or .pdf")
    picture = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, format=suffix, dpi=130)
    write_file(path, picture.getvalue())
