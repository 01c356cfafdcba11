#!/usr/bin/env bash
# Test the adapters for Megatron-Core and torchtitan. Those pin other packages, and need Python 3.12 or
# later, named in PYTHON, and torch 2.14. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
PYTHON=${PYTHON:-python3.12} TORCH=torch==2.14.1 VENV=.venv-hosts prepare test-hosts megatron torchtitan

cd "$root"
exec python -m pytest tests/hosts "$@"
