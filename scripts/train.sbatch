#!/usr/bin/env bash
# `jaxvideo train` on Slurm, going on in a new allocation when this one's time runs out:
#
#     sbatch --nodes 8 --gpus-per-node 8 --time 4:00:00 scripts/train.sbatch --config run.yaml
#
# Arguments that start with the word `preprocess` run that command instead.
#
#SBATCH --job-name=jaxvideo
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600

[[ $1 == train || $1 == preprocess ]] || set -- train "$@"

# The warning before the time limit reaches only the tasks. If this shell gets SIGTERM too, the job was cancelled, or
# was preempted and is Slurm's to requeue. The trap also keeps the shell waiting while the tasks save.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

# A crash is retried in this allocation: the next start resumes, and avoids a kernel that aborted or hung.
for attempt in 1 2 3 4; do
  # The first task to exit must not take the others down while they save.
  srun --kill-on-bad-exit=0 jaxvideo "$@"
  status=$?
  if [[ $status == 0 || $status == 2 || $status == 143 || $ended_by_slurm == true ]]; then
    break
  fi
  echo "Attempt $attempt of 4 failed with status $status." >&2
done

if [[ $status == 143 && $ended_by_slurm == false ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
