#!/usr/bin/env bash
# Train a small language model on $RANKS ranks (4 by default), and compare it with one process.
# Arguments go to examples/train_gpt.py.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS:-4}" \
    "$root/examples/train_gpt.py" --compare "$@"
