"""`pangusim hardware`: the profiles, and where each constant comes from."""

from typing import Annotated

import typer

from pangusim.cli.common import AsJson, print_json, print_table, say
from pangusim.describe.hardware import ProfileDescription, ProfileList, describe_hardware

_NOT_VALIDATED = "This profile is not validated against a measured training run, so its ranges are wider."


def _print_list(result: ProfileList) -> None:
    rows = [
        (
            f"{row['name']} *" if row["extrapolated"] else row["name"],
            f"{row['peak_tflops']:,.0f}",
            f"{row['memory_gib']:.0f}",
            row["domain_devices"],
            f"{row['scale_out_gbps']:,.0f}",
            row["description"],
        )
        for row in result.to_dict()["profiles"]
    ]
    print_table(["profile", "TFLOP/s", "GiB", "domain", "Gb/s", "description"], rows, text_columns=(0, 5))
    print()
    say(
        "The columns are one device's dense BF16 peak, memory, scale-up domain (in devices) and scale-out bandwidth.",
        f"* {_NOT_VALIDATED}",
        "`pangusim hardware NAME` gives every constant with its source.",
    )


def _print_profile(result: ProfileDescription) -> None:
    hardware = result.profile.hardware
    say(": ".join(filter(None, [hardware.name, hardware.description])), f"From {result.profile.path}")
    print()
    rows = [(row["key"], row["written"], row["kind"], row["source"]) for row in result.constants]
    print_table(["constant", "value", "kind", "source"], rows, text_columns=range(4))
    print()
    say(f"{result.summary()}.")
    if hardware.extrapolated:
        say(_NOT_VALIDATED)


def command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A shipped profile, or a profile file.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the hardware profiles, or show every constant of one with its source."""
    result = describe_hardware(name)
    if as_json:
        print_json(result.to_dict())
    elif isinstance(result, ProfileList):
        _print_list(result)
    else:
        _print_profile(result)
