#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --time=00:10:00

srun bash -c 'echo "node $SLURM_NODEID of $SLURM_NNODES"'
