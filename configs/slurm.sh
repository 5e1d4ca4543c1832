#!/bin/bash
# A job script to edit by hand. `lit-dreambooth sbatch` writes one from the config.
#
#   sbatch configs/slurm.sh --config my.yaml --trainer.num_nodes 2 --trainer.devices 4
#
# --nodes is trainer.num_nodes. --ntasks-per-node and --gpus-per-node are trainer.devices.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# Ten minutes before the limit, the job saves and requeues itself.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules and activate the environment here.

exec srun --kill-on-bad-exit=1 lit-dreambooth fit "$@"
