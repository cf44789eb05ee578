"""The validated arguments of `plan_capacity`."""

from typing import Annotated

from pydantic import Field

from pangusim.spec.fields import MAX_DEVICES, Amount, Factor, NonNegative, Size
from pangusim.step.goodput import DAY_S, Duration, Reliability

DEFAULT_PUE = 1.25  # assumed: the middle of the usual 1.1 to 1.4
DEFAULT_MAX_DEVICES = 2**17


class CapacityRequest(Reliability):
    """The training run to find a cluster for. Each field is an argument of `plan_capacity`."""

    tokens: Annotated[Amount, Field(ge=1, le=1e18)]
    """The tokens to train on."""
    deadline: Annotated[Duration, Field(ge=1)] | None = None
    """The time that the run may take, in seconds."""
    max_devices: Annotated[Size, Field(le=MAX_DEVICES)] | None = None
    """The largest cluster to try. The default is DEFAULT_MAX_DEVICES, or the scenario's size if that is larger."""
    price: NonNegative | None = None
    """The price of one device-hour, in any currency."""
    pue: Annotated[Factor, Field(ge=1, le=10)] = DEFAULT_PUE
    """Power usage effectiveness: the facility's power divided by that of the systems in it."""

    @property
    def deadline_days(self) -> float | None:
        """The deadline in days, or None if there is none."""
        return self.deadline and self.deadline / DAY_S
