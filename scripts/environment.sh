# Sourced by scripts/demo, scripts/test and .ci/run. Set PYTHON to choose the interpreter.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Left alone, these libraries report usage, probe cloud metadata or pick an outside interface.
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
export AWS_EC2_METADATA_DISABLED=true GLOO_SOCKET_IFNAME=lo

# The S3 tests and benchmark use SeaweedFS from $WAYPOST_WEED, from where .ci/run installs it, or from PATH.
if [[ -z ${WAYPOST_WEED+set} && -x $repo/.seaweedfs/bin/weed ]]; then
  export WAYPOST_WEED=$repo/.seaweedfs/bin/weed
fi

# create_venv DIR PIP_ARGUMENT...: a new environment with the pinned versions of what the arguments need.
create_venv() {
  local venv=$1 python=${PYTHON:-python3}
  shift
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "waypost needs Python 3.11 or newer; set PYTHON to one." >&2
    return 1
  fi
  echo "Installing into $venv" >&2
  "$python" -m venv --clear "$venv"
  local install=("$venv/bin/python" -m pip install --quiet --constraint "$repo/requirements.txt")
  # torch goes first and alone, so that no other package's range chooses its build.
  "${install[@]}" "$(grep '^torch==' "$repo/requirements.txt")" >&2
  "${install[@]}" "$@" >&2
}

# use_venv NAME [EXTRA]: put .venv-NAME on PATH, after rebuilding it if the pins changed or the checkout moved.
use_venv() {
  local venv=$repo/.venv-$1 project=$repo${2:+[$2]} stamp
  stamp=$({ echo "$project ${PYTHON:-}"; cat "$repo/requirements.txt" "$repo/pyproject.toml"; } | cksum)
  if [[ ! -x $venv/bin/python || ! -f $venv/stamp || $(<"$venv/stamp") != "$stamp" ]]; then
    create_venv "$venv" --editable "$project"
    echo "$stamp" >"$venv/stamp" # last, so that an interrupted install is redone
  fi
  export PATH=$venv/bin:$PATH
}
