#!/bin/bash
# DeepSeek-V3 on 512 NPUs, written in the style of MindSpeed-LLM's scripts, as input for `pangusim import`.
export CUDA_DEVICE_MAX_CONNECTIONS=1
source /usr/local/Ascend/ascend-toolkit/set_env.sh

NPUS_PER_NODE=8
NNODES=64
NODE_RANK=$1
WORLD_SIZE=$(($NPUS_PER_NODE*$NNODES))

DATA_PATH="your data path"
TP=4
PP=8
EP=16  # times TP, with --moe-tp-extend-ep
VPP=4  # layers in a chunk, not chunks
MBS=1
GBS=$((WORLD_SIZE / TP / PP * MBS * 240))

DISTRIBUTED_ARGS="
    --nproc_per_node $NPUS_PER_NODE \
    --nnodes $NNODES \
    --node_rank $NODE_RANK \
    --master_addr ${MASTER_ADDR:-localhost}
"

MODEL_ARGS="
    --use-mcore-models \
    --num-layers 64 \
    --noop-layers 61,62,63 \
    --hidden-size 7168 \
    --ffn-hidden-size 18432 \
    --num-attention-heads 128 \
    --padded-vocab-size 129280 \
    --swiglu \
    --normalization RMSNorm \
    --norm-epsilon 1e-6 \
    --disable-bias-linear \
    --untie-embeddings-and-output-weights \
    --position-embedding-type rope \
    --rotary-base 10000 \
    --rope-scaling-type yarn \
    --rope-scaling-factor 40 \
    --rope-scaling-original-max-position-embeddings 4096 \
    --beta-fast 32 \
    --beta-slow 1 \
    --rope-scaling-mscale 1.0 \
    --rope-scaling-mscale-all-dim 1.0 \
    --attention-dropout 0.0 \
    --hidden-dropout 0.0 \
    --multi-latent-attention \
    --q-lora-rank 1536 \
    --kv-lora-rank 512 \
    --qk-head-dim 128 \
    --qk-pos-emb-head-dim 64 \
    --v-head-dim 128 \
    --qk-layernorm \
    --mla-fa-without-pad \
    --mtp-num-layers 1
"

MOE_ARGS="
    --num-experts 256 \
    --moe-router-topk 8 \
    --moe-ffn-hidden-size 2048 \
    --n-shared-experts 1 \
    --first-k-dense-replace 3 \
    --moe-router-num-groups 8 \
    --moe-router-group-topk 4 \
    --moe-router-score-function sigmoid \
    --moe-router-enable-expert-bias \
    --moe-router-topk-scaling-factor 2.5 \
    --norm-topk-prob \
    --moe-router-load-balancing-type seq_aux_loss \
    --moe-aux-loss-coeff 0.0001 \
    --moe-grouped-gemm \
    --moe-token-dispatcher-type alltoall_seq \
    --moe-tp-extend-ep \
    --moe-permutation-async-comm \
    --moe-alltoall-overlap-comm \
    --moe-zero-memory level0 \
    --use-fused-moe-token-permute-and-unpermute
"

TRAIN_ARGS="
    --tensor-model-parallel-size ${TP} \
    --pipeline-model-parallel-size ${PP} \
    --expert-model-parallel-size ${EP} \
    --num-layers-per-virtual-pipeline-stage ${VPP} \
    --sequence-parallel \
    --use-distributed-optimizer \
    --reuse-fp32-param \
    --use-flash-attn \
    --use-fused-rmsnorm \
    --use-fused-swiglu \
    --seq-length 4096 \
    --max-position-embeddings 163840 \
    --micro-batch-size ${MBS} \
    --global-batch-size ${GBS} \
    --lr 1.0e-5 \
    --train-iters 2000 \
    --bf16
"

torchrun $DISTRIBUTED_ARGS pretrain_gpt.py \
    $MODEL_ARGS \
    $MOE_ARGS \
    $TRAIN_ARGS \
    --data-path $DATA_PATH \
    --distributed-backend nccl | tee logs/train_$(date +%F).log
