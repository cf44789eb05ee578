"""The job, plan and software settings that Megatron or MindSpeed-LLM takes from its flags."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flag_effects import note_effects
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.read_layout_flags import read_layout, read_vpp
from pangusim.formats.launch.read_memory_flags import read_memory_flags
from pangusim.formats.launch.read_model_flags import read_model_flags
from pangusim.formats.launch.read_task_flags import note_other_tasks
from pangusim.formats.launch.read_training_keys import read_training_keys

# Scenario value: flag. Export writes the same flags.
SIZE_FLAGS = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
}
SHARDING = ("no_shard", "optim", "optim_grads", "optim_grads_params")

_DISPATCHERS = {
    "allgather": "allgather",
    "alltoall": "alltoall",
    "alltoall_seq": "alltoall",
    "flex": "deepep",
}
_CP_STYLES = {
    name: style
    for style, names in {
        "ring": "p2p all_gather allgather megatron_cp_algo kvallgather_cp_algo adaptive_cp_algo",
        "ulysses": "a2a ulysses_cp_algo",
        "both": "a2a+p2p hybrid_cp_algo hybrid_adaptive_cp_algo",
    }.items()
    for name in names.split()
}
_ULYSSES_SIZES = ("hierarchical-context-parallel-sizes", "ulysses-degree-in-cp")
_OPTIMIZERS = {"adam": "adam", "muon": "muon", "dist_muon": "muon", "adaptive_muon": "muon"}
_MOE_OVERLAPS = (
    "moe-alltoall-overlap-comm",
    "moe-allgather-overlap-comm",
    "overlap-dispatch-backward-with-experts-wgrad",
)
_APPROXIMATIONS = {
    "mla-zero-memory": "is taken as recomputing mla_up_proj",
    "virtual-optimizer": "is taken as swapping the whole optimizer",
    "tp-2d": "is taken as ordinary tp with sequence parallelism, which sends more",
    "balanced-moe-experts": "is taken as dynamic placement with replicas of hot experts",
}


class FlagReader(ABC):
    """Puts what a command's flags say into a draft scenario.

    It knows the spellings of every flag set, since real scripts mix them. A subclass gives its framework's defaults.
    Most methods return the value of the scenario key that they are named after, or raise `Unknown`.
    """

    ring_always_overlaps: ClassVar[bool]
    """Whether ring attention overlaps its traffic without a flag that asks for it."""
    router_is_biased: ClassVar[bool]
    """Whether the router has a bias when the other linear layers do."""

    def __init__(self, flags: Flags, draft: Draft) -> None:
        self.flags = flags
        self.draft = draft

    def read(self) -> list[str]:
        """Fill the draft, whose `cluster.devices` is already set. Returns the flags that were not understood."""
        self.read_model()
        self.read_plan()
        self.read_training()
        self.read_routing()
        self.read_software()
        for note, applies in self.approximations().items():
            with contextlib.suppress(Unknown):
                if applies():
                    self.draft.note(note)
        note_other_tasks(self.flags, self.draft)
        return note_effects(self.flags.unread(), self.flags, self.draft)

    def read_model(self) -> None:
        """Set the `model` keys."""
        read_model_flags(self.flags, self.draft, router_is_biased=self.router_is_biased)
        read_training_keys(self.flags, self.draft)

    @abstractmethod
    def fuses_attention_by_default(self) -> bool:
        """Whether the framework uses flash attention when no flag asks for it."""

    def is_moe(self) -> bool:
        """Whether the model has routed experts."""
        return self.draft.size("model.n_routed_experts", 0) > 0

    def put_for_experts(self, key: str, read: Callable[[], object], dense: object = None) -> None:
        """Set the key from `read` if the model has experts, and to `dense` if it has none."""
        self.draft.put(key, lambda: read() if self.is_moe() else dense)

    def read_plan(self) -> None:
        """Set every `plan` key."""
        flags, draft, put = self.flags, self.draft, self.draft.put
        for key, flag in SIZE_FLAGS.items():
            put(f"plan.{key}", partial(flags.size, flag, 1))
        put("plan.ulysses", self.ulysses)
        self.put_for_experts("plan.ep", lambda: self.expert_sizes()[0], 1)
        self.put_for_experts("plan.etp", lambda: self.expert_sizes()[1], 1)
        put("plan.micro_batch", lambda: flags.size("micro-batch-size"))
        schedules = {"none": "1f1b", "dualpipev": "dualpipe_v"}
        put("plan.schedule", lambda: flags.choice("schedules-method", schedules, "none"))
        put("plan.vpp", lambda: read_vpp(flags, draft))
        put("plan.layout", lambda: read_layout(flags, draft))
        put("plan.sequence_parallel", lambda: flags.on("sequence-parallel", "tp-2d"))
        put("plan.zero", self.zero)
        self.put_for_experts("plan.dispatcher", self.dispatcher, "alltoall")
        read_memory_flags(flags, draft)
        put("plan.overlap", self.overlap)
        moves = partial(flags.on, "enable-expert-placement", "balanced-moe-experts")
        self.put_for_experts("plan.placement", lambda: "dynamic" if moves() else "static", "static")

    def ulysses(self) -> int:
        """How many of the context-parallel ranks use Ulysses."""
        flags, cp = self.flags, self.draft.size("plan.cp")
        if cp == 1:
            flags.unchecked("context-parallel-algo", "cp-comm-type", *_ULYSSES_SIZES)
            return 1
        name = "context-parallel-algo" if flags.on("context-parallel-algo") else "cp-comm-type"
        style = flags.choice(name, _CP_STYLES, "p2p")
        levels, degree = flags.integers(_ULYSSES_SIZES[0]), flags.count(_ULYSSES_SIZES[1])
        if style != "both":
            return cp if style == "ulysses" else 1
        if not (levels or degree):
            raise flags.fault(name, "mixes a ring with Ulysses, and does not say how")
        return degree or levels[0]

    def expert_sizes(self) -> tuple[int, int]:
        """The expert-parallel and expert-tensor-parallel sizes."""
        flags, tp = self.flags, self.draft.size("plan.tp")
        ep, etp = flags.size("expert-model-parallel-size", 1), flags.size("expert-tensor-parallel-size", tp)
        if flags.on("moe-tp-extend-ep"):  # the TP group splits the experts' number, not their weights
            return tp * ep, 1
        return (1, tp * ep) if flags.on("moe-extended-tp") else (ep, etp)

    def zero(self) -> int:
        """The ZeRO stage."""
        distributed = self.flags.on("use-distributed-optimizer")
        levels = {name: str(level) for level, name in enumerate(SHARDING)}
        sharding = int(self.flags.choice("data-parallel-sharding-strategy", levels, SHARDING[3]))
        if self.flags.on("use-megatron-fsdp"):
            return sharding
        return 3 if self.flags.on("use-torch-fsdp2") else int(distributed)

    def dispatcher(self) -> str:
        """How tokens reach their experts."""
        usual = self.flags.choice("moe-token-dispatcher-type", _DISPATCHERS, "allgather")
        return "hierarchical" if self.flags.on("moe-hierarchical-alltoallv") else usual

    def overlap(self) -> list[str]:
        """The parallel dimensions whose traffic overlaps with compute."""
        flags, size = self.flags, self.draft.size
        chunked = size("plan.vpp") > 1 or self.draft.get("plan.schedule") == "dualpipe_v"
        ring = size("plan.cp") > size("plan.ulysses")
        hidden = {
            "tp": flags.on("tp-comm-overlap", "use-ascend-mc2", "use-ascend-coc") and size("plan.tp") > 1,
            "cp": (flags.on("use-cp-send-recv-overlap") or (ring and self.ring_always_overlaps))
            and size("plan.cp") > 1,
            "dp": flags.on("overlap-grad-reduce"),
            "pp": not flags.on("no-overlap-p2p-communication") and chunked,
            "ep": flags.on("overlap-moe-expert-parallel-comm", "moe-fb-overlap") and size("plan.ep") > 1,
            "moe": flags.on(*_MOE_OVERLAPS, "moe-shared-expert-overlap") and size("plan.ep") > 1,
        }
        if hidden["moe"] and not hidden["ep"] and not flags.on(*_MOE_OVERLAPS):
            self.draft.note(
                "--moe-shared-expert-overlap is taken as moe overlap, which also hides traffic behind the experts' "
                "weight gradients"
            )
        if not flags.on("overlap-param-gather") and hidden["dp"] and size("plan.zero", 0) == 1:
            self.draft.note("without --overlap-param-gather only gradients overlap; the estimate hides both")
        if hidden["ep"] and size("plan.pp") > 1 and not chunked:
            self.draft.note("forward-backward overlap has no effect without virtual stages, and is left out")
            hidden["ep"] = False
        return [name for name, on in hidden.items() if on]

    def read_training(self) -> None:
        """Set the `training` keys."""
        flags, draft = self.flags, self.draft
        draft.put("training.seq_len", lambda: flags.size("seq-length"))
        draft.put("training.global_batch", self.global_batch)
        draft.put("training.precision", self.precision)
        draft.put("training.optimizer", self.optimizer)
        draft.put("training.document_len", self.document_len)

    def global_batch(self) -> int:
        """The sequences in a step. A batch that grows is taken at its final size."""
        flags, draft = self.flags, self.draft
        if steps := flags.words("step-batch-size-schedule"):
            flags.unchecked("global-batch-size")
            if not (found := re.fullmatch(r".+:([1-9]\d{0,7})", steps[-1], re.ASCII)):
                raise flags.fault("step-batch-size-schedule", "does not end like 400B:1152")
            return int(found[1])
        return flags.count("global-batch-size", 1) or draft.size("plan.micro_batch") * draft.data_parallel()

    def optimizer(self) -> str | None:
        """The optimizer, or None for the default."""
        name = self.flags.text("optimizer", "adam").lower()
        if name not in _OPTIMIZERS:
            self.draft.note(f"--optimizer {name[:40]} is costed as Adam, whose state may be larger")
        return None if name == "adam" else _OPTIMIZERS.get(name)

    def document_len(self) -> int | None:
        """The length of the packed documents, which only MindSpeed's --fix-sub-seq-length states."""
        flags, length = self.flags, self.flags.count("fix-sub-seq-length", least=-1) or 0
        masks = flags.unchecked("reset-attention-mask", "dataloader-inter-document-masking", "neat-pack", "sft")
        if masks and 0 < length <= self.draft.size("training.seq_len"):
            return length
        if masks:
            self.note_packed_documents(f"--{next(iter(masks))}")
        return None

    def note_packed_documents(self, flag: str) -> None:
        """Say that the documents' length is missing, unless the user gave it."""
        if "training.document_len" not in self.draft.changes:
            self.draft.note(
                f"{flag} keeps attention inside packed documents, and whole sequences are costed; "
                "`changes=training.document_len=N` gives their mean length"
            )

    def precision(self) -> str:
        """The precision of the matmuls."""
        flags = self.flags
        bf16, fp16, recipe = flags.on("bf16"), flags.on("fp16"), flags.text("fp8-recipe")
        if flags.on("fp8-format"):
            return "mxfp8" if recipe == "mxfp8" else "fp8"
        if not (bf16 or fp16 or self.draft.get("training.precision")):
            self.draft.note("without --bf16 or --fp16 the run is in fp32, which is not modelled: bf16 is taken")
        return "fp16" if fp16 else "bf16"

    def read_routing(self) -> None:
        """Set the `routing` keys."""
        flags, put = self.flags, self.put_for_experts
        put("routing.skew", lambda: "none" if flags.on("moe-router-force-load-balancing") else None)
        put("routing.capacity_factor", self.capacity_factor)
        put(
            "routing.rebalance.interval_steps",
            lambda: self.when_dynamic(flags.count("expert-placement-freq")),
        )
        put("routing.rebalance.threshold", lambda: self.when_dynamic(self.threshold()))
        put(
            "routing.rebalance.spare_slots",
            lambda: flags.size("balanced-moe-hot-expert-num", 3) if flags.on("balanced-moe-experts") else None,
        )

    def when_dynamic(self, value: object) -> object:
        """`value` if experts are placed dynamically, and otherwise None."""
        return value if self.draft.get("plan.placement") == "dynamic" else None

    def threshold(self) -> float | None:
        """The threshold for moving a layer's experts. Zero moves every layer's."""
        given = self.flags.number("fine-grained-expert-placement-thre")
        return given if self.flags.on("enable-fine-grained-expert-placement") else 0.0

    def capacity_factor(self) -> float | None:
        """The experts' capacity factor, or None if routing is dropless."""
        factor = self.flags.number("moe-expert-capacity-factor")
        if factor is None or factor <= 0:
            return None
        if not self.flags.on("moe-pad-expert-input-to-capacity"):
            self.draft.note("experts are cut to their capacity but not padded; the estimate pads them too")
        return factor

    def read_software(self) -> None:
        """Set the `software` keys."""
        flags, put = self.flags, self.draft.put
        put("software.host", self.host)
        put("software.flash_attention", self.flash_attention)
        self.put_for_experts("software.grouped_gemm", lambda: flags.on("moe-grouped-gemm"))
        fusions = ("moe-permute-fusion", "use-fused-moe-token-permute-and-unpermute")
        self.put_for_experts("software.fused_permute", lambda: flags.on(*fusions))
        put("software.grad_bytes", self.grad_bytes)
        put("software.moment_bytes", self.moment_bytes)
        put("software.reuse_fp32_param", lambda: flags.on("reuse-fp32-param") or self.stores_remainders())
        put("software.master_bytes", lambda: 2 if self.is_narrow("main-params-dtype") else None)
        put("software.split_cool_down", self.split_cool_down)

    def split_cool_down(self) -> bool | None:
        """Whether DualPipeV defers the weight gradients of its cool-down, or None under another schedule."""
        deferred = self.flags.on("dualpipev-dw-detach")
        return deferred if self.draft.get("plan.schedule") == "dualpipe_v" else None

    def stores_remainders(self) -> bool:
        """Whether the precision-aware optimizer keeps only the low 16 bits of each FP32 master weight."""
        flags = self.flags
        excluded = flags.on("fp16", "fp8-format", "optimizer-cpu-offload") or self.is_narrow("main-params-dtype")
        return flags.on("use-precision-aware-optimizer") and not excluded

    def host(self) -> str:
        """How kernels are launched: `eager`, `tuned` (graphs of parts of a layer) or `graph`."""
        flags = self.flags
        scope, graphs = flags.words("cuda-graph-modules"), flags.text("cuda-graph-impl", "none")
        if graphs == "none" and not flags.on("enable-cuda-graph", "external-cuda-graph"):
            return "eager"
        return "graph" if "full_iteration" in (*scope, graphs) else "tuned"

    def asks_for_flash_attention(self) -> bool:
        """Whether a flag turns flash attention on."""
        return self.flags.on("use-flash-attn", "use-fusion-attn-v2")

    def flash_attention(self) -> bool:
        """Whether attention runs as one fused kernel."""
        backend = self.flags.text("attention-backend", "auto")
        asked, by_default = self.asks_for_flash_attention(), self.fuses_attention_by_default()
        return backend != "unfused" and (asked or by_default)

    def is_narrow(self, flag: str) -> bool:
        """Whether the precision-aware optimizer keeps this state below 32 bits."""
        dtype = self.flags.text(flag, "fp32")
        return self.flags.on("use-precision-aware-optimizer") and not dtype.endswith("32")

    def grad_bytes(self) -> int:
        """The bytes of one accumulated gradient."""
        flags = self.flags
        narrow = flags.on("grad-reduce-in-bf16", "o2-gradient") | self.is_narrow("main-grads-dtype")
        wide = flags.on("accumulate-allreduce-grads-in-fp32") or not flags.on("fp16")
        return 2 if narrow or not wide else 4

    def moment_bytes(self) -> int:
        """The bytes of one Adam moment."""
        narrow = [self.is_narrow(flag) for flag in ("exp-avg-dtype", "exp-avg-sq-dtype")]
        return 2 if self.flags.on("o2-optimizer") or all(narrow) else 4

    def approximations(self) -> dict[str, Callable[[], object]]:
        """Notes on where the estimate differs from the run, each with a test of whether it applies."""
        flags = self.flags
        dropouts = ("attention-dropout", "hidden-dropout")
        return {f"--{flag} {text}": partial(flags.on, flag) for flag, text in _APPROXIMATIONS.items()} | {
            "dropout is on (0.1 unless set): the memory of its masks is not counted": lambda: [
                name for name in dropouts if flags.number(name) != 0
            ],
            "the router is forced into balance, so a timing of this run has no expert imbalance": lambda: flags.on(
                "moe-router-force-load-balancing"
            ),
            "the run pads the vocabulary by over 1%; `changes=model.vocab_size=N` counts that": self.pads_vocabulary,
        }

    def pads_vocabulary(self) -> bool:
        """Whether the framework pads the vocabulary by more than 1%."""
        step = self.flags.size("make-vocab-size-divisible-by", 128) * self.draft.size("plan.tp")
        size = self.draft.size("model.vocab_size")
        return not self.flags.on("padded-vocab-size") and -size % step > 0.01 * size
