#!/usr/bin/env bash
# One host in a bed: containerd, a kubelet and kube-proxy at 10.77.0.NUMBER, with pods in 10.244.NUMBER.0/24.
# SIGKILL ends all of it. src/hosts/mod.rs starts it.
set -euo pipefail
: "${NUMBER:?}" "${NAME:?}" "${PROVIDER_ID:?}" "${LABELS:?}" "${KUBECONFIG:?}" "${DISK:?}" "${TOOLS:?}" "${OFFRAMP_BED:?}"
host=host$NUMBER

if [[ $$ != 1 ]]; then
  ip netns add "$host"
  ip link add "$host" type veth peer eth0 netns "$host"
  ip link set "$host" master hub up
  # The cgroup that it is in when it unshares becomes its root.
  for hierarchy in /run/cgroups/*; do
    mkdir "$hierarchy/$host"
    echo $$ >"$hierarchy/$host/cgroup.procs"
  done
  exec unshare --mount --uts --ipc --cgroup --pid --mount-proc --kill-child nsenter "--net=/run/netns/$host" "$0"
fi

echo "$NAME" >/proc/sys/kernel/hostname
ip link set lo up
ip address add "10.77.0.$NUMBER/24" dev eth0
ip link set eth0 up
ip route add 10.96.0.0/16 dev eth0
for peer in {2..40}; do
  [[ $peer == "$NUMBER" ]] || echo "route add 10.244.$peer.0/24 via 10.77.0.$peer"
done | ip -batch -
echo 1 >/proc/sys/net/ipv4/ip_forward
# A Service with no endpoint must refuse every request. One that met silence would be sent again, and might pass.
echo 0 >/proc/sys/net/ipv4/icmp_ratemask
for link in all eth0; do echo 0 >"/proc/sys/net/ipv4/conf/$link/send_redirects"; done

# Its own cgroups are all that it can see.
umount --lazy /sys
mount -t sysfs -o ro sys /sys
mount -t tmpfs cgroup /sys/fs/cgroup
for hierarchy in /run/cgroups/*; do
  mkdir "/sys/fs/cgroup/${hierarchy##*/}"
  mount --bind "$hierarchy/$host" "/sys/fs/cgroup/${hierarchy##*/}"
done
umount --lazy /run
mount -t tmpfs run /run

# Only /proc/sys/net belongs to the namespace, so the rest is read-only. The kubelet gets copies of what it would set.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  copy=$(mktemp -p /run)
  echo "${setting#*=}" >"$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done
mount --bind /dev/null /dev/kmsg

mkdir -p "$DISK"/{lib,log} /run/cni
mount --bind "$DISK/lib" /var/lib
mount --bind "$DISK/log" /var/log
mount -o remount,bind,ro /
mount --make-rshared /

libraries=$(echo "$TOOLS"/usr/lib/*-linux-gnu)
export TMPDIR=/run PATH=$TOOLS/usr/bin:$TOOLS/usr/sbin:$PATH LD_LIBRARY_PATH=$libraries XTABLES_LIBDIR=$libraries/xtables
: >/run/resolv.conf
cat >/run/cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.$NUMBER.0/24"}}]}
END
cat >/run/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/app:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "$TOOLS/usr/lib/cni", conf_dir = "/run/cni"}
END
# The machine's disk, memory and limits are not the kubelet's to manage.
cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
providerID: $PROVIDER_ID
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
enforceNodeAllocatable: []
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100
resolvConf: /run/resolv.conf
volumePluginDir: /var/lib/volume-plugins
END

containerd --config /run/containerd.toml --log-level warn &
for _ in {1..600}; do
  if [[ -S /run/containerd/containerd.sock ]]; then break; fi
  sleep 0.1
done
ctr --namespace k8s.io images import "$OFFRAMP_BED/image.tar"
"$KUBELET" --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "10.77.0.$NUMBER" --node-labels "$LABELS" &
"$KUBE_PROXY" --kubeconfig "$KUBECONFIG" --proxy-mode iptables --cluster-cidr 10.244.0.0/16 --oom-score-adj 0 \
  --conntrack-max-per-core 0 --iptables-localhost-nodeports=false &
# If one of the three ends, so does the host, and the sandbox reports it.
wait -n
