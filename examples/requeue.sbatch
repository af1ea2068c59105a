#!/bin/bash
# Trains on two machines, and goes back into the queue whenever its time runs out:
#
#   sbatch examples/requeue.sbatch --gin_file=experiments/scst_coco.gin --data=coco --workdir=runs/coco \
#       --gin_bindings='SHARDS=8'
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, Slurm signals the tasks. They finish their step, save, and exit with 138.
#SBATCH --signal=USR1@300

srun python -m purestep.main "$@"
status=$?
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
