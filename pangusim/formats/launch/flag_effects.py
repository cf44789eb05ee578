"""What is known of the flags that no reader turns into a scenario key: that they are harmless, or their likely effect.

Flags are named as shell patterns over their canonical names. They are those of NVIDIA/Megatron-LM d98e8a64,
Ascend/MindSpeed-LLM c77308a1 and modelscope/ms-swift 3602360a5.
"""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flags import Flags


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


_HARMLESS = _any_of(
    # Learning rate, initialisation, losses and the optimizer's constants.
    "lr lr-* *-lr *-lr-* seed *-seed init-* *-init *-init-* *initialization *decay* *-eps *epsilon *-coeff "
    "*loss-scale* *scaling-factor hysteresis adam-* clip-* sgd-momentum warmup* max-grad-norm *mup* apply-wd-* "
    "calculate-per-token-loss mtp-detach-heads dsa-indexer-use-sparse-loss use-global-aux-loss muon-momentum "
    "muon-*nesterov muon-*scale* muon-coefficient-type muon-*split-qkv moe-use-upcycling moe-upcycling-* "
    # Positions, scales and the precision of small tensors.
    "yarn-* no-yarn-* *rotary* rope-* use-rope-scaling *-rope-theta use-glm-rope apply-rope-* beta-fast beta-slow "
    "*mscale* *-freq-factor long-factor short-factor longrope-* dynamic-factor original-seq-len no-rope-freq "
    "*position-embedding* mrope-section *softmax* *amax* *layernorm-1p *-offset *-scalar *-multiplier-scale "
    "scale-emb scale-depth dim-model-base enable-mla-scale-* input-embeds-norm *-softcapping *-in-fp32 "
    "apply-query-key-layer-scaling *gelu-tanh openai-gelu swiglu-limit activation-func-clamp-value fp8-margin "
    "fp8-interval disable-bf16-reduced-precision-matmul apply-residual-* *sinkhorn* *dsa-indexer-ro* fill-neg-inf "
    "seq-aux norm-topk-prob *input-jitter* moe-router-bias-* moe-router-dtype moe-router-score-* "
    "moe-router-enable-expert-bias moe-token-drop-policy moe-revert-type-* n-hash-layers "
    # Data.
    "data-path *-data-path data-args-path data-cache-path *-data *data-sharding *dataset* *dataloader* *tokenizer* "
    "tiktoken-* vocab-* *pad-vocab-size* merge-* split num-workers workers prompt-* *template handler-name *eod* "
    "fim-* json-keys map-keys *shuffle streaming *cache-dir overwrite-cache max-samples no-mmap-* no-shared-storage "
    "no-create-attention-* *-thinking reasoning-effort reset-position-ids no-cut-token pad-to-multiple-of "
    "allow-ambiguous-pad-tokens padded-samples model-author model-name system use-hf hub-token truncation-strategy "
    # The run's length, checkpoints, evaluation, logs and fault tolerance.
    "train-iters train-samples num-train-epochs max-epochs exit-* finetune rampup-batch-size *ckpt* *checkpoint "
    "use-checkpoint-* *checkpoint-args load load-* *-load *-load-* save save-* *-save *-save-* output-dir mcore-model "
    "distrib-optim-fully-* override-* enable-*-convert hf-cfg-dir model-type* trust-remote-code eval-* *-eval "
    "*-eval-* *validation* log-* *-log-* *logg* *tensorboard* *wandb* swanlab-* report-to timing-* *-timing "
    "*profile* nvtx-ranges record-* memory-snapshot-path otel-* app-tag-* *straggler* *flight-recorder* check-* "
    "no-check-* rerun-* inprocess-* ft-* *-ft-* adlr-* replication* enable-high-availability enable-worker-reboot "
    "enable-hbmfault-repair enable-elastic-training *-msc *inference* max-batch-size max-new-tokens "
    "async-strategy verify-integrity test-mode pack fc-type group-by-length new-special-tokens add-non-thinking-* "
    # The settings of adapters and of preference training, which have a caveat of their own.
    "lora-* dpo-* grpo-* rl-* ref-* use-rslora target-modules beta *-alpha loss-type *vllm* *generation* *reward* "
    "*teacher* max-completion-length temperature top-k top-p epsilon-high *desirable-weight importance-sampling-* "
    # Process groups and the host.
    "distributed-backend distributed-timeout-* ddp-timeout ddp-backend local-rank disable-gloo-* hccl-* use-mcore-* "
    "transformer-impl enable-experimental manual-gc* te-rng-tracker cuda-graph-warmup-steps *-bootstrap-backend "
    "high-priority-* ddp-average-in-collective ddp-bucket-size ddp-num-buckets ddp-pad-* *align-grad-reduce "
    "*align-param-gather nccl-comm* stage sft train-type tuner-type "
    # Fused kernels and companions of other flags, which every estimate assumes.
    "use-fused-* use-triton-* fused-* moe-router-fusion cross-entropy-* gemm-gradient-accumulation-fusion "
    "gradient-accumulation-fusion bias-*-fusion apply-rope-fusion no-bias-gelu-fusion no-bias-dropout-fusion "
    "mla-fa-without-pad mla-mm-split mla-down-proj-fusion use-sparse-flash-attn enable-mla-absorb kv-compress "
    "no-use-sparse-c8-indexer index-share-for-mtp-iteration mtp-spec no-enable-linear-qkv mamba-chunk-size "
    "mamba-expand shape-order sparse-mode pre-tockens next-tockens coc-* moe-permutation-async-comm no-async-tensor-* "
    "delay-wgrad-compute moe-flex-dispatcher-* moe-enable-deepep moe-*-num-sms moe-router-padding-* skip-bias-add "
    "kv-head-repeat-* *attention-mask-type megatron-cp-in-bnsd tp-comm-overlap-cfg tp-x tp-y fp8-param-gather "
    "reuse-grad-buf-* fine-grained-offloading-max-* overlap-cpu-optimizer-d2h-h2d use-torch-optimizer-for-* "
    "swap-optimizer-times use-nccl-ub fsdp-double-buffer fsdp-manual-registration loss-chunk-size fp4-recipe "
    "num-layers-at-*-in-bf16 wgrad-deferral-limit optimizer-selection "
    "freeze-vit freeze-aligner *overlap-p2p-comm add-bias-linear"
)
_ONLY_WITH_EXPERTS = _any_of("*moe* *expert* first-k-dense-replace fix-router")
_IDLE = ("0", "0.0", "-1", "none", "default")


class Effect(NamedTuple):
    """Flags that the estimate leaves out, and how the run is likely to differ from it."""

    flags: re.Pattern[str]
    consequence: str
    idle_values: tuple[str, ...] = _IDLE
    """Values with which the flags do nothing."""


def _effect(patterns: str, consequence: str, *idle_values: str) -> Effect:
    return Effect(_any_of(patterns), consequence, idle_values or _IDLE)


_EFFECTS = (
    _effect(
        "no-gradient-accumulation-fusion no-rope-fusion no-bias-swiglu-fusion no-persist-layer-norm disable-jit-fuser "
        "disable-mamba-mem-eff-path",
        "a few small kernels run unfused, so the run is slightly slower",
    ),
    _effect(
        "mtp-mem-efficient-logits loss-compute-mode output-layer-slice-num", "the loss needs less memory", "1", *_IDLE
    ),
    _effect("fp4 fp4-format fp4-param-gather", "4-bit matmuls are faster, and save less, than those costed"),
    _effect(
        "first-last-layers-bf16 no-fp8-wgrad disable-fp8-wgrad no-use-gmm-fp8",
        "some matmuls stay in 16 bits, and are slower",
    ),
    _effect(
        "fp8-reuse-quantized-weight keep-fp8-transpose-cache*",
        "8-bit weights are cached: a little faster, with more memory",
    ),
    _effect(
        "optimizer-offload-fraction activation-offload-fraction",
        "only that share goes to the host and the estimate swaps all, so the run needs more device memory",
        "1",
        "1.0",
    ),
    _effect(
        "cpu-offloading-num-layers smart-swap swap-layer-input",
        "activations go to the host: less memory, and perhaps slower",
    ),
    _effect(
        "swap-modules",
        "the estimate swaps attention and its two norms, so memory differs",
        "input_norm,self_attention,post_attention_norm",
    ),
    _effect("quant-states quant-grads", "the optimizer's state or the gradients take less memory", "fp32", *_IDLE),
    _effect("distribute-saved-activations", "recomputed layers split their inputs over tp: less memory, more traffic"),
    _effect(
        "recompute-in-advance recompute-in-bubble", "some recomputation fills pipeline bubbles, so the run is faster"
    ),
    _effect("moe-zero-memory-num-layers mhc-recompute-layer-num", "other layers are recomputed than those costed"),
    _effect(
        "defer-embedding-wgrad-compute", "the head's weight gradient fills the last bubble: faster, with more memory"
    ),
    _effect(
        "mla-up-proj-tp-overlap moe-alltoall-mc2 overlap-param-gather-with-optimizer-step optimize-send-recv-comm "
        "overlap-p2p-communication-warmup-flush enable-*overlap-*-with-* use-sharp",
        "more traffic is hidden, so the run is slightly faster",
    ),
    _effect("disable-tp-comm-* no-tp-comm-*", "less tp traffic is hidden, so the run is slower"),
    _effect(
        "num-distributed-optimizer-instances",
        "each instance holds the optimizer's whole state, so the run needs that many times as much of it",
        "1",
    ),
    _effect("torch-fsdp2-no-reshard-after-forward", "weights stay gathered: more memory, less traffic"),
    _effect(
        "megatron-fsdp-*-dtype", "sharded state and its traffic may be narrower than costed", "fp32", "float32", "auto"
    ),
    _effect("fp32-residual-connection", "the residual stream is twice as wide: more memory and pipeline traffic"),
    _effect("*deterministic* use-deter-comp batch-invariant-mode", "deterministic kernels are slower"),
    _effect("empty-unused-memory-level", "the allocator's cache is emptied every step, so the run is slower"),
    _effect(
        "use-tp-pp-dp-mapping",
        "pipeline ranks sit closer together than data-parallel ones, so traffic takes other links",
    ),
    _effect("cp-window-size", "a double ring sends less between nodes, so the run may be faster", "1"),
    _effect(
        "variable-seq-lengths no-pad-to-seq-lengths",
        "batches may be shorter than the sequence length, and are then faster and smaller",
    ),
    _effect("muon-num-ns-steps", "Muon is costed with 5 Newton-Schulz steps", "5"),
    _effect(
        "mtp-use-repeated-layer mtp-shared-weights", "the MTP depths share one layer, so there are fewer parameters"
    ),
    _effect("moe-expert-rank-capacity-factor moe-router-force-biased", "the experts' load differs from `routing.skew`"),
    _effect("task-type", "its head is far smaller than the language model's, which is costed", "causal_lm"),
    _effect(
        "outer-dp-sharding-strategy", "state is sharded over fewer ranks, so the run needs more memory", "no_shard"
    ),
    _effect("cla-share-factor", "layers share keys and values, so the run is slightly faster and smaller", "1"),
    _effect("ai-framework", "that runtime has other kernels and overheads than PyTorch, which was fitted", "pytorch"),
)


def note_effects(names: Iterable[str], flags: Flags, draft: Draft) -> list[str]:
    """Add a note for each known effect among these unread flags. Returns the flags of which nothing is known."""
    rest = [name for name in names if draft.has_experts() or not _ONLY_WITH_EXPERTS.match(name)]
    for effect in _EFFECTS:
        found = [name for name in rest if effect.flags.match(name)]
        rest = [name for name in rest if name not in found]
        if active := [name for name in found if " ".join(flags.flags[name].values).lower() not in effect.idle_values]:
            draft.note(f"not modelled: {', '.join(map(flags.spelt, active))}; {effect.consequence}")
    return [name for name in rest if not _HARMLESS.match(name)]
