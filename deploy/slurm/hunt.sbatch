#!/bin/sh
# Splits a hunt over a job array. Each task writes its part as hunt/TASK.jsonl, and fails if that has a finding.
#   sbatch --array=1-16 hunt.sbatch --import mylib --minutes 30 --baseline known/
#SBATCH --job-name=memprobe-hunt
#SBATCH --array=1-8
#SBATCH --cpus-per-task=4
set -eu

mkdir -p hunt
exec "${MEMPROBE:-memprobe}" hunt --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" --format jsonl \
  --output "hunt/$SLURM_ARRAY_TASK_ID.jsonl" "$@"
