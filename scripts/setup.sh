# shellcheck shell=bash
# `source scripts/setup.sh EXTRAS` exports PYTHON: an interpreter with the dependencies of this checkout, and those of
# the comma-separated extras ("" for none). That is $PYTHON or the active one if it has them, and otherwise .venv's.

setup_python() {
    local extras=$1 checkout venv candidate base=""
    checkout=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
    venv=$checkout/.venv
    export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}

    for candidate in "${PYTHON:-}" python python3 "$venv/bin/python"; do
        if candidate=$(command -v -- "$candidate") &&
            "$candidate" "$checkout/scripts/environment.py" check "$extras" 2>/dev/null; then
            export PYTHON=$candidate
            return
        fi
    done
    for candidate in "${PYTHON:-}" python python3 python3.{11..14}; do
        if "$candidate" "$checkout/scripts/environment.py" torch &>/dev/null; then
            base=$candidate  # .venv will use its torch, which may be a build for this machine's GPUs.
            break
        elif [[ -z $base ]] && "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            base=$candidate
        fi
    done
    if [[ -n $base ]]; then
        "$base" "$checkout/scripts/environment.py" install "$extras" >&2 || return
        export PYTHON=$venv/bin/python
        return
    fi
    echo "error: found no Python 3.11 or later; install one, or set PYTHON to its path" >&2
    return 1
}

setup_python "${1:-}"
