"""The options and the output that the commands which plan many scenarios share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pangusim.capacity.request import DEFAULT_MAX_DEVICES, DEFAULT_PUE, CapacityRequest
from pangusim.cli.common import print_table
from pangusim.step.goodput import PRESETS

if TYPE_CHECKING:
    from pangusim.report.content.document import Table

_PUBLISHED = PRESETS["published"]


def _option(metavar: str, text: str, default: object = False, panel: str = "Options") -> Any:
    shown = str(default) if default else False
    return typer.Option(metavar=metavar, help=text, show_default=shown, rich_help_panel=panel)


def _goodput(metavar: str, text: str, default: object) -> Any:
    return _option(metavar, text, default, "Goodput")


Jobs = Annotated[int | None, _option("N", "The most worker processes to use.", "one for each core")]
Tokens = Annotated[str | None, _option("N", "Tokens to train on, such as 15T.", "those of training.phases")]
Price = Annotated[str | None, _option("N", "The price of one device-hour, in any currency.", "cluster.price")]
MaxDevices = Annotated[str | None, _option("N", "The largest size to try.", DEFAULT_MAX_DEVICES)]
Pue = Annotated[str | None, _option("N", "The facility's power divided by that of the systems in it.", DEFAULT_PUE)]
Preset = Annotated[
    str | None,
    _goodput("NAME", "Defaults for failures and restarts: published, or huawei (vendor claims).", "published"),
]
FailureRate = Annotated[
    str | None,
    _goodput("N", "Failures in 1,000 days of 8 devices; 0 means that nothing fails.", _PUBLISHED.failure_rate),
]
Restart = Annotated[
    str | None,
    _goodput(
        "TIME",
        "The time from a failure until training runs again.",
        f"{_PUBLISHED.restart_s / 60:g} min, plus reading the checkpoint",
    ),
]
CheckpointSize = Annotated[
    str | None, _goodput("BYTES", "The size of one checkpoint, such as 10TB.", "weights and optimizer state")
]
CheckpointBandwidth = Annotated[
    str | None,
    _goodput("RATE", "How fast the whole job saves, such as 200GB/s.", "the nodes' storage links, up to 2 TB/s"),
]
CheckpointInterval = Annotated[
    str | None, _goodput("TIME", "The training time between checkpoints, such as 30min.", "the Young-Daly optimum")
]
RepairTime = Annotated[
    str | None, _goodput("TIME", "The time for which a failed node is out of service. It decides the spares.", "1d")
]


def request_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Pick from a command's parameters those that describe the training run."""
    return {name: value for name, value in parameters.items() if name in CapacityRequest.model_fields}


def print_report_table(table: "Table") -> None:
    """Print a table of a report between blank lines. Its columns of text are aligned to the left."""
    from pandas.api.types import is_numeric_dtype

    from pangusim.report.render.tables import shown

    text_columns = [place for place, key in enumerate(table.columns) if not is_numeric_dtype(table.frame[key])]
    cells = shown(table)
    print()
    print_table(cells.headings, cells.rows, text_columns)
    print()
