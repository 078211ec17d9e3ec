#!/bin/bash
# A job that goes back in the queue when it is preempted or its time runs out, and then resumes.
#
#   sbatch examples/slurm.sh --config configs/enwik8.toml --workdir /shared/runs/enwik8
#
# A preempted job has time to save only if its partition or QOS has a GraceTime, which is 0 by default.
# Without one it may be killed first, and then resumes from its last checkpoint.
#
# Not run under Slurm: it has been tried only with stand-ins for srun and scontrol.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300

# Slurm sends SIGTERM to the tasks five minutes before the time limit, and on preemption to this script too.
# The script must outlive them, since they save a checkpoint first.
trap : TERM
# In some versions of Slurm, srun does not inherit the number of CPUs.
SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK" srun relpos train --detect-cluster "$@"
status=$?

# 143 is relpos's status for "saved, and stopped early". A cancelled job ends so too, and Incomplete leaves that one be.
if [ "$status" -eq 143 ]; then
  scontrol requeue Incomplete "$SLURM_JOB_ID"
fi
exit "$status"
