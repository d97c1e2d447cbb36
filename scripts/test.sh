#!/usr/bin/env bash
# Installs what is missing, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh test
unset PYTHONDONTWRITEBYTECODE  # The tests start many processes, each of which would compile the package again.

"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
"$PYTHON" -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'
"$PYTHON" -m mypy
"$PYTHON" -m pytest -n auto --maxprocesses 8 --dist worksteal "$@"
