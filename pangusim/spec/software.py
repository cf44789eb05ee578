"""The `software` section of a scenario."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from pangusim.io.units import parse_size
from pangusim.spec.fields import OneOf, Spec, choice
from pangusim.spec.frameworks import AUTO_FRAMEWORK, FRAMEWORKS

HostMode = Literal["eager", "tuned", "graph"]
StateBytes = Annotated[Literal[2, 4], BeforeValidator(parse_size)]


class Software(Spec):
    """The training framework, and its switches that change time or memory."""

    framework: Annotated[str, OneOf(lambda: [AUTO_FRAMEWORK, *FRAMEWORKS])] = AUTO_FRAMEWORK
    """The framework whose rules the plan must also meet. With `auto`, a plan that is searched keeps to the hardware's
    own framework, and a plan that is given is estimated as it is. With `any`, no framework's rules apply."""
    host: Annotated[HostMode, choice(HostMode)] = "eager"
    """How the host launches kernels: one by one (eager), queued and with few synchronisations (tuned), or as one
    captured step (graph)."""
    vendor_kernels: bool | None = None
    """Layers use the chip vendor's library, such as Transformer Engine, and not plain PyTorch modules. If it is left
    out, it is on except for a dense model under ZeRO 3, which is nearly always a PyTorch FSDP job."""
    flash_attention: bool = True
    """Attention is one fused kernel. Otherwise the score matrix goes through memory and is saved."""
    grouped_gemm: bool = True
    """A rank's experts run as one grouped GEMM. Otherwise each expert is its own kernel."""
    fused_permute: bool = True
    """Tokens are sorted by expert in one fused kernel. Otherwise separate index kernels do it."""
    fused_vector: bool | None = None
    """A compiler fuses the casts, copies and small elementwise kernels between the large operators. If it is left out,
    it is on unless the host is eager, because compiling a step is what usually relieves the host."""
    grad_bytes: StateBytes = 4
    """The bytes of each gradient value, as it is stored and sent."""
    moment_bytes: StateBytes = 4
    """The bytes of each value in the optimizer's moments."""
    master_bytes: Annotated[Literal[0, 2, 4], BeforeValidator(parse_size)] = 4
    """The bytes of each master weight that the optimizer keeps beside the 16-bit weight."""
    reuse_fp32_param: bool = False
    """The BF16 weight is the upper half of the FP32 master weight, which saves 2 bytes a parameter."""
    split_cool_down: bool = True
    """A DualPipe schedule defers weight gradients in its cool-down, which shortens the bubble and holds more memory.
    MindSpeed does so only with --dualpipev-dw-detach."""
    narrow_activations: bool = False
    """In 8-bit training, the input of each MLP's activation function is saved in 8 bits and attention's output in 12,
    as DeepSeek-V3 did."""

    @property
    def fuses_vector_work(self) -> bool:
        """`fused_vector`, or what it is taken to be when it is left out."""
        return self.host != "eager" if self.fused_vector is None else self.fused_vector
