"""`pangusim hardware`: the profiles, and where each constant comes from."""

from collections import Counter
from typing import Annotated, Any

import typer

from pangusim.cli.common import AsJson, print_json, print_table, say
from pangusim.io.units import GIB
from pangusim.spec.hardware import Hardware, Provenance
from pangusim.spec.profiles import Profile, load_profile, profile_names

_UNSET = Provenance(source="the default: no profile file sets it")
_NO_RUNS = "No measured training run stands behind this profile, so its ranges are wider."


def _summary(hardware: Hardware) -> dict[str, Any]:
    return {
        "name": hardware.name,
        "description": hardware.description,
        "peak_tflops": hardware.chip.matmul_flops / 1e12,
        "memory_gib": hardware.chip.memory_bytes / GIB,
        "domain_devices": hardware.scale_up.domain_devices,
        "scale_out_gbps": hardware.scale_out.bandwidth * 8 / 1e9,
        "framework": hardware.stack.framework,
        "extrapolated": hardware.extrapolated,
    }


def _constants(profile: Profile) -> list[dict[str, Any]]:
    """In the schema's order. `value` is in base units, and `written` as the file has it."""
    found = []
    for section, values in profile.hardware.model_dump(mode="json", exclude_none=True).items():
        for name, value in values.items() if isinstance(values, dict) else ():
            given = profile.constants.get(key := f"{section}.{name}")
            origin = given.provenance if given else _UNSET
            written = _spelt(given.written if given else value)
            found.append({"key": key, "value": value, "written": written} | origin.model_dump())
    return found


def _spelt(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _print_profiles(profiles: list[dict[str, Any]]) -> None:
    rows = [
        (
            row["name"] + " *" * row["extrapolated"],
            f"{row['peak_tflops']:,.0f}",
            f"{row['memory_gib']:.0f}",
            row["domain_devices"],
            f"{row['scale_out_gbps']:,.0f}",
            row["description"],
        )
        for row in profiles
    ]
    print_table(["profile", "TFLOP/s", "GiB", "domain", "Gb/s", "description"], rows, text_columns=(0, 5))
    print()
    say(
        "For one device: the dense BF16 peak, the memory, the size of its fast domain, its scale-out port.",
        f"* {_NO_RUNS}",
        "`pangusim hardware NAME` gives every constant with its source.",
    )


def _print_profile(profile: Profile, constants: list[dict[str, Any]]) -> None:
    hardware = profile.hardware
    say(": ".join(filter(None, [hardware.name, hardware.description])), f"From {profile.path}")
    print()
    rows = [(row["key"], row["written"], row["kind"], row["source"]) for row in constants]
    print_table(["constant", "value", "kind", "source"], rows, text_columns=range(4))
    print()
    kinds = Counter(row["kind"] for row in constants).most_common()
    say(", ".join(f"{count} {kind}" for kind, count in kinds) + ".", _NO_RUNS * hardware.extrapolated)


def command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A shipped profile, or a profile file.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the hardware profiles, or show every constant of one with its source."""
    if name is None:
        profiles = [_summary(load_profile(shipped).hardware) for shipped in profile_names()]
        return print_json({"profiles": profiles}) if as_json else _print_profiles(profiles)
    profile = load_profile(name)
    if as_json:
        print_json(_summary(profile.hardware) | {"constants": _constants(profile)})
    else:
        _print_profile(profile, _constants(profile))
