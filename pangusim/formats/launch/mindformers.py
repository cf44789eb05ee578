"""A MindFormers YAML as a scenario, after mindspore-ai/mindformers 167a50de.

Key names of the older, pre-Hugging-Face schema (`num_heads`, `moe_config`) are recalled.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.layer_patterns import MAX_PADDED_LAYERS, layout_of
from pangusim.io.documents import Document, strict
from pangusim.io.units import parse_size
from pangusim.spec.fields import MAX_DIMENSION
from pangusim.spec.frameworks.mindspeed import MINDSPEED
from pangusim.spec.model import MAX_LAYERS
from pangusim.spec.model_sources import load_model

_MODEL = "model.model_config"
# Scenario key: its other names in the file.
_SHAPE = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "",
    "vocab_size": "padded_vocab_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_heads",
}
_EXPERTS = {
    "n_routed_experts": "num_experts num_moe_experts num_local_experts expert_num",
    "num_experts_per_tok": "moe_router_topk num_experts_chosen",
    "moe_intermediate_size": "moe_ffn_hidden_size",
}
_MLA = {
    "kv_lora_rank": "",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "",
}
_OPTIONAL = {
    "num_key_value_heads": "n_kv_heads num_query_groups",
    "head_dim": "kv_channels",
    "q_lora_rank": "",
    "tie_word_embeddings": "",
    "qk_norm": "qk_layernorm use_qk_norm",
    "qkv_bias": "attention_bias qkv_has_bias add_qkv_bias",
    "sandwich_norm": "",
    "num_nextn_predict_layers": "mtp_num_layers mtp_depth",
}
_OPTIONAL_FOR_EXPERTS = {
    "n_shared_experts": "shared_expert_num",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "first_k_dense_replace": "",
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
}
_CLASS_DEFAULTS = {"deepseek_v3": "deepseek-v3"}  # model_type: the preset with the same shape
_DEEPSEEK_KEYS = ("q_lora_rank", "n_shared_experts", "first_k_dense_replace")
_SIZES = {"tp": "model_parallel", "pp": "pipeline_stage", "cp": "context_parallel", "ep": "expert_parallel"}
_DISPATCHERS = {"alltoall_deredundency": "hierarchical", "alltoall": "alltoall"}
_NOT_MODELLED = (
    "swap_config.swap",
    "recompute_config.select_comm_recompute",
    "recompute_config.select_recompute_exclude",
    "recompute_config.parallel_optimizer_comm_recompute",
    "recompute_config.recompute_slice_activation",
)


class _Reader:
    """Puts a MindFormers document into a draft. Most methods return the scenario key that they are named after."""

    def __init__(self, document: Document, draft: Draft) -> None:
        self.document = document
        self.draft = draft

    def get(self, key: str) -> Any:
        value = self.document.data
        for part in key.split("."):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(part) if isinstance(value, dict) else None
        return None if str(value).lower() == "none" else value

    def fault(self, key: str, cause: str) -> Unknown:
        return Unknown(f"{key} {cause}", self.document.place(tuple(key.split("."))))

    def on(self, key: str) -> bool:
        return str(self.get(key) or "").lower() not in ("", "false", "no", "off")

    def word(self, key: str, default: str = "") -> str:
        return str(self.get(key) or default).lower()

    def size(self, key: str) -> int:
        try:
            if 1 <= (size := parse_size(1 if self.get(key) is None else self.get(key))) <= MAX_DIMENSION:
                return size
        except ValueError:
            pass
        raise self.fault(key, f"is {str(self.get(key))[:40]!r}, not a whole number of 1 or more")

    def table(self, key: str) -> np.ndarray:
        """A number, or a list by rank or by chunk and rank, as an array of shape [chunk, rank]."""
        shape = (self.chunks(), self.draft.size("plan.pp", most=1024))
        try:
            table = np.broadcast_to(np.array(self.get(key) or 0, dtype=np.int32), shape).astype(int)
        except (ValueError, TypeError, OverflowError):
            raise self.fault(key, f"is not a number, {shape[1]} numbers, or {shape[0]} such lists") from None
        return table.clip(-MAX_PADDED_LAYERS, MAX_PADDED_LAYERS)

    def chunks(self) -> int:
        return 2 if self.draft.get("plan.schedule") == "zb_v" else self.draft.size("plan.vpp", most=256)

    def model_value(self, key: str, aliases: str) -> Any:
        places = [f"{section}.{name}" for name in (key, *aliases.split()) for section in (_MODEL, "moe_config")]
        return next((value for value in map(self.get, places) if value is not None), None)

    def base_model(self, kind: str) -> dict[str, Any]:
        """What the file's own keys are laid over: the pretrained config, or the model class's defaults."""
        folder = self.get("pretrained_model_dir")
        source = folder or _CLASS_DEFAULTS.get(kind)
        try:
            base = load_model(str(source), self.document).model_dump(exclude={"name"}) if source else {}
        except InputError:
            self.draft.note("pretrained_model_dir holds no config.json that can be read here")
            return {}
        if base and not folder:
            self.draft.note(f"what the file leaves out of the model takes the {kind} class's defaults")
        return base

    def has_experts(self, experts: object, kind: str) -> bool:
        if experts is not None:
            return experts not in (0, 1)
        return "deepseek" in kind or "moe" in kind or self.size("parallel_config.expert_parallel") > 1

    def read_model(self) -> None:
        kind = self.word(f"{_MODEL}.model_type") or self.word(f"{_MODEL}.type")
        tables = _SHAPE | _EXPERTS | _MLA | _OPTIONAL | _OPTIONAL_FOR_EXPERTS
        own = {key: self.model_value(key, aliases) for key, aliases in tables.items()}
        base, deepseek = self.base_model(kind), "deepseek" in kind
        found = base | {key: value for key, value in own.items() if value is not None}
        mla = deepseek or bool(found.get("kv_lora_rank")) or self.on(f"{_MODEL}.multi_latent_attention")
        moe = self.has_experts(found.get("n_routed_experts"), kind)
        found.setdefault("qk_norm", kind.startswith("qwen3"))
        if moe and not self.get(f"{_MODEL}.model_type") and not deepseek:  # the older schema has one width
            found.setdefault("moe_intermediate_size", found.get("intermediate_size"))
        unused = ["qk_norm", "num_key_value_heads"] if mla else []
        if not moe:
            unused += [*_EXPERTS, *_OPTIONAL_FOR_EXPERTS]
        required = [*_SHAPE, *(_EXPERTS if moe else ()), *(_MLA if mla else ())]
        required += _DEEPSEEK_KEYS if deepseek and not base else ()

        def value(key: str) -> Any:
            if key in required and found.get(key) is None:
                raise Unknown(f"{key} is left to the model's own config (`changes=model=PATH` gives all of it)")
            return None if key in unused else found.get(key)

        for key in dict.fromkeys([*required, *found]):
            self.draft.put(f"model.{key}", partial(value, key))

    def layout(self) -> str:
        layers = self.draft.size("model.num_hidden_layers", most=MAX_LAYERS)
        mtp = self.draft.size("model.num_nextn_predict_layers", 0, most=16)
        if self.draft.size("plan.pp") == 1:
            return layout_of([layers], mtp)
        offsets = self.table(f"{_MODEL}.offset")
        if self.draft.get("plan.schedule") == "zb_v":  # the second chunk runs back through the ranks
            offsets = np.stack([offsets[0], offsets[1, ::-1]])
        for counted_mtp in (0, mtp):  # the older schema counts MTP among the layers
            counts = (offsets + (layers + counted_mtp) // offsets.size).ravel().tolist()
            if sum(counts) == layers + counted_mtp:
                return layout_of([*counts[:-1], counts[-1] - counted_mtp], mtp)
        raise self.fault(f"{_MODEL}.offset", f"must add up to {layers % offsets.size} for {layers} layers")

    def ulysses(self) -> int:
        algorithm = self.word("parallel_config.context_parallel_algo")
        if algorithm == "hybrid_cp":
            return self.size("parallel_config.ulysses_degree_in_cp")
        return self.draft.size("plan.cp") if algorithm == "ulysses_cp" else 1

    def schedule(self) -> str:
        named = self.word("parallel.pipeline_config.pipeline_scheduler", "1f1b")
        known = {"1f1b": "1f1b", "gpipe": "gpipe", "zero_bubble_v": "zb_v"}
        if named not in known:
            self.draft.note(f"the pipeline scheduler {named[:40]} is taken as 1f1b")
        return known.get(named, "1f1b") if self.draft.size("plan.pp") > 1 else "1f1b"

    def vpp(self) -> int:
        usable = self.draft.size("plan.pp") > 1 and self.draft.get("plan.schedule") == "1f1b"
        interleaved = usable and self.on("parallel.pipeline_config.pipeline_interleave")
        return self.size(f"{_MODEL}.pp_interleave_num") if interleaved else 1

    def zero(self) -> int:
        if not self.on("parallel.enable_parallel_optimizer"):
            return 0
        self.draft.note("the parallel optimizer is taken to keep whole weights, though MindFormers may shard them")
        return 1 + self.on("parallel.parallel_optimizer_config.gradient_accumulation_shard")

    def dispatcher(self) -> str:
        named = self.word(f"{_MODEL}.moe_token_dispatcher_type", "alltoall")
        if named not in _DISPATCHERS:
            self.draft.not_understood.append(f"moe_token_dispatcher_type: {named[:40]}")
        return _DISPATCHERS.get(named, "alltoall")

    def recompute(self) -> str | list[str]:
        if self.on("recompute_config.recompute"):
            return "full"
        if not self.on("recompute_config.select_recompute"):
            return "none"
        if isinstance(self.get("recompute_config.select_recompute"), dict | list):
            self.draft.note("select_recompute is taken as recomputing the MLP's activation in every layer")
        return ["moe_act"]

    def recompute_layers(self) -> str | list[int]:
        key = "recompute_config.recompute"
        given = self.get(key)
        if not (isinstance(given, list) and given):
            return "all"
        if self.on("swap_config.swap"):
            raise self.fault(key, "lists single layers when swapping is on, which a plan cannot")
        table = self.table(key)
        per_rank = table.sum(axis=0) if isinstance(given[0], list) else table[0]
        if len(table) > 1:
            self.draft.note("a rank's recomputed layers are spread evenly over its chunks, rounding up")
        return [-(-count // len(table)) for count in per_rank.tolist()]

    def read_plan(self) -> None:
        put = self.draft.put
        for key, name in _SIZES.items():
            put(f"plan.{key}", partial(self.size, f"parallel_config.{name}"))
        put("plan.etp", lambda: 1)
        put("plan.ulysses", self.ulysses)
        put(
            "plan.micro_batch",
            lambda: self.size("runner_config.batch_size") * self.size("micro_batch_interleave_num"),
        )
        put("plan.schedule", self.schedule)
        put("plan.vpp", self.vpp)
        put("plan.layout", self.layout)
        put("plan.sequence_parallel", lambda: self.on("parallel_config.use_seq_parallel"))
        put("plan.zero", self.zero)
        put("plan.dispatcher", self.dispatcher)
        put("plan.recompute", self.recompute)
        put("plan.recompute_layers", self.recompute_layers)
        put("plan.swap", lambda: ["optimizer"] if self.on("optimizer.swap") else [])
        put("plan.overlap", lambda: ["tp"] if self.size("micro_batch_interleave_num") > 1 else [])
        put("plan.placement", lambda: "static")

    def devices(self) -> int:
        split = self.draft.size("plan.tp") * self.draft.size("plan.cp") * self.draft.size("plan.pp")
        return split * self.size("parallel_config.data_parallel")

    def global_batch(self) -> int:
        pipelined = self.size("parallel_config.pipeline_stage") > 1
        key = "parallel_config.micro_batch_num" if pipelined else "runner_config.gradient_accumulation_steps"
        return self.draft.size("plan.micro_batch") * self.draft.data_parallel() * self.size(key)

    def seq_len(self) -> int:
        in_dataset = [p for p in self.document.lines if p[:1] == ("train_dataset",) and p[-1] == "seq_length"]
        for key in (f"{_MODEL}.seq_length", *(".".join(map(str, path)) for path in in_dataset)):
            if self.get(key) is not None:
                return self.size(key)
        raise Unknown("seq_length is not in the file")

    def read_job(self) -> None:
        draft = self.draft
        draft.assume_hardware(MINDSPEED)  # MindFormers runs on the same chips
        draft.put("cluster.devices", self.devices)
        draft.put("training.seq_len", self.seq_len)
        draft.put("training.global_batch", self.global_batch)
        draft.put(
            "training.precision",
            lambda: "fp16" if self.word(f"{_MODEL}.compute_dtype") in ("float16", "fp16") else "bf16",
        )
        if self.get(f"{_MODEL}.use_flash_attention") is not None:
            draft.put("software.flash_attention", lambda: self.on(f"{_MODEL}.use_flash_attention"))
        if "32" in self.word(f"{_MODEL}.params_dtype") + self.word(f"{_MODEL}.param_init_type"):
            draft.note("parameters are kept in fp32; the estimate holds 16-bit weights and an fp32 master")
        draft.note("MindFormers compiles a graph; it is costed as the Megatron-style step with the same plan")
        draft.not_understood += [key for key in _NOT_MODELLED if self.on(key)]
        draft.not_understood += [
            key
            for key in (
                "parallel_config.seq_split_num",
                "parallel.parallel_optimizer_config.optimizer_weight_shard_size",
            )
            if self.word(key, "1") not in ("1", "-1")
        ]


def read_mindformers(document: Document, changes: Mapping[str, Any]) -> Draft:
    """A draft scenario from a graph-mode YAML, with the user's `changes`."""
    data = strict(document)
    if not isinstance(data, dict) or "parallel_config" not in data:
        message = "has neither Megatron's flags, an FSDP2 job nor the parallel_config of a MindFormers graph-mode YAML"
        remedy = "the PyNative schema is not read, and a pangusim scenario needs no import"
        raise InputError(Problem(message, remedy, place=document.name))
    draft = Draft(document.name, changes)
    reader = _Reader(document, draft)
    try:
        reader.read_model()
    except Unknown as error:
        raise InputError(Problem(error.cause, "correct it", place=error.place or document.name)) from None
    reader.read_plan()
    reader.read_job()
    return draft
