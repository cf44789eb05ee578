#!/bin/bash
# Mixtral 8x7B on 64 GPUs, written in the style of Megatron-LM's scripts, as input for `pangusim import`.
GPUS_PER_NODE=8
NNODES=${SLURM_NNODES:-"8"}
CHECKPOINT_PATH=$1

MODEL_ARGS=(
    --num-layers 32
    --hidden-size 4096
    --ffn-hidden-size 14336
    --num-attention-heads 32
    --group-query-attention  # without this switch the count below is ignored
    --num-query-groups 8
    --vocab-size 32000
    --swiglu
    --normalization RMSNorm
    --position-embedding-type rope
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --attention-dropout 0.0
    --hidden-dropout 0.0
    --num-experts 8
    --moe-router-topk 2
)

TRAINING_ARGS=(
    --seq-length 4096
    --max-position-embeddings 32768
    --micro-batch-size 1
    --global-batch-size 256
    --bf16
    --pipeline-model-parallel-size 4
    --num-layers-per-virtual-pipeline-stage 4
    --expert-model-parallel-size 8
    --moe-token-dispatcher-type alltoall
    --moe-grouped-gemm
    --moe-permute-fusion
    --use-distributed-optimizer
    --overlap-grad-reduce
    --overlap-param-gather
    --save "$CHECKPOINT_PATH"
)

if [ -n "${WANDB_API_KEY}" ]; then
    TRAINING_ARGS+=(--wandb-project mixtral)
fi

torchrun --nproc-per-node=$GPUS_PER_NODE --nnodes=$NNODES pretrain_gpt.py \
    "${MODEL_ARGS[@]}" \
    "${TRAINING_ARGS[@]}"
