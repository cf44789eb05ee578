"""A complete plan as launch flags: the part that Megatron and MindSpeed-LLM spell alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pangusim.formats.launch.read_flags import SIZE_FLAGS
from pangusim.formats.launch.read_layout_flags import LAYOUT, PER_CHUNK
from pangusim.formats.launch.write_model_flags import Arguments, ModelWriter, PaddedLayers
from pangusim.spec.frameworks.core import packs_documents, uses_muon
from pangusim.spec.frameworks.framework import common_recompute_layers
from pangusim.spec.layout import format_layout, parse_layout
from pangusim.spec.scenario import Scenario


class FlagWriter(ABC):
    """Writes a scenario's flags. Its plan must have a layout and pass the framework's rules."""

    model_writer: ClassVar[type[ModelWriter]] = ModelWriter
    forced_balance_flag: ClassVar[str]
    """The switch that forces the router to load all experts equally."""
    bf16_gradients_flag: ClassVar[str]
    """The switch that keeps gradients in BF16."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.model, self.plan, self.software = scenario.model, scenario.plan, scenario.software
        self.stages = parse_layout(self.plan.layout or "")
        self.counts = [stage.count("t") for stage in self.stages]
        layers = common_recompute_layers(scenario)
        self.recomputed = () if layers == 0 else self.plan.recomputed
        self.recomputed_later = () if layers == "all" else self.plan.recompute_rest
        self.recompute_count = layers if isinstance(layers, int) else None
        self.ep_overlap = "ep" in self.plan.effective_overlap
        self.moe_overlap = "moe" in self.plan.effective_overlap and not self.ep_overlap
        self.tp_overlap = "tp" in self.plan.overlap and self.plan.tp > 1
        self.model_flags = self.model_writer(scenario, self.padded_layers())

    def groups(self) -> dict[str, list[list[str]]]:
        """Under a title for each topic, each flag followed by its values."""
        model = self.model_flags
        topics = {
            "MODEL": model.model_flags(),
            "MOE": model.expert_flags() | self.experts() if self.model.is_moe else {},
            "TRAINING": self.training() | (self.documents() if packs_documents(self.scenario) else {}),
            "PARALLEL": self.parallel() | self.pipeline() | self.context(),
            "MEMORY": self.recompute() | self.optimizer(),
            "SPEED": self.overlap() | self.kernels(),
        }
        return {
            title: [_words(flag, value) for flag, value in flags.items() if value is not None and value is not False]
            for title, flags in topics.items()
        }

    def program(self) -> str:
        """The Python file that takes these flags."""
        return "pretrain_gpt.py"

    def padded_layers(self) -> PaddedLayers:
        """The layers that the framework is told to build, with any no-op layers."""
        return self.model.layers

    def training(self) -> Arguments:
        """The sequence length, batch sizes and precision."""
        training = self.scenario.training
        return {
            "seq-length": training.seq_len,
            "micro-batch-size": self.plan.micro_batch,
            "global-batch-size": training.global_batch,
            "fp16" if training.precision == "fp16" else "bf16": True,
            "fp8-format": training.eight_bit and "e4m3",
            # The default recipe, delayed, excludes recomputing moe_act and layernorm.
            "fp8-recipe": {"fp8": "tensorwise", "mxfp8": "mxfp8"}.get(training.precision),
        }

    def parallel(self) -> Arguments:
        """The tensor, pipeline and context parallel sizes."""
        sizes: Arguments = {flag: getattr(self.plan, key) for key, flag in SIZE_FLAGS.items()}
        return sizes | {"sequence-parallel": self.plan.sequence_parallel}

    def pipeline(self) -> Arguments:
        """How the layers are divided among the pipeline stages."""
        if "m" not in "".join(self.stages[:-1]) and len(set(self.counts)) == 1:
            return {PER_CHUNK: self.plan.vpp > 1 and self.counts[0]}
        return {LAYOUT: format_layout(self.stages)}

    def experts(self) -> Arguments:
        """How the experts are sharded, and how tokens reach them."""
        routing = self.scenario.routing
        return {
            "expert-model-parallel-size": self.plan.ep,
            "expert-tensor-parallel-size": self.plan.etp,
            "moe-token-dispatcher-type": self.plan.dispatcher,
            "moe-grouped-gemm": self.software.grouped_gemm,
            "moe-permute-fusion": self.software.fused_permute,
            "moe-expert-capacity-factor": routing.capacity_factor,
            "moe-pad-expert-input-to-capacity": routing.capacity_factor is not None,
            self.forced_balance_flag: routing.skew == "none",
        }

    def checkpointing(self, modules: Sequence[str]) -> Arguments:
        """Megatron's activation checkpointing: of whole layers, or of the recomputed targets among `modules`."""
        if "full" in self.recomputed:
            return {
                "recompute-granularity": "full",
                "recompute-method": "block" if self.recompute_count else "uniform",
                "recompute-num-layers": self.recompute_count or 1,
            }
        named = tuple(module for module in self.recomputed if module in modules)
        return {"recompute-granularity": "selective", "recompute-modules": named} if named else {}

    def optimizer(self) -> Arguments:
        """How the optimizer is sharded, and the precision of its state and of the gradients."""
        fp16, narrow = self.scenario.training.precision == "fp16", self.software.grad_bytes == 2
        return {
            "optimizer": uses_muon(self.scenario) and "muon",
            "use-distributed-optimizer": self.plan.zero > 0,
            "accumulate-allreduce-grads-in-fp32": fp16 and not narrow,
            self.bf16_gradients_flag: narrow and not fp16,
        }

    def overlaps_dp(self) -> bool:
        """Whether data-parallel traffic is to overlap with compute."""
        return "dp" in self.plan.overlap

    def overlap(self) -> Arguments:
        """Which traffic overlaps with compute."""
        return {
            "overlap-grad-reduce": self.overlaps_dp(),
            "overlap-param-gather": self.overlaps_dp() and self.plan.zero > 0,
            "no-overlap-p2p-communication": len(self.stages) > self.plan.pp and "pp" not in self.plan.overlap,
        }

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The environment variables that these flags need."""

    @abstractmethod
    def documents(self) -> Arguments:
        """How attention is kept inside each of the documents that are packed into a sequence."""

    @abstractmethod
    def context(self) -> Arguments:
        """How context parallelism is done: a ring, Ulysses or both."""

    @abstractmethod
    def recompute(self) -> Arguments:
        """Recomputation and swapping of activations."""

    @abstractmethod
    def kernels(self) -> Arguments:
        """Fused kernels and graph capture."""


def _words(flag: str, value: object) -> list[str]:
    values = () if value is True else value if isinstance(value, tuple) else (value,)
    return [f"--{flag}", *map(str, values)]
