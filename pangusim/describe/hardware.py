"""The hardware profiles, and where each of their constants comes from."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from pangusim.io.units import GIB
from pangusim.result import Result
from pangusim.spec.hardware import Hardware, Provenance
from pangusim.spec.profiles import Profile, load_profile, profile_names

if TYPE_CHECKING:
    import pandas as pd

_UNSET = Provenance(source="the default: no profile file sets it")


def _main_figures(hardware: Hardware) -> dict[str, Any]:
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


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True, repr=False)
class ProfileList(Result):
    """The hardware profiles that ship with the package."""

    profiles: tuple[Hardware, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim hardware --json` prints."""
        return {"profiles": [_main_figures(hardware) for hardware in self.profiles]}

    def to_frame(self) -> pd.DataFrame:
        """One row for each profile, with one device's peak, memory and links."""
        import pandas as pd

        return pd.DataFrame(self.to_dict()["profiles"])

    def summary(self) -> str:
        """How many profiles there are."""
        return f"{len(self.profiles)} hardware profiles"


@dataclass(frozen=True, repr=False)
class ProfileDescription(Result):
    """One hardware profile, with the kind and the source of every constant."""

    profile: Profile

    @property
    def constants(self) -> list[dict[str, Any]]:
        """Each constant's dotted `key`, its `value` in base units, how it is `written`, its `kind` and `source`."""
        found = []
        for section, values in self.profile.hardware.model_dump(mode="json", exclude_none=True).items():
            if not isinstance(values, dict):
                continue
            for name, value in values.items():
                given = self.profile.constants.get(key := f"{section}.{name}")
                provenance = given.provenance if given else _UNSET
                written = _as_text(given.written if given else value)
                found.append({"key": key, "value": value, "written": written} | provenance.model_dump())
        return found

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim hardware NAME --json` prints."""
        return _main_figures(self.profile.hardware) | {"constants": self.constants}

    def to_frame(self) -> pd.DataFrame:
        """One row for each constant."""
        import pandas as pd

        return pd.DataFrame(self.constants)

    def summary(self) -> str:
        """How many of the constants are of each kind."""
        kinds = Counter(constant["kind"] for constant in self.constants)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        return f"{self.profile.hardware.name} has {kinds.total()} constants: {counts}"


@overload
def describe_hardware(name: None = None) -> ProfileList: ...
@overload
def describe_hardware(name: str | Path) -> ProfileDescription: ...
def describe_hardware(name: str | Path | None = None) -> ProfileList | ProfileDescription:
    """Describe a shipped profile by name, or your own by path. Without a name, list the shipped profiles."""
    if name is None:
        return ProfileList(tuple(load_profile(shipped).hardware for shipped in profile_names()))
    return ProfileDescription(load_profile(str(name)))
