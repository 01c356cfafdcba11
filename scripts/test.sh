#!/usr/bin/env bash
# Run the tests, on the GPU if there is one. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare test test-models

cd "$root"
exec python -m pytest "$@"
