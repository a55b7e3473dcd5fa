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

# Plain processes share one machine and have no host names, so a named pipe to each takes the place of ssh.
pipes=${TMPDIR:-/tmp}/spanloom-mpi-$SPANLOOM_JOB_ID-$SPANLOOM_ATTEMPT-$MASTER_PORT
mkdir -m 700 "$pipes" 2>/dev/null || true
if [ -L "$pipes" ] || [ ! -O "$pipes" ]; then
  echo "$pipes is not this user's own folder" >&2
  exit 1
fi
export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=127.0.0.0/8 OMPI_MCA_pml=ob1
export TMPDIR="$pipes/$SPANLOOM_WORKER"
mkdir "$TMPDIR"

if [ "$role" = worker ]; then
  mkfifo "$TMPDIR/pipe"
  exec 3<>"$TMPDIR/pipe"
  while read -r request <&3; do sh "$request" 3<&- & done
fi

trap 'rm -rf "$pipes"' EXIT
trap : TERM
line="worker-%d${line#"${line%%[ :]*}"}"
[ -z "$self" ] || self="localhost${self#"${self%%[ :]*}"}"
hostfile >"$pipes/hostfile"
cat >"$pipes/agent" <<'AGENT'
#!/bin/sh
until [ "${1#worker-}" != "$1" ]; do shift; done
worker=${0%/*}/$((${1#worker-} + 1))
shift
until [ -p "$worker/pipe" ]; do sleep 0.1; done
echo "$*" >"$worker/request.$$"
echo "$worker/request.$$" >"$worker/pipe"
AGENT
chmod +x "$pipes/agent"
export OMPI_MCA_orte_default_hostfile="$pipes/hostfile" PRTE_MCA_prte_default_hostfile="$pipes/hostfile"
export OMPI_MCA_plm_rsh_agent="$pipes/agent" PRTE_MCA_plm_ssh_agent="$pipes/agent"
export OMPI_MCA_plm_rsh_no_tree_spawn=1 PRTE_MCA_plm_ssh_no_tree_spawn=1
"$@"
