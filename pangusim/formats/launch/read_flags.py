"""The job, plan and software settings that Megatron or MindSpeed-LLM takes from its flags."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.read_layout_flags import read_layout, read_vpp
from pangusim.formats.launch.read_model_flags import read_model_flags

# Scenario value: flag. Export writes the same flags.
SIZE_FLAGS = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
}
MEGATRON_MODULES = ("core_attn", "mla_up_proj", "layernorm", "mlp", "moe", "moe_act", "shared_experts")
MINDSPEED_MODULES = {
    "moe_act": "recompute-activation-function",
    "layernorm": "recompute-norm",
    "mla_up_proj": "recompute-mla-up-proj",
}
MINDSPEED_SWAPS = {
    "attention": "swap-attention",
    "probs": "moe-unperm2-mem-optim-swap",
    "optimizer": "swap-optimizer",
}
OFFLOAD_MODULES = {"attention": ("qkv_linear", "core_attn", "attn_proj"), "expert_input": ("expert_fc1",)}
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
_APPROXIMATIONS = {
    "mla-zero-memory": "is taken as recomputing mla_up_proj",
    "virtual-optimizer": "is taken as swapping the whole optimizer",
    "use-precision-aware-optimizer": "also halves the master weights, which the estimate keeps in fp32",
    "reset-attention-mask": "makes attention cheaper on packed documents; whole sequences are costed",
    "spec": "names layer code that is not read: the model comes from the other flags",
    "balanced-moe-experts": "is taken as dynamic placement with replicas of hot experts",
}


class FlagReader(ABC):
    """Puts what a command's flags say into a draft scenario.

    It knows the spellings of every flag set, since real scripts mix them. A subclass gives its framework's defaults.
    Most methods return the value of the scenario key that they are named after, or raise `Unknown`.
    """

    ring_always_overlaps: ClassVar[bool]
    """Whether ring attention overlaps its traffic without a flag that asks for it."""

    def __init__(self, flags: Flags, draft: Draft) -> None:
        self.flags = flags
        self.draft = draft

    def read(self) -> list[str]:
        """Fill the draft, whose `cluster.devices` is already set. Returns the flags that were not understood."""
        read_model_flags(self.flags, self.draft)
        self.read_plan()
        self.read_training()
        self.read_routing()
        self.read_software()
        for note, applies in self.approximations().items():
            with contextlib.suppress(Unknown):
                if applies():
                    self.draft.note(note)
        return self.flags.unread(moe="num-experts" in self.flags.flags)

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
        put("plan.sequence_parallel", lambda: flags.on("sequence-parallel"))
        put("plan.zero", self.zero)
        self.put_for_experts("plan.dispatcher", self.dispatcher, "alltoall")
        put("plan.recompute", lambda: self.recompute()[0])
        put("plan.recompute_layers", lambda: self.recompute()[1] if draft.get("plan.recompute") else "all")
        put("plan.swap", self.swap)
        put("plan.overlap", self.overlap)
        moves = partial(flags.on, "enable-expert-placement", "balanced-moe-experts")
        self.put_for_experts("plan.placement", lambda: "dynamic" if moves() else "static", "static")

    def ulysses(self) -> int:
        """How many of the context-parallel ranks use Ulysses."""
        flags, cp = self.flags, self.draft.size("plan.cp")
        name = "context-parallel-algo" if flags.on("context-parallel-algo") else "cp-comm-type"
        style = flags.choice(name, _CP_STYLES, "p2p")
        levels, degree = (
            flags.integers("hierarchical-context-parallel-sizes"),
            flags.count("ulysses-degree-in-cp"),
        )
        if cp == 1 or style != "both":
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

    def modules(self) -> dict[str, int | None]:
        """Each recomputed module, with how many layers of a chunk recompute it. None means every layer."""
        flags = self.flags
        named, found = flags.words("recompute-modules") or ["core_attn"], dict[str, int | None]()
        if flags.text("recompute-granularity").lower() == "selective" or flags.on("recompute-activations"):
            found = {name: None for name in named if name in MEGATRON_MODULES}
            self.draft.not_understood += [f"--recompute-modules {n}" for n in named if n not in found]
        for module, flag in MINDSPEED_MODULES.items():
            if flags.on(flag):
                found[module] = flags.count(f"{flag}-num-layers")
        level = flags.choice("moe-zero-memory", {"disable": "", "level0": "0", "level1": "1"}, "disable")
        if level == "1":
            self.draft.note("--moe-zero-memory level1 is taken as level0, which frees less memory")
        implied = {
            "permute": level,
            "moe_act": level,
            "moe": flags.on("moe-layer-recompute"),
            "mla_up_proj": flags.on("mla-zero-memory"),
        }
        found |= {module: None for module, on in implied.items() if on}
        if flags.on("swap-attention") and (count := flags.count("recompute-num-layers")):
            kinds = {layer.feed_forward for layer in self.draft.model().layers}
            found |= {module: count for kind, module in (("dense", "mlp"), ("moe", "moe")) if kind in kinds}
        return found

    def recompute(self) -> tuple[str | list[str], str | int]:
        """The values of `plan.recompute` and `plan.recompute_layers`."""
        flags, modules = self.flags, self.modules()
        count, block = flags.count("recompute-num-layers"), flags.text("recompute-method").lower() == "block"
        if flags.text("recompute-granularity").lower() == "full" and not (block and count == 0):
            if modules and block:
                self.draft.note(f"recomputing {' and '.join(modules)} beside whole layers is left out")
            return "full", self.per_chunk(count if block else None)
        modules = {module: layers for module, layers in modules.items() if layers != 0}
        if len(counts := set(modules.values())) > 1:
            self.draft.note("modules are recomputed in different numbers of layers; the largest is taken for all")
        return list(modules), self.per_chunk(None if None in counts else max(filter(None, counts), default=None))

    def per_chunk(self, layers: int | None) -> str | int:
        """A flag's count of recomputed layers as `plan.recompute_layers`, which counts them in one chunk."""
        per_rank = self.flags.on("enable-recompute-layers-per-pp-rank")
        if layers is None or not per_rank:
            return "all" if layers is None else layers
        chunks = 2 if self.draft.get("plan.schedule") == "dualpipe_v" else self.draft.size("plan.vpp")
        if layers % chunks:
            self.draft.note(f"{layers} recomputed layers a rank are rounded up to fill its {chunks} chunks alike")
        return -(-layers // chunks)

    def swap(self) -> list[str]:
        """What is swapped to host memory."""
        flags, named = self.flags, self.flags.words("offload-modules")
        found = [option for option, flag in MINDSPEED_SWAPS.items() if flags.on(flag)]
        if flags.on("fine-grained-activation-offloading"):
            found += [option for option, modules in OFFLOAD_MODULES.items() if set(modules) & set(named)]
            known = [module for modules in OFFLOAD_MODULES.values() for module in modules]
            self.draft.not_understood += [f"--offload-modules {name}" for name in named if name not in known]
        if flags.on("optimizer-cpu-offload", "virtual-optimizer"):
            found.append("optimizer")
        return found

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
        }
        if not flags.on("overlap-param-gather") and hidden["dp"] and size("plan.zero", 0):
            self.draft.note("without --overlap-param-gather only gradients overlap; the estimate hides both")
        if hidden["ep"] and size("plan.pp") > 1 and not chunked:
            self.draft.note("forward-backward overlap has no effect without virtual stages, and is left out")
            hidden["ep"] = False
        return [name for name, on in hidden.items() if on]

    def read_training(self) -> None:
        """Set the `training` keys."""
        flags, draft = self.flags, self.draft
        draft.put("training.seq_len", lambda: flags.size("seq-length"))
        draft.put(
            "training.global_batch",
            lambda: flags.count("global-batch-size", 1) or draft.size("plan.micro_batch") * draft.data_parallel(),
        )
        draft.put("training.precision", self.precision)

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
        put("software.reuse_fp32_param", lambda: flags.on("reuse-fp32-param"))

    def host(self) -> str:
        """How kernels are launched: `eager`, `tuned` (graphs of parts of a layer) or `graph`."""
        flags = self.flags
        scope, graphs = flags.words("cuda-graph-scope"), flags.text("cuda-graph-impl", "none")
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
        flags, get = self.flags, self.draft.get
        dropouts = ("attention-dropout", "hidden-dropout")
        return {f"--{flag} {text}": partial(flags.on, flag) for flag, text in _APPROXIMATIONS.items()} | {
            "dropout is on (0.1 unless set): the memory of its masks is not counted": lambda: [
                name for name in dropouts if flags.number(name) != 0
            ],
            "without --dualpipev-dw-detach the bubble is larger than estimated": lambda: (
                not flags.on("dualpipev-dw-detach") and get("plan.schedule") == "dualpipe_v"
            ),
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
