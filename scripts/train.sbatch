#!/usr/bin/env bash
# A Slurm job that saves before its time limit and then requeues itself, until the run is done. From the checkout:
#
#   CONFIG_FILE=my.toml sbatch --nodes 16 scripts/train.sbatch --training.steps 100000
#
# Add your partition and account. The number after USR1@ is the seconds left for the last step and the save.
#SBATCH --job-name=pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export MAX_RESTARTS=${MAX_RESTARTS:-3}
source scripts/setup.sh ""  # Once, and not on every host.

# Slurm sends the warning to this shell alone (B:), and srun passes it on to the launcher on each host.
out_of_time=false
trap 'out_of_time=true; kill -USR1 $!' USR1
srun --ntasks-per-node=1 ./run_train.sh "$@" &
step=$!

# A signal cuts `wait` short, so wait until the step has really ended.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if $out_of_time && ((status != 2)); then  # 2 is a bad config, which would only fail again.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
