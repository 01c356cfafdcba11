# Sourced by the other scripts: `prepare EXTRA...` makes .venv, with those extras of pyproject.toml.
#
# .venv sees the packages of $PYTHON (python3 by default), so an installed torch is used as it is,
# and nothing is downloaded if nothing is missing. $TORCH names the torch to install if there is none.
# $VENV names another folder for it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare() {
    local base=${PYTHON:-python3} venv=$root/${VENV:-.venv} listed
    if [ ! -x "$venv/bin/python" ]; then
        "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            { echo "ringattn needs Python 3.11 or later. Name one in PYTHON." >&2; exit 1; }
        "$base" -m venv --without-pip "$venv"
        # Unlike --system-site-packages, this also works when $base is in a virtual environment.
        "$base" -c '
import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!r})")
' >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/base.pth"
    fi
    export PATH=$venv/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PIP_DISABLE_PIP_VERSION_CHECK=1
    python -c 'import pip' 2>/dev/null || python -m ensurepip >/dev/null
    if ! python -c 'from importlib.metadata import version; version("torch")' 2>/dev/null; then
        python -m pip install "${TORCH:-torch==2.13.0}"
    fi
    listed=$(python -c '
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
for requirements in [project["dependencies"], *map(project["optional-dependencies"].__getitem__, sys.argv[2:])]:
    print(*requirements, sep="\n")
' "$root/pyproject.toml" "$@")
    python -m pip install --quiet --requirement /dev/stdin <<<"$listed"

    # The ranks are all on this machine.
    local loopback=lo
    [ "$(uname)" != Darwin ] || loopback=lo0
    export GLOO_SOCKET_IFNAME=$loopback NCCL_SOCKET_IFNAME=$loopback
}
