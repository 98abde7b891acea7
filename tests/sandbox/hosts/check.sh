#!/usr/bin/env bash
# Says why real hosts cannot run on this machine. With --cgroups, prints the cgroup of the caller in each hierarchy.
set -euo pipefail

die() {
  echo "Real nodes cannot run here: $*" >&2
  exit 1
}

[ "$(uname -s)" = Linux ] || die "they need Linux, and this is $(uname -s). make test runs without them."
[ "$(id -u)" = 0 ] || die "they need root, to make namespaces and cgroups. make test runs without them."
for controller in cpu cpuacct cpuset memory devices freezer pids; do
  grep -Eq "[:,]${controller}[:,]" /proc/self/cgroup ||
    die "they need cgroup v1, and no v1 hierarchy has the $controller controller. cgroup v2 is not supported." \
      "Use a machine that was booted with systemd.unified_cgroup_hierarchy=0."
done
for program in ip:iproute2 unshare:util-linux nsenter:util-linux; do
  command -v "${program%:*}" >/dev/null || die "${program%:*} is missing. Install ${program#*:}."
done
unshare --net --mount --pid --cgroup --fork true ||
  die "root may not make namespaces. In a container, run it privileged."

while IFS=: read -r _ controllers path; do
  [ -n "$controllers" ] || continue
  cgroup=/sys/fs/cgroup/${controllers#name=}$path
  [ -w "$cgroup" ] || die "the cgroup $cgroup is missing or read-only. Mount each v1 hierarchy under /sys/fs/cgroup."
  if [ "${1:-}" = --cgroups ]; then echo "$cgroup"; fi
done </proc/self/cgroup
