#!/usr/bin/env bash
# One training or evaluation over several nodes, without a scheduler. Run it on each of them:
#
#   NODES=2 NODE_RANK=0 DEVICES=8 MASTER_ADDR=first-node scripts/torchrun.sh proteus train recipe=paper out=runs/paper
set -euo pipefail

exec torchrun --nnodes="$NODES" --node-rank="$NODE_RANK" --nproc-per-node="$DEVICES" \
    --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" \
    --module "$@" "trainer.num_nodes=$NODES" "trainer.devices=$DEVICES"
