#!/usr/bin/env bash
# Installs the last commit as a new user would, with no extras and the newest versions that pyproject.toml allows, and
# trains with it: first from a wheel, then from a git URL. Unlike tests/test_wheel.py, it needs a package index.
set -euo pipefail
checkout=$(git -C "$(dirname -- "${BASH_SOURCE[0]}")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf -- "$work"' EXIT
cd "$work"
unset PYTHONPATH
export TORCHTITAN_LIKE_CACHE=$work/cache

git clone --quiet -- "$checkout" clone
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet --no-compile "$(grep '^torch==' clone/constraints.txt)"
env/bin/pip wheel --quiet --no-deps --wheel-dir dist ./clone

for source in dist/*.whl "git+file://$work/clone"; do
    env/bin/pip install --quiet --no-compile "$source"
    env/bin/torchtitan-like list
    env/bin/torchtitan-like train --training.steps 12
    env/bin/torchtitan-like train qwen3_debug --nproc 2 --training.steps 12
    env/bin/python -c '
import importlib.util, sys
sys.exit(any(map(importlib.util.find_spec, ["models", "experiments", "train_configs"])) and "a top-level name leaked")'
    env/bin/pip uninstall --quiet --yes torchtitan-like
    rm -r outputs
    echo "ok: $source"
done
