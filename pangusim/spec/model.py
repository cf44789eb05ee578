"""The shape of a model. Key names follow DeepSeek's Hugging Face config."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pangusim.spec.attention_types import ATTENTION_TYPES, AttentionType
from pangusim.spec.fields import Count, OneOf, Size, Spec, choice

MAX_LAYERS = 2048
MAX_EXPERTS = 16384

Mixer = Annotated[str, OneOf(lambda: [*ATTENTION_TYPES, "none"])]
FeedForward = Literal["dense", "moe", "none"]
Sinks = Literal["none", "sliding", "all"]


class Layer(NamedTuple):
    mixer: str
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
    norm_bias: bool = False
    mlp_bias: bool = False
    """Biases in the dense blocks and the shared experts."""
    lm_head_bias: bool = False
    hc_mult: Annotated[Size, Field(le=64)] = 1
    """Copies of the residual stream, which hyper-connections mix around every block (DeepSeek-V4)."""
    num_nextn_predict_layers: Annotated[Count, Field(le=16)] = 0

    num_attention_heads: Size = Field(examples=[128])
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    """`qk_norm` spans the whole projection, with a weight for every column, and not each head."""
    qkv_bias: bool = False
    attention_out_bias: bool = False
    attention_output_gate: bool = False
    attention_sinks: Annotated[Sinks, choice(Sinks)] = "none"
    """The layers whose softmax has a learnt extra logit for each head."""
    sliding_window: Size | None = None
    swa_num_key_value_heads: Size | None = None
    """The KV heads of sliding layers, where they differ."""
    attention_chunk_size: Size | None = None

    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_nope_head_dim: Count | None = None
    qk_rope_head_dim: Count | None = None
    v_head_dim: Size | None = None

    index_n_heads: Size | None = None
    index_head_dim: Size | None = None
    index_topk: Size | None = None
    o_lora_rank: Size | None = None
    o_groups: Size | None = None

    # For Mamba-2, the key heads are its groups and the key size is its state size.
    linear_num_key_heads: Size | None = None
    linear_num_value_heads: Size | None = None
    linear_key_head_dim: Size | None = None
    linear_value_head_dim: Size | None = None
    linear_conv_kernel_dim: Size | None = None

    n_routed_experts: Annotated[Count, Field(le=MAX_EXPERTS)] = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Size | None = None
    n_shared_experts: Count = 0
    shared_expert_intermediate_size: Count | None = None
    """The total width of the shared experts, where it is not a multiple of the routed width."""
    shared_expert_gate: bool = False
    moe_latent_size: Size | None = None
    """Tokens are projected down to this width before they travel to the routed experts."""
    expert_bias: bool = False
    router_bias: bool = False
    """The router has one more trained value for each expert: a bias, or Pangu Pro's scale."""
    first_k_dense_replace: Count = 0
    n_group: Size = 1
    topk_group: Size | None = None
    grouped_routing: bool = False
    """Each token takes the same number of experts from every one of `n_group` groups (Pangu Pro)."""

    layer_types: tuple[Mixer, ...] | None = None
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
        return self.num_attention_heads if self.is_mla else self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def shared_width(self) -> int:
        if self.shared_expert_intermediate_size is not None:
            return self.shared_expert_intermediate_size
        return self.n_shared_experts * (self.moe_intermediate_size or 0)

    @property
    def expert_input_size(self) -> int:
        """The width of a token as it travels to the routed experts and back."""
        return self.moe_latent_size or self.hidden_size

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The decoder layers, without MTP, whose body is a layer like the last."""
        count = self.num_hidden_layers
        dense = self.first_k_dense_replace if self.n_routed_experts else count
        uniform = "sparse" if self.index_topk else "sliding" if self.sliding_window else "full"
        mixers = self.layer_types or (uniform,) * count
        blocks = self.feed_forward_types or tuple("dense" if i < dense else "moe" for i in range(count))
        return tuple(Layer(*pair) for pair in zip(mixers, blocks, strict=True))

    @property
    def attention_types(self) -> dict[str, AttentionType]:
        """The kinds of attention that its layers have, by name."""
        names = dict.fromkeys(layer.mixer for layer in self.layers)
        return {name: ATTENTION_TYPES[name] for name in names if name != "none"}

    @cached_property
    def moe_layers(self) -> int:
        return sum(layer.feed_forward == "moe" for layer in self.layers)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy whose layers follow from its own keys, not from this model's cache."""
        copy = super().model_copy(update=update, deep=deep)
        for cached in ("layers", "moe_layers"):
            vars(copy).pop(cached, None)
        return copy

    @field_validator("topk_group")
    @classmethod
    def _all_groups_is_no_limit(cls, groups: int | None, info: ValidationInfo) -> int | None:
        return None if groups == info.data.get("n_group") else groups

    @field_validator("n_shared_experts", "n_routed_experts", "first_k_dense_replace", "n_group", mode="before")
    @classmethod
    def _null_is_default(cls, value: object, info: ValidationInfo) -> object:
        """As in Hugging Face configs."""
        return cls.model_fields[str(info.field_name)].default if value is None else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("layer_types", "feed_forward_types"):
            if (given := getattr(self, key)) is not None and len(given) != self.num_hidden_layers:
                raise ValueError(f"{key} has {len(given)} entries; give {self.num_hidden_layers}")
        if problems := self._mixer_problems() + self._attention_problems() + self._feed_forward_problems():
            raise ValueError("; and ".join(problems))
        return self

    def _mixer_problems(self) -> list[str]:
        problems = [
            f"{mixer} layers need {key} (such as {usual})"
            for mixer, attention in self.attention_types.items()
            for key, usual in attention.required_keys.items()
            if getattr(self, key) is None
        ]
        if Layer("none", "none") in self.layers:
            problems.append("a layer has neither a mixer nor a feed-forward block: remove it")
        return problems

    def _attention_problems(self) -> list[str]:
        heads, problems = self.num_attention_heads, []
        if self.is_mla:
            usual = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
            return [f"MLA needs {k} (such as {v})" for k, v in usual.items() if getattr(self, k) is None]
        if self.q_lora_rank and not self.o_lora_rank:
            problems.append("q_lora_rank is for MLA: add kv_lora_rank (such as 512) or remove it")
        if self.head_dim is None and self.hidden_size % heads:
            problems.append(
                f"hidden_size {self.hidden_size} does not divide into {heads} num_attention_heads: "
                "give head_dim (such as 128)"
            )
        for key in ("num_key_value_heads", "swa_num_key_value_heads", "o_groups"):
            if heads % (getattr(self, key) or 1):
                problems.append(f"{key} must divide the {heads} attention heads (such as {heads})")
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
