#!/usr/bin/env bash
# Train, on one host or as one of many. Settings are overridden as --section.key value; --help lists them.
#
#   ./run_train.sh
#   NGPU=4 CONFIG_FILE=my.toml ./run_train.sh --training.steps 100
#
# The variables are NGPU, CONFIG_FILE, LOG_RANK, TRAIN_FILE, MAX_RESTARTS, COMM_MODE, NNODES and RDZV_*.
# docs/launching.md explains them.
set -euo pipefail

# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "${BASH_SOURCE[0]}")")/scripts/setup.sh" ""
exec "$PYTHON" -m torchtitan_like train --from-environment "$@"
