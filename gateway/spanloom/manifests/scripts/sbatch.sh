# Usage: SRUN SCRIPT every|first FOLDER ARRAY_INDICES
# Runs an sbatch script on one node, with Slurm's variables and with stand-ins for srun and scontrol.
[ "$3" = every ] || [ "$NODE_RANK" = 0 ] || exit 0
own=$(mktemp -d) || exit
trap 'rm -rf "$own"' EXIT
printf '#!/usr/bin/env bash\n%s' "$1" >"$own/srun"
printf '%s' "$2" >"$own/job"
cat >"$own/scontrol" <<'END'
#!/bin/sh
case "$1 $2" in
"show hostname"*) echo "${3:-$SLURM_JOB_NODELIST}" | tr , '\n' ;;
*) echo "scontrol $1: only 'show hostnames' is available" >&2 && exit 1 ;;
esac
END
chmod +x "$own"/*
export PATH=$own:$PATH SLURM_SUBMIT_DIR=$PWD
cd "$4" || exit

# Only the first node's name can be reached, which is the one that scripts meet at.
nodes=("${MASTER_ADDR:-127.0.0.1}")
for ((node = 1; node < SLURM_NNODES; node++)); do nodes+=("worker-$node"); done
list=${nodes[*]}
export SLURM_JOB_NODELIST=${list// /,} SLURM_NODELIST=${list// /,} SLURMD_NODENAME=${nodes[NODE_RANK]}
export SLURM_NODEID=$NODE_RANK SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_LAUNCH_NODE_IPADDR=${nodes[0]}
# Scripts do arithmetic on the id, to choose a port.
read -r id _ < <(printf %s "$SPANLOOM_JOB_ID" | cksum)
export SLURM_JOB_ID=$id SLURM_JOBID=$id SLURM_RESTART_COUNT=$((SPANLOOM_ATTEMPT - 1))
if [ -n "$5" ]; then
  read -ra indices <<<"$5"
  export SLURM_ARRAY_TASK_ID=${indices[SPANLOOM_ARRAY_INDEX]} SLURM_ARRAY_TASK_COUNT=${#indices[@]}
  export SLURM_ARRAY_TASK_MIN=${indices[0]} SLURM_ARRAY_TASK_MAX=${indices[${#indices[@]} - 1]}
fi
# Slurm sets none of these, and a program that finds them would not read Slurm's.
unset NODE_RANK WORLD_SIZE PET_NNODES PET_NODE_RANK PET_NPROC_PER_NODE

# The script gets a process group of its own, so that SIGTERM reaches its tasks once and they have time to save.
set -m
"$own/job" &
job=$!
set +m
trap 'stopping=1; kill -TERM -- "-$job"' TERM
wait "$job"
status=$?
while [ -n "${stopping-}" ] && kill -0 -- "-$job" 2>/dev/null; do sleep 0.2; done
exit "$status"
