#!/usr/bin/env bash
# Runs one stage as three Slurm jobs: its plan, an array of TASKS tasks, and one that finishes it.
#
#   examples/slurm.sh 64 encode samples -o encoded --model HuggingFaceTB/SmolVLM-256M-Instruct
#
# Give sbatch the partition, account and time in SBATCH_* variables, and the cores in CPUS.
# Nothing runs on the login node: even the plan loads the model and decodes samples.
set -euo pipefail
tasks=$1
shift

first=mmprep line=mmprep
for word; do
    quoted=" '${word//\'/\'\\\'\'}'"
    first+=$quoted
    # The plan acts on this one. The last step would do it again, alone.
    [ "$word" = --retry-rejects ] || line+=$quoted
done

submit() { sbatch --parsable --kill-on-invalid-dep=yes --cpus-per-task="${CPUS:-16}" "$@"; }
plan=$(submit --wrap="$first --plan")
planned=afterok:${plan%%;*}
# If there are fewer parts than tasks, the other tasks find nothing to do.
array=$(submit --dependency="$planned" --requeue --array="0-$((tasks - 1))" \
    --wrap="$line --part \$SLURM_ARRAY_TASK_ID/$tasks")
# After any ending of the array: it also runs the parts that a failed task left.
submit --dependency="$planned,afterany:${array%%;*}" --wrap="$line"
