#!/bin/bash
# Runs a training program under Slurm, and puts the job back in the queue when its time is nearly up.
#
#     sbatch examples/slurm_requeue.sh python examples/preemptible.py /scratch/me/run --grace 100
#
# srun starts the ranks itself: torchrun would hide their exit status.
# Each rank gets one GPU and eight cores. Change that below, and delete the line for GPUs if your partition has none.
# A node's ranks all see its GPUs, so a program picks its own by LOCAL_RANK.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

REQUEUE_ME=75
# This script runs on the first node, as rank 0 does.
export MASTER_ADDR=${MASTER_ADDR:-$SLURMD_NODENAME}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# Some releases of Slurm do not pass --cpus-per-task on to srun, which then binds each rank to one core.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

step='' warned='' terminated=''
# With B:, the warning reaches only this shell. srun passes it on to the ranks.
trap 'warned=1; [[ $step ]] && kill -USR1 "$step" 2>/dev/null' USR1
# Slurm sends SIGTERM to the ranks too. It requeues a preempted job itself, and a cancelled one must stay cancelled.
trap 'terminated=1' TERM

# In the background, because bash runs no trap while a command is in the foreground.
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec "$@"' rank "$@" &
step=$!
# Polled, because bash loses the status if a signal interrupts `wait` just as srun ends.
while kill -0 "$step" 2>/dev/null; do sleep 0.2; done
wait "$step"
status=$?

# A rank that is warned before it has made its Checkpointer dies of the signal.
if [[ ! $terminated ]] && [[ $status == "$REQUEUE_ME" || ($warned && $status != 0) ]]; then
    echo "the job stopped with status $status; requeueing it"
    scontrol requeue "$SLURM_JOB_ID" || echo "scontrol failed; submit the job again to resume it" >&2
fi
exit "$status"
