# A node's init system, in the node's sandbox: node.sh NAME ADDRESS FOLDER
set -eu
name=$1 address=$2 folder=$3

hostname "$name"
mount --bind "$folder/lib" /var/lib
mount --bind "$folder/log" /var/log
mount --bind /dev/null /etc/resolv.conf
mount --make-rshared /

# A kubelet insists on these values, which are the whole machine's. It is shown files that hold them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done

containerd --config "$folder/containerd.toml" &>>"$folder/containerd.log" &
kube-proxy --config "$folder/kube-proxy.json" &>>"$folder/kube-proxy.log" &

while sleep 0.5; do
  [[ -S /run/containerd/containerd.sock && ! -e $folder/kubelet.off ]] || continue
  kubelet --config "$folder/kubelet.json" --kubeconfig "$folder/../admin.kubeconfig" --node-ip "$address" || true
done &>"$folder/kubelet.log"
