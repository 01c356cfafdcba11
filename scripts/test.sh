#!/usr/bin/env bash
# Run the tests, on the GPU if there is one. Arguments go to pytest.
# With none, it leaves out the slow ones, which CI runs with `-m slow`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare test test-models

cd "$root"
[ $# -gt 0 ] || set -- -m "not slow"
exec python -m pytest "$@"
