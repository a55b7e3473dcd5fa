# Usage: ROLE LINE WORKERS SELF COMMAND...
# LINE is the format of a worker's line in the hostfile, and SELF is the launcher's own line, if it has one.
set -eu
role=$1 line=$2 workers=$3 self=$4
shift 4

hostfile() {
  [ -z "$self" ] || echo "$self"
  i=0
  while [ "$i" -lt "$workers" ]; do
    printf "$line\n" "$i"
    i=$((i + 1))
  done
}

if [ -n "${MPI_POD_NAME-}" ]; then
  if [ "$role" = launcher ]; then
    hostfile >/etc/mpi/hostfile
    hosts=$(sed 's/[ :].*//' /etc/mpi/hostfile)
    # ssh tries a refused connection again, but not a name that does not resolve yet.
    for host in $hosts; do
      while command -v getent >/dev/null && ! getent hosts "$host" >/dev/null; do sleep 1; done
    done
    printf '#!/bin/sh\n' >/etc/mpi/discover_hosts.sh
    printf 'echo %s\n' $hosts >>/etc/mpi/discover_hosts.sh
    chmod +x /etc/mpi/discover_hosts.sh
  fi
  exec "$@"
fi

# Plain processes share one machine, so MPI sees one host, which has the slots and the GPUs of them all.
shared=${TMPDIR:-/tmp}/spanloom-mpi-$SPANLOOM_JOB_ID-$SPANLOOM_ATTEMPT-$MASTER_PORT
mkdir -m 700 "$shared" 2>/dev/null || true
if [ -L "$shared" ] || [ ! -O "$shared" ]; then
  echo "$shared is not this user's own folder" >&2
  exit 1
fi
echo "${CUDA_VISIBLE_DEVICES-}:${ROCR_VISIBLE_DEVICES-}" >"$shared/$SPANLOOM_WORKER"
[ "$role" = launcher ] || exec sleep 2147483647

trap 'rm -rf "$shared"' EXIT
trap : TERM
i=0
while [ "$i" -le "$workers" ]; do
  until [ -s "$shared/$i" ]; do sleep 0.1; done
  cat "$shared/$i" >>"$shared/gpus"
  i=$((i + 1))
done
gpus() { cut -d: -f"$1" "$shared/gpus" | tr , '\n' | awk 'NF && !seen[$0]++' | paste -sd, -; }
[ -z "$(gpus 1)" ] || export CUDA_VISIBLE_DEVICES="$(gpus 1)"
[ -z "$(gpus 2)" ] || export ROCR_VISIBLE_DEVICES="$(gpus 2)"

slots=${line##*[=:]} form=${line#"${line%%[ :]*}"}
echo "localhost${form%"$slots"}$((slots * $(hostfile | wc -l)))" >"$shared/hostfile"
for name in OMPI_MCA_orte_default_hostfile PRTE_MCA_prte_default_hostfile HYDRA_HOST_FILE I_MPI_HYDRA_HOST_FILE; do
  export "$name=$shared/hostfile"
done
unset OMPI_MCA_orte_set_default_slots
"$@"
