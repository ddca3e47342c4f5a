#!/usr/bin/env bash
# Checks every node of the job, and prints which ones differ. Arguments go to `memprobe check`:
#
#   sbatch --nodes=32 --exclusive memprobe.sbatch --require torch
#
# The nodes' reports stay in memprobe-JOBID.reports. The job fails when a node differs, fails or does not report.
#SBATCH --job-name=memprobe
#SBATCH --ntasks-per-node=1
#SBATCH --time=30
#SBATCH --output=memprobe-%j.out
set -u
memprobe=${MEMPROBE:-memprobe}
reports=memprobe-$SLURM_JOB_ID.reports

# A node with a finding exits 1, which must not end the others.
srun --label --kill-on-bad-exit=0 --wait=0 "$memprobe" check --json "$@" >"$reports"
checked=$?
"$memprobe" compare "$reports" --hosts "$(scontrol show hostnames)" || exit
exit "$checked"
