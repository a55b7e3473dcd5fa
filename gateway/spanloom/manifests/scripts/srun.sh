# Starts this node's share of a step's tasks. Every node runs the script, so every node comes here.
nodes='' tasks='' per_node='' named='' gpus=${SLURM_GPUS_PER_TASK-}
while [[ ${1-} == -* ]]; do
  option=$1 value=''
  shift
  case $option in
  --) break ;;
  --*=*) value=${option#*=} option=${option%%=*} ;;
  -[NnwcCDeGJmopqtAx] | --nodes | --ntasks | --*-per-* | --nodelist | --gres | --gpus | --mem | --mpi | --jobid | \
    --output | --error | --time | --job-name | --partition | --account | --export | --*[-_]bind | --distribution | \
    --container-image | --container-mounts | --container-name | --container-workdir | --hint | --wait)
    value=$1
    shift
    ;;
  -[Nnw]*) value=${option:2} option=${option:0:2} ;;
  esac
  case $option in
  -N | --nodes) nodes=${value%-*} ;;
  -n | --ntasks) tasks=$value ;;
  --ntasks-per-node | --tasks-per-node) per_node=$value ;;
  -w | --nodelist) named=$value ;;
  --gpus-per-task) gpus=${value##*:} ;;
  esac
done

IFS=, read -ra names <<<"${named:-$SLURM_JOB_NODELIST}"
nodes=${nodes:-${#names[@]}}
if [ -n "$per_node" ]; then
  tasks=${tasks:-$((nodes * per_node))}
else
  tasks=${tasks:-$SLURM_NTASKS}
fi
((nodes <= tasks)) || nodes=$tasks

# Scripts ask the first node for its address in this way, and each node needs the answer.
if [[ $nodes == 1 && ${names[0]} == "$SLURM_LAUNCH_NODE_IPADDR" && $1 == hostname && ${2-} =~ ^(-[iI]|--ip-address)$ ]]; then
  echo "${names[0]}"
  exit
fi

for ((node = 0; node < nodes; node++)); do [ "${names[node]}" != "$SLURMD_NODENAME" ] || break; done
((node < nodes)) || exit 0
share=$((tasks / nodes)) extra=$((tasks % nodes))
first=$((node * share + (node < extra ? node : extra))) count=$((share + (node < extra)))
export SLURM_NTASKS=$tasks SLURM_NPROCS=$tasks SLURM_STEP_NUM_TASKS=$tasks SLURM_NODEID=$node
export SLURM_NNODES=$nodes SLURM_STEP_NUM_NODES=$nodes SLURM_STEP_NODELIST=${named:-$SLURM_JOB_NODELIST}
export SLURM_NTASKS_PER_NODE=$((share + (extra > 0))) SLURM_TASKS_PER_NODE="$share(x$((nodes - extra)))"
((extra == 0)) || SLURM_TASKS_PER_NODE="$((share + 1))(x$extra),$SLURM_TASKS_PER_NODE"

# With GPUs per task, each task sees only its own. A pod's are numbered from zero.
visible=CUDA_VISIBLE_DEVICES
[ -z "${ROCR_VISIBLE_DEVICES-}" ] || visible=ROCR_VISIBLE_DEVICES
IFS=, read -ra devices <<<"${!visible:-$(seq -s, 0 $((${SLURM_GPUS_ON_NODE:-1} - 1)))}"
started=()
for ((task = 0; task < count; task++)); do
  if ((${gpus:-0} > 0)); then
    own=${devices[*]:task*gpus:gpus}
    export "$visible=${own// /,}"
  fi
  SLURM_PROCID=$((first + task)) SLURM_LOCALID=$task "$@" <&0 &
  started+=($!)
done
worst=0
for task in "${started[@]}"; do
  wait "$task"
  status=$?
  ((status <= worst)) || worst=$status
done
exit "$worst"
