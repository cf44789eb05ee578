"""The `software` section of a scenario."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from pangusim.io.units import parse_size
from pangusim.spec.fields import OneOf, Spec, choice
from pangusim.spec.frameworks import ANY_FRAMEWORK, FRAMEWORKS

HostMode = Literal["eager", "tuned", "graph"]
StateBytes = Annotated[Literal[2, 4], BeforeValidator(parse_size)]


class Software(Spec):
    """The training framework, and its switches that change time or memory."""

    framework: Annotated[str, OneOf(FRAMEWORKS.keys)] = ANY_FRAMEWORK
    """The framework whose rules the plan must also meet. With `any`, it need meet no framework's."""
    host: Annotated[HostMode, choice(HostMode)] = "eager"
    """How the host launches kernels: one by one (eager), queued and with few synchronisations (tuned), or as one
    captured step (graph)."""
    flash_attention: bool = True
    """Attention is one fused kernel. Otherwise the score matrix goes through memory and is saved."""
    grouped_gemm: bool = True
    """A rank's experts run as one grouped GEMM. Otherwise each expert is its own kernel."""
    fused_permute: bool = True
    """Tokens are sorted by expert in one fused kernel. Otherwise separate index kernels do it."""
    grad_bytes: StateBytes = 4
    """The bytes of each gradient value, as it is stored and sent."""
    moment_bytes: StateBytes = 4
    """The bytes of each value in the optimizer's moments."""
    reuse_fp32_param: bool = False
    """The BF16 weight is the upper half of the FP32 master weight, which saves 2 bytes a parameter."""
