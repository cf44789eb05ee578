"""The shape of a model. Key names follow DeepSeek's Hugging Face config."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from pangusim.errors import InputError, Problem
from pangusim.io.units import parse_number
from pangusim.spec.attention_types import ATTENTION_TYPES, AttentionType
from pangusim.spec.fields import Count, Factor, NonNegative, OneOf, Share, Size, Spec, choice

MAX_LAYERS = 2048
MAX_EXPERTS = 16384

Mixer = Annotated[str, OneOf(lambda: [*ATTENTION_TYPES, "none"])]
"""The name of a layer's attention type in ATTENTION_TYPES, or `none` for a layer without attention."""
FeedForward = Literal["dense", "moe", "none"]
Sinks = Literal["none", "sliding", "all"]
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
_Positive = Annotated[float, BeforeValidator(parse_number), Field(gt=0, le=1e15)]
_Word = Annotated[str, Field(pattern=r"^\w{1,40}$")]

ROUTER_KEYS = (
    "scoring_func",
    "norm_topk_prob",
    "routed_scaling_factor",
    "score_correction_bias",
    "router_aux_loss_coef",
    "seq_aux",
)
TRAINING_KEYS = (
    "hidden_act",
    "swiglu_limit",
    "rms_norm_eps",
    "max_position_embeddings",
    "rope_theta",
    "partial_rotary_factor",
    "rope_scaling",
    *ROUTER_KEYS,
)
"""The model keys that change what is trained and not what it costs. None means that a value is not known."""


class Layer(NamedTuple):
    """One decoder layer: its attention type (the token mixer) and its feed-forward block."""

    mixer: str
    feed_forward: FeedForward


class RopeScaling(Spec):
    """How the frequencies of RoPE are stretched for long sequences. Further keys of a config are kept as they are."""

    model_config = ConfigDict(extra="allow")

    rope_type: _Word = Field(examples=["yarn"])
    """The method, such as yarn, llama3 or linear."""
    factor: Factor | None = None
    """How many times longer the context becomes."""
    original_max_position_embeddings: Size | None = None
    """The context length before it is stretched."""
    beta_fast: Factor | None = None
    """YaRN leaves alone the frequencies that turn more often than this in the original context."""
    beta_slow: Factor | None = None
    """YaRN stretches in full the frequencies that turn less often than this in the original context."""
    mscale: NonNegative | None = None
    """The weight of YaRN's correction to the rotary part of the attention logits."""
    mscale_all_dim: NonNegative | None = None
    """The weight of YaRN's correction to the whole of the attention logits."""
    low_freq_factor: Factor | None = None
    """Llama 3 stretches in full the wavelengths above the original context over this."""
    high_freq_factor: Factor | None = None
    """Llama 3 leaves alone the wavelengths below the original context over this."""

    @model_validator(mode="before")
    @classmethod
    def _older_spelling(cls, data: Any) -> Any:
        """Older configs say `type` for `rope_type`."""
        if isinstance(data, Mapping) and "type" in data:
            return {"rope_type": data["type"]} | {key: value for key, value in data.items() if key != "type"}
        return data


class Model(Spec):
    """The shape of a model. Key names follow DeepSeek's Hugging Face config."""

    name: str | None = None
    """The name shown in output."""
    num_hidden_layers: Annotated[Size, Field(le=MAX_LAYERS)] = Field(examples=[61])
    """The decoder layers, without those of multi-token prediction (MTP)."""
    hidden_size: Size = Field(examples=[7168])
    """The width of the residual stream."""
    vocab_size: Size = Field(examples=[129280])
    """The tokens in the vocabulary."""
    intermediate_size: Size | None = None
    """The hidden width of a dense MLP. A model with any dense layer needs it."""
    tie_word_embeddings: bool = False
    """The output head shares its weights with the input embedding."""
    gated_mlp: bool = True
    """MLPs and experts have three matrices, as with SwiGLU, and not two."""
    sandwich_norm: bool = False
    """Each block has a norm after it as well as before it, which makes four a layer."""
    norm_bias: bool = False
    """The norms have biases, as LayerNorm does."""
    mlp_bias: bool = False
    """The dense MLPs and the shared experts have biases."""
    lm_head_bias: bool = False
    """The output head has a bias."""
    hc_mult: Annotated[Size, Field(le=64)] = 1
    """Copies of the residual stream, which hyper-connections mix around every block (DeepSeek-V4)."""
    num_nextn_predict_layers: Annotated[Count, Field(le=16)] = 0
    """The depth of multi-token prediction (MTP). Each depth adds a layer like the last."""

    num_attention_heads: Size = Field(examples=[128])
    """The query heads of attention."""
    num_key_value_heads: Size | None = None
    """The KV heads of grouped-query attention. It defaults to the number of query heads."""
    head_dim: Size | None = None
    """The width of an attention head. It defaults to the hidden size over the heads."""
    qk_norm: bool = False
    """Queries and keys are normalised before attention."""
    qk_norm_across_heads: bool = False
    """`qk_norm` spans the whole projection, with a weight for every column, and not each head."""
    qkv_bias: bool = False
    """The query, key and value projections have biases."""
    attention_out_bias: bool = False
    """Attention's output projection has a bias."""
    attention_output_gate: bool = False
    """Attention's output is multiplied by a learnt gate, as in Qwen3-Next."""
    attention_head_gate: bool = False
    """Each head's output is multiplied by one learnt gate, from a projection of hidden size x heads."""
    attention_sinks: Annotated[Sinks, choice(Sinks)] = "none"
    """The layers whose softmax has a learnt extra logit for each head."""
    sliding_window: Size | None = None
    """The keys that a query sees in a sliding-window layer. Without `layer_types`, every layer slides."""
    swa_num_attention_heads: Size | None = None
    """The query heads of sliding-window layers, where they differ from those of the other layers."""
    swa_num_key_value_heads: Size | None = None
    """The KV heads of sliding-window layers, where they differ from those of the other layers."""
    attention_chunk_size: Size | None = None
    """The tokens in each chunk of a chunked layer, whose attention stays inside its chunk."""

    q_lora_rank: Size | None = None
    """The width of MLA's compressed query. Leave it out if queries are projected directly."""
    kv_lora_rank: Size | None = None
    """The width of MLA's compressed keys and values. Giving it makes the attention MLA."""
    qk_nope_head_dim: Count | None = None
    """The part of an MLA query or key head that has no rotary position embedding (RoPE)."""
    qk_rope_head_dim: Count | None = None
    """The part of an MLA query or key head that has the rotary position embedding (RoPE)."""
    v_head_dim: Size | None = None
    """The width of a value head. MLA needs it, and elsewhere it defaults to `head_dim`."""

    index_n_heads: Size | None = None
    """The heads of sparse attention's indexer, which chooses the keys for each query."""
    index_head_dim: Size | None = None
    """The width of an indexer head."""
    index_topk: Size | None = None
    """The keys that the indexer chooses for each query. Without `layer_types`, every layer is then sparse."""
    o_lora_rank: Size | None = None
    """The width that each group of heads is projected down to in DeepSeek-V4's output projection."""
    o_groups: Size | None = None
    """The groups of heads in DeepSeek-V4's output projection."""

    linear_num_key_heads: Size | None = None
    """The key heads of linear attention, or the groups of Mamba-2."""
    linear_num_value_heads: Size | None = None
    """The value heads of linear attention, or the heads of Mamba-2."""
    linear_key_head_dim: Size | None = None
    """The width of a key head in linear attention, or the state size of Mamba-2."""
    linear_value_head_dim: Size | None = None
    """The width of a value head in linear attention, or of a head in Mamba-2."""
    linear_conv_kernel_dim: Size | None = None
    """The length of the short convolution in linear attention or Mamba-2."""

    n_routed_experts: Annotated[Count, Field(le=MAX_EXPERTS)] = 0
    """The routed experts in each MoE layer. A dense model has 0."""
    num_experts_per_tok: Count = 0
    """The routed experts that each token visits (top-k)."""
    moe_intermediate_size: Size | None = None
    """The hidden width of one routed expert."""
    n_shared_experts: Count = 0
    """The experts that every token visits, each as wide as a routed one."""
    shared_expert_intermediate_size: Count | None = None
    """The total width of the shared experts, where it is not a multiple of the routed width."""
    shared_expert_gate: bool = False
    """The shared experts' output is multiplied by a learnt gate, as in Qwen2-MoE."""
    moe_latent_size: Size | None = None
    """Tokens are projected down to this width before they travel to the routed experts."""
    expert_bias: bool = False
    """The routed experts have biases."""
    router_bias: bool = False
    """The router has one more trained value for each expert: a bias, or Pangu Pro's scale."""
    first_k_dense_replace: Count = 0
    """How many of the first layers have a dense MLP in place of experts."""
    n_group: Size = 1
    """The groups that the routed experts are divided into for routing."""
    topk_group: Size | None = None
    """The most groups that one token's experts may come from. If it is left out, there is no limit."""
    grouped_routing: bool = False
    """Each token takes the same number of experts from every one of `n_group` groups (Pangu Pro)."""

    hidden_act: _Word | None = None
    """The activation function of the MLPs and the experts, as a config names it, such as silu, gelu or relu2."""
    swiglu_limit: Factor | None = None
    """The value at which the inputs of a gated activation are clamped."""
    rms_norm_eps: _Positive | None = None
    """The epsilon of every norm."""
    max_position_embeddings: Size | None = None
    """The longest sequence that the model is meant for."""
    rope_theta: _Positive | None = None
    """The base of the rotary position embedding (RoPE)."""
    partial_rotary_factor: Share | None = None
    """The share of an attention head that RoPE turns. Left out, it turns the whole head."""
    rope_scaling: RopeScaling | None = None
    """How RoPE is stretched for long sequences. Left out, it is not."""
    scoring_func: Annotated[Scoring, choice(Scoring)] | None = None
    """The function that turns the router's logits into scores."""
    norm_topk_prob: bool | None = None
    """The scores of a token's chosen experts are scaled to add up to 1."""
    routed_scaling_factor: Factor | None = None
    """A factor on the output of the routed experts. Left out, there is none."""
    score_correction_bias: bool | None = None
    """Load is balanced by a bias on each expert's score that only affects the choice of experts (DeepSeek-V3)."""
    router_aux_loss_coef: NonNegative | None = None
    """The weight of the auxiliary loss that balances the experts' load."""
    seq_aux: bool | None = None
    """The balancing loss is taken over each sequence, and not over the micro-batch."""

    layer_types: tuple[Mixer, ...] | None = None
    """The attention type of each layer, for a model whose layers differ."""
    feed_forward_types: tuple[Annotated[FeedForward, choice(FeedForward)], ...] | None = None
    """The feed-forward block of each layer, where `first_k_dense_replace` cannot say it."""
    caveats: tuple[str, ...] = ()
    """What is approximated in this model. Every estimate repeats these as warnings."""

    @property
    def is_mla(self) -> bool:
        """Whether softmax attention is multi-head latent attention (MLA)."""
        return self.kv_lora_rank is not None

    @property
    def is_moe(self) -> bool:
        """Whether any layer has routed experts."""
        return self.moe_layers > 0

    @property
    def kv_heads(self) -> int:
        """The KV heads that attention computes with. MLA expands its keys and values to every head."""
        return self.num_attention_heads if self.is_mla else self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The width of an attention head, whether `head_dim` gives it or not."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def shared_width(self) -> int:
        """The hidden width of all of a layer's shared experts together."""
        if self.shared_expert_intermediate_size is not None:
            return self.shared_expert_intermediate_size
        return self.n_shared_experts * (self.moe_intermediate_size or 0)

    @property
    def expert_input_size(self) -> int:
        """The width of a token as it travels to the routed experts and back."""
        return self.moe_latent_size or self.hidden_size

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The decoder layers, in order. MTP layers are not among them, and each is like the last of these."""
        count = self.num_hidden_layers
        dense = self.first_k_dense_replace if self.n_routed_experts else count
        uniform = "sparse" if self.index_topk else "sliding" if self.sliding_window else "full"
        mixers = self.layer_types or (uniform,) * count
        blocks = self.feed_forward_types or tuple("dense" if i < dense else "moe" for i in range(count))
        return tuple(map(Layer._make, zip(mixers, blocks, strict=True)))

    @property
    def attention_types(self) -> dict[str, AttentionType]:
        """The kinds of attention that its layers have, by name."""
        names = dict.fromkeys(layer.mixer for layer in self.layers)
        return {name: ATTENTION_TYPES[name] for name in names if name != "none"}

    @cached_property
    def moe_layers(self) -> int:
        """How many of the decoder layers have routed experts."""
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
                raise InputError(Problem(f"has {len(given)} entries", f"give {self.num_hidden_layers}", key))
        if problems := [*self._layer_problems(), *self._attention_problems(), *self._feed_forward_problems()]:
            raise InputError(*problems)
        return self

    def _missing(self, usual: Mapping[str, int], needed_by: str) -> Iterator[Problem]:
        """A problem for each key of `usual` that has no value here."""
        for key, example in usual.items():
            if getattr(self, key) is None:
                yield Problem(f"is missing, and {needed_by} need it", f"add it, such as {key}: {example}", key)

    def _layer_problems(self) -> Iterator[Problem]:
        for name, attention in self.attention_types.items():
            yield from self._missing(attention.required_keys, f"{name} layers")
        if Layer("none", "none") in self.layers:
            yield Problem("a layer has neither attention nor a feed-forward block", "remove it", "layer_types")

    def _attention_problems(self) -> Iterator[Problem]:
        heads = self.num_attention_heads
        if self.is_mla:
            yield from self._missing({"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}, "MLA layers")
            return
        if self.q_lora_rank and not self.o_lora_rank:
            yield Problem("is for MLA", "add kv_lora_rank, such as 512, or remove it", "q_lora_rank")
        if self.head_dim is None and self.hidden_size % heads:
            message = f"{self.hidden_size} does not divide into {heads} num_attention_heads"
            yield Problem(message, "give head_dim, such as 128", "hidden_size")
        for key in ("num_key_value_heads", "swa_num_key_value_heads", "o_groups"):
            if heads % (getattr(self, key) or 1):
                yield Problem(f"must divide the {heads} attention heads", f"use a divisor, such as {heads}", key)

    def _feed_forward_problems(self) -> Iterator[Problem]:
        experts, top_k, layers = self.n_routed_experts, self.num_experts_per_tok, self.num_hidden_layers
        if any(layer.feed_forward == "dense" for layer in self.layers):
            yield from self._missing({"intermediate_size": 4 * self.hidden_size}, "dense layers")
        if not experts:
            if top_k or self.moe_intermediate_size or self.n_shared_experts or self.is_moe:
                yield Problem(
                    "is missing or 0, and the other expert keys need it", "give a count, such as 64", "n_routed_experts"
                )
            return
        if self.first_k_dense_replace > layers:
            yield Problem(f"is more than the {layers} layers", f"use at most {layers}", "first_k_dense_replace")
        yield from self._missing({"moe_intermediate_size": 2048}, "experts")
        if not 1 <= top_k <= experts:
            yield Problem(f"is {top_k}", f"use from 1 to the {experts} n_routed_experts", "num_experts_per_tok")
        groups = self.topk_group or self.n_group
        if experts % self.n_group:
            yield Problem(f"must divide the {experts} n_routed_experts", "use a divisor, such as 1", "n_group")
        elif groups > self.n_group or groups * experts // self.n_group < top_k <= experts:
            message = f"must be at most n_group, and its groups must hold a token's {top_k} experts"
            yield Problem(message, f"use {self.n_group}, for example", "topk_group")
        if self.grouped_routing and top_k % self.n_group:
            yield Problem("needs an n_group that divides top-k", f"use n_group {top_k}, for example", "grouped_routing")
