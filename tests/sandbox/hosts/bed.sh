#!/usr/bin/env bash
# bed.sh COMMAND...: furnishes new namespaces with a bridge, cgroups and the one image, and runs COMMAND in them.
# There is no route out. src/hosts/bed.rs starts it, in a scratch folder.
set -euo pipefail
: "${CGROUPS:?}" "${APP:?}" "${BRIDGE:?}" "${CLIENT:?}"
[[ $$ == 1 ]] || { echo "bed.sh must be the first process of new namespaces" >&2 && exit 1; }

mount -t tmpfs run /run
while read -r cgroup; do
  hierarchy=/run/cgroups/$(cut -d/ -f5 <<<"$cgroup")
  if [[ -e $cgroup/cpuset.cpus ]]; then
    for file in cpuset.{cpus,mems}; do cat "$cgroup/../$file" >"$cgroup/$file"; done
    echo 1 >"$cgroup/cgroup.clone_children"
  fi
  # On a busy machine, the control plane and the hosts get one share together, so that neither starves the other.
  if [[ -e $cgroup/cpu.shares ]]; then
    echo 2048 >"$cgroup/cpu.shares"
    echo $$ >"$cgroup/cgroup.procs"
  fi
  mkdir -p "$hierarchy"
  mount --bind "$cgroup" "$hierarchy"
done <<<"$CGROUPS"
umount --lazy /sys
mount -t sysfs -o ro sys /sys

ip link set lo up
# Without an address of its own, a bridge takes that of a port, and changes it when the port goes.
ip link add hub address 02:00:00:00:00:01 type bridge
ip address add "$BRIDGE/24" dev hub
ip address add "$CLIENT/24" dev hub
ip link set hub up

mkdir -p image/root
cp "$APP" image/root/app
ldd "$APP" | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory image/root
tar -C image/root -cf image/layer.tar .
cat >image/config.json <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux", "config": {"Entrypoint": ["/app"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum image/layer.tar | cut -d' ' -f1)"]}}
END
echo '[{"Config": "config.json", "RepoTags": ["localhost/app:1"], "Layers": ["layer.tar"]}]' >image/manifest.json
tar -C image -cf image.tar manifest.json config.json layer.tar

# Whatever happens, a bed ends after a quarter of an hour.
OFFRAMP_BED=$PWD TMPDIR=$PWD exec timeout --foreground --signal KILL 900 "$@"
