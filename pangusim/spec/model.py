"""The shape of a model. Key names follow DeepSeek's Hugging Face config."""

from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from pangusim.spec.fields import Count, Size, Spec, choice

MAX_LAYERS = 2048
MAX_EXPERTS = 16384

Mixer = Literal["full", "sliding", "none"]
FeedForward = Literal["dense", "moe", "none"]


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


class Model(Spec):
    name: str | None = None
    num_hidden_layers: Annotated[Size, Field(le=MAX_LAYERS)] = Field(examples=[61])
    hidden_size: Size = Field(examples=[7168])
    vocab_size: Size = Field(examples=[129280])
    intermediate_size: Size | None = None
    tie_word_embeddings: bool = False
    gated_mlp: bool = True
    sandwich_norm: bool = False
    num_nextn_predict_layers: Annotated[Count, Field(le=16)] = 0

    num_attention_heads: Size = Field(examples=[128])
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    sliding_window: Size | None = None

    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_nope_head_dim: Count | None = None
    qk_rope_head_dim: Count | None = None
    v_head_dim: Size | None = None

    n_routed_experts: Annotated[Count, Field(le=MAX_EXPERTS)] = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Size | None = None
    n_shared_experts: Count = 0
    shared_expert_intermediate_size: Count | None = None
    """The total width of the shared experts, where it is not a multiple of the routed width."""
    shared_expert_gate: bool = False
    first_k_dense_replace: Count = 0
    n_group: Size = 1
    topk_group: Size | None = None
    grouped_routing: bool = False
    """Each token takes the same number of experts from every one of `n_group` groups (Pangu Pro)."""

    layer_types: tuple[Annotated[Mixer, choice(Mixer)], ...] | None = None
    """The token mixer of each layer, where layers differ."""
    feed_forward_types: tuple[Annotated[FeedForward, choice(FeedForward)], ...] | None = None
    """The feed-forward block of each layer, where `first_k_dense_replace` cannot say it."""
    caveats: tuple[str, ...] = ()
    """What is approximated in this model. Every estimate repeats these as warnings."""

    @property
    def is_mla(self) -> bool:
        return self.kv_lora_rank is not None

    @property
    def is_moe(self) -> bool:
        return self.moe_layers > 0

    @property
    def kv_heads(self) -> int:
        return (
            self.num_attention_heads if self.is_mla else self.num_key_value_heads or self.num_attention_heads
        )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def shared_width(self) -> int:
        if self.shared_expert_intermediate_size is not None:
            return self.shared_expert_intermediate_size
        return self.n_shared_experts * (self.moe_intermediate_size or 0)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The decoder layers, without MTP, whose body is a layer like the last."""
        count = self.num_hidden_layers
        dense = self.first_k_dense_replace if self.n_routed_experts else count
        mixers = self.layer_types or ("sliding" if self.sliding_window else "full",) * count
        blocks = self.feed_forward_types or tuple("dense" if i < dense else "moe" for i in range(count))
        return tuple(Layer(*pair) for pair in zip(mixers, blocks, strict=True))

    @cached_property
    def moe_layers(self) -> int:
        return sum(layer.feed_forward == "moe" for layer in self.layers)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("layer_types", "feed_forward_types"):
            if (given := getattr(self, key)) is not None and len(given) != self.num_hidden_layers:
                raise ValueError(f"{key} has {len(given)} entries; give {self.num_hidden_layers}")
        if problems := self._attention_problems() + self._feed_forward_problems():
            raise ValueError("; and ".join(problems))
        return self

    def _attention_problems(self) -> list[str]:
        heads, problems = self.num_attention_heads, []
        if self.is_mla:
            usual = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
            return [f"MLA needs {k} (such as {v})" for k, v in usual.items() if getattr(self, k) is None]
        if self.q_lora_rank:
            problems.append("q_lora_rank is for MLA: add kv_lora_rank (such as 512) or remove it")
        if self.head_dim is None and self.hidden_size % heads:
            problems.append(
                f"hidden_size {self.hidden_size} does not divide into {heads} num_attention_heads: "
                "give head_dim (such as 128)"
            )
        if heads % self.kv_heads:
            problems.append(f"num_key_value_heads must divide the {heads} attention heads (such as {heads})")
        if not self.sliding_window and any(layer.mixer == "sliding" for layer in self.layers):
            problems.append("sliding layers need sliding_window (such as 4096)")
        return problems

    def _feed_forward_problems(self) -> list[str]:
        experts, top_k, problems = self.n_routed_experts, self.num_experts_per_tok, []
        if self.intermediate_size is None and any(layer.feed_forward == "dense" for layer in self.layers):
            problems.append(f"dense layers need intermediate_size (such as {4 * self.hidden_size})")
        if not experts:
            if top_k or self.moe_intermediate_size or self.n_shared_experts or self.is_moe:
                problems.append("expert keys need n_routed_experts (such as 64)")
            return problems
        if self.first_k_dense_replace > self.num_hidden_layers:
            problems.append(f"first_k_dense_replace must be at most the {self.num_hidden_layers} layers")
        if self.moe_intermediate_size is None:
            problems.append("experts need moe_intermediate_size (such as 2048)")
        if not 1 <= top_k <= experts:
            problems.append(f"num_experts_per_tok must be from 1 to the {experts} n_routed_experts")
        groups = self.topk_group or self.n_group
        if experts % self.n_group:
            problems.append(f"n_group must divide the {experts} n_routed_experts (such as 1)")
        elif groups > self.n_group or groups * experts // self.n_group < top_k <= experts:
            problems.append(f"topk_group must hold {top_k} experts within n_group (such as {self.n_group})")
        if self.grouped_routing and top_k % self.n_group:
            problems.append(f"grouped_routing needs an n_group that divides top-k (such as {top_k})")
        return problems
