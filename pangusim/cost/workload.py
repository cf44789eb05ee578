"""The work in one sequence, apart from how it is split over ranks: its lengths, and which keys each query sees."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

Phase = Literal["training", "prefill", "decode"]


@dataclass(frozen=True)
class Mask:
    """Limits on the earlier tokens that a query attends to. The defaults give full causal attention."""

    window: int | None = None
    """A query sees at most this many tokens: the nearest ones, or the ones that an indexer picks."""
    chunk: int | None = None
    """The sequence is cut into pieces of this many tokens, and a query sees only its own piece."""


FULL_MASK = Mask()


class VisibleKeys(NamedTuple):
    """How many keys a query attends to, as a mean over the queries of a sequence."""

    causal: float
    unmasked: float
    """The count under the same window and chunks if a query could also see later tokens."""


@dataclass(frozen=True)
class Workload:
    """One sequence of a micro-batch.

    Blocks size their operators from `query_len` and `visible_keys` alone, so that one list of operators describes
    every phase.
    """

    phase: Phase
    query_len: int
    """The tokens that pass through the model: the whole sequence in training, and only the new ones in decode."""
    context_len: int
    """The tokens that have keys. The queries are the last `query_len` of them."""
    mask: Mask = FULL_MASK
    """Limits that hold in every layer, on top of the layer's own."""

    @classmethod
    def training(cls, seq_len: int, document_len: int | None = None) -> Self:
        """A training sequence, in which every token is both a query and a key.

        If it is packed from documents, attention stays inside each, and all are taken to have the mean length.
        """
        return cls("training", seq_len, seq_len, Mask(chunk=document_len))

    @classmethod
    def prefill(cls, input_len: int) -> Self:
        """A prompt, all of whose tokens pass through the model at once."""
        return cls("prefill", input_len, input_len)

    @classmethod
    def decode(cls, context_len: int) -> Self:
        """One new token, which reads the cache of the tokens before it."""
        return cls("decode", 1, context_len)

    @property
    def reads_cache(self) -> bool:
        """Whether the keys come from the cache, and not from the tokens that are passing through."""
        return self.phase == "decode"

    @property
    def has_loss(self) -> bool:
        """Whether losses are computed."""
        return self.phase == "training"

    def reach(self, layer_mask: Mask = FULL_MASK) -> int:
        """The most tokens that any query sees in a layer with this mask."""
        limits = (self.mask.window, self.mask.chunk, layer_mask.window, layer_mask.chunk)
        return min(limit or self.context_len for limit in (*limits, None))

    def visible_keys(self, layer_mask: Mask = FULL_MASK, tokens_per_key: int = 1) -> VisibleKeys:
        """How many keys a query sees in a layer with this mask, where each key pools `tokens_per_key` tokens.

        Positions are treated as continuous, as in Megatron's FLOP count, so that full causal attention over n tokens
        sees n / 2 keys. If both the layer and the workload set a window or a chunk, the smaller one holds.
        """
        masks = (self.mask, layer_mask)
        chunk = min(self.context_len, *(mask.chunk or self.context_len for mask in masks))
        window = min(chunk, *(mask.window or chunk for mask in masks))

        def scores_in_chunk(tokens: int) -> float:
            reach = min(window, tokens)
            return tokens * reach - reach**2 / 2

        def scores_up_to(position: int) -> float:
            whole_chunks, rest = divmod(position, chunk)
            return whole_chunks * scores_in_chunk(chunk) + scores_in_chunk(rest)

        causal = scores_up_to(self.context_len) - scores_up_to(self.context_len - self.query_len)
        short_chunk = self.context_len % chunk
        in_short_chunk = min(self.query_len, short_chunk)
        unmasked = in_short_chunk * min(window, short_chunk) + (self.query_len - in_short_chunk) * window
        return VisibleKeys(*(scores / self.query_len / tokens_per_key for scores in (causal, unmasked)))
