# The first process of a sandbox: sandbox.sh "HIERARCHY..." COMMAND...
set -eu
hierarchies=$1
shift

# Of the machine's cgroups, only the sandbox's own are in reach.
umount --recursive --lazy /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs cgroups /sys/fs/cgroup
for hierarchy in $hierarchies; do
  mkdir "/sys/fs/cgroup/$hierarchy"
  mount -t cgroup -o "$hierarchy" cgroup "/sys/fs/cgroup/$hierarchy"
done

# The kernel's settings are read-only, but for those of the network namespace.
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys

for folder in /run /var/cache /var/lib /var/log /var/tmp; do
  mount -t tmpfs private "$folder"
done

# Not `exec`, so that the shell stays to reap orphans.
"$@"
exit
