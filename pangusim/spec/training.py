"""The `training` section of a scenario."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from pangusim.errors import InputError, Problem, suggest
from pangusim.spec.fields import Amount, OneOf, Size, Spec, choice
from pangusim.spec.hardware import Precision
from pangusim.spec.optimizers import OPTIMIZERS

MAX_PHASES = 32
MAX_TOKENS = 1e18
PHASE_KEY = "training.phase"
"""The change that makes a scenario describe one of its phases. Its value is the phase's name."""


class Phase(Spec):
    """One phase of a training programme. A key that it leaves out keeps the value of the `training` section."""

    name: str = Field(examples=["main"], min_length=1, max_length=80, coerce_numbers_to_str=True)
    """The phase's name, which no other phase may have."""
    tokens: Annotated[Amount, Field(ge=1, le=MAX_TOKENS)] = Field(examples=["500B"])
    """The tokens to train on in this phase."""
    seq_len: Size | None = None
    """The tokens in one sequence."""
    global_batch: Size | None = None
    """The sequences in one step."""
    document_len: Size | None = None
    """The mean length of the packed documents."""
    precision: Annotated[Precision, choice(Precision)] | None = None
    """The number format of the linear layers' matmuls."""
    optimizer: Annotated[str, OneOf(OPTIMIZERS.keys)] | None = None
    """The optimizer."""

    @model_validator(mode="before")
    @classmethod
    def _has_tokens(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and "name" in data and data.get("tokens") in (None, 0, "0", ""):
            remedy = "give it some, such as tokens: 500B, or remove the phase"
            raise InputError(Problem(f"the phase {str(data['name'])[:80]!r} has no tokens", remedy, "tokens"))
        return data


class Training(Spec):
    """The work of one training step, and the phases of the whole run."""

    seq_len: Size = Field(examples=[4096])
    """The tokens in one sequence."""
    global_batch: Size = Field(examples=[1024])
    """The sequences in one step, over all data-parallel replicas."""
    document_len: Size | None = None
    """The mean length of the documents that are packed into a sequence, if attention stays inside each. Left out,
    a sequence is one document."""
    precision: Annotated[Precision, choice(Precision)] = "bf16"
    """The number format of the linear layers' matmuls. The chip must have it."""
    optimizer: Annotated[str, OneOf(OPTIMIZERS.keys)] = "adam"
    """The optimizer, which decides the state kept for each parameter and the cost of the update."""
    phases: tuple[Phase, ...] = ()
    """The phases of the whole run, in order. Each has a name, its tokens, and the keys above in which it differs."""

    @field_validator("phases", mode="before")
    @classmethod
    def _is_a_list(cls, phases: object) -> object:
        if not isinstance(phases, list | tuple | None):
            raise InputError(Problem("must be a list", "write it like [{name: main, tokens: 10T}]"))
        if len(phases or ()) > MAX_PHASES:
            raise InputError(Problem(f"is over the limit of {MAX_PHASES} phases", "merge phases that are alike"))
        return phases or ()

    @field_validator("phases")
    @classmethod
    def _names_differ(cls, phases: tuple[Phase, ...]) -> tuple[Phase, ...]:
        names = [phase.name for phase in phases]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(Problem(f"two phases are named {repeated!r}", "give each its own name"))
        return phases

    def in_phase(self, name: object) -> dict[str, Any]:
        """Return the keys of a `training` section that describes only the named phase."""
        phases = {phase.name: phase for phase in self.phases}
        if not phases:
            raise InputError(Problem("the scenario has no phases", "list them under training.phases", PHASE_KEY))
        if (phase := phases.get(str(name))) is None:
            raise InputError(Problem(f"no phase is named {str(name)[:80]!r}", suggest(name, phases), PHASE_KEY))
        own = self.model_dump(exclude={"phases"}, exclude_unset=True)
        return own | phase.model_dump(exclude={"name", "tokens"}, exclude_none=True)

    @property
    def tokens_per_step(self) -> int:
        """The tokens in the global batch."""
        return self.seq_len * self.global_batch

    @property
    def eight_bit(self) -> bool:
        """Whether the linear layers' matmuls are in an 8-bit format."""
        return self.precision in ("fp8", "mxfp8")
