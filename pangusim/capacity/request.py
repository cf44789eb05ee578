"""The validated arguments of `plan_capacity` and `compare_clusters`."""

import math
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from pangusim.errors import InputError, Problem
from pangusim.io.units import format_amount
from pangusim.spec.fields import MAX_DEVICES, Amount, Factor, NonNegative, Size, validate
from pangusim.spec.scenario import Scenario
from pangusim.spec.training import MAX_TOKENS
from pangusim.step.goodput import DAY_S, Duration, Reliability

DEFAULT_PUE = 1.25  # assumed: the middle of the usual 1.1 to 1.4
DEFAULT_MAX_DEVICES = 2**17


class CapacityRequest(Reliability):
    """The training run to find a cluster for. Each field is an argument of `compare_clusters`."""

    tokens: Annotated[Amount, Field(ge=1, le=MAX_TOKENS)]
    """The tokens to train on, over all phases."""
    deadline: Annotated[Duration, Field(ge=1)] | None = None
    """The time that the run may take, in seconds."""
    max_devices: Annotated[Size, Field(le=MAX_DEVICES)] | None = None
    """The largest cluster to try. The default is DEFAULT_MAX_DEVICES, or the scenario's size if that is larger."""
    price: NonNegative | None = None
    """The price of one device-hour, in any currency."""
    budget: Annotated[Amount, Field(le=1e18)] | None = None
    """The most that the run may cost, in the currency of the price."""
    pue: Annotated[Factor, Field(ge=1, le=10)] = DEFAULT_PUE
    """Power usage effectiveness: the facility's power divided by that of the systems in it."""

    @property
    def deadline_days(self) -> float | None:
        """The deadline in days, or None if there is none."""
        return self.deadline and self.deadline / DAY_S


def request_for(scenario: Scenario, arguments: Mapping[str, object]) -> CapacityRequest:
    """Validate the arguments that are not None. The scenario supplies the tokens and the price if they are left out."""
    given = {name: value for name, value in arguments.items() if value is not None}
    phase_tokens = sum(phase.tokens for phase in scenario.training.phases)
    if "tokens" not in given and not phase_tokens:
        raise InputError(Problem("is missing", "give it, such as `tokens=15T`, or list training.phases", "tokens"))
    request = validate(CapacityRequest, {"tokens": phase_tokens, "price": scenario.cluster.price} | given)
    if not phase_tokens:
        return request
    if not math.isclose(request.tokens, phase_tokens, rel_tol=1e-3):  # messages round to four figures
        message = f"is {format_amount(request.tokens)}, but training.phases add up to {format_amount(phase_tokens)}"
        raise InputError(Problem(message, "leave it out, or change the phases", "tokens"))
    return request.model_copy(update={"tokens": phase_tokens})
