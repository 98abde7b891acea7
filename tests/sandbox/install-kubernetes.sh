#!/usr/bin/env bash
# Installs etcd, kubectl and a Kubernetes control plane into .tools/, and prints the folder that holds them.
#
#   install-kubernetes.sh [VERSION]     such as 1.34.3; a conda tool also takes 1.29
#
# They come from conda-forge if micromamba, mamba or conda is present, and else from the official releases.
# KUBERNETES_RELEASES and ETCD_RELEASES name mirrors of those.
set -euo pipefail
cd "$(dirname "$0")/../.."

VERSION=${1:-1.34.3}
ETCD_VERSION=3.5.21
ETCD_RELEASES=${ETCD_RELEASES:-https://github.com/etcd-io/etcd/releases/download}
PREFIX=${TOOLS_DIR:-$PWD/.tools}/kubernetes-$VERSION

die() {
  echo "install-kubernetes: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# fetch URL FILE SHA256
fetch() {
  curl --fail --silent --show-error --location --retry 3 --output "$2" "$1"
  [ "$(sha256sum "$2" | cut -d' ' -f1)" = "$3" ] || die "$1 does not match its published checksum"
}

published() { curl --fail --silent --show-error --location --retry 3 "$1"; }

from_releases() {
  local arch name url sum
  [ "$(uname -s)" = Linux ] ||
    die "Kubernetes publishes its servers for Linux only. Install micromamba, set KUBEBUILDER_ASSETS, or run make test-unit."
  case $(uname -m) in
  x86_64) arch=amd64 ;;
  aarch64 | arm64) arch=arm64 ;;
  *) die "there is no release for $(uname -m). Set KUBEBUILDER_ASSETS." ;;
  esac
  mkdir -p "$PREFIX/bin"
  for name in kube-apiserver kube-controller-manager kube-scheduler kubectl; do
    url=${KUBERNETES_RELEASES:-https://dl.k8s.io/release}/v$VERSION/bin/linux/$arch/$name
    sum=$(published "$url.sha256" | cut -d' ' -f1)
    fetch "$url" "$PREFIX/bin/$name" "$sum"
    chmod +x "$PREFIX/bin/$name"
  done
  name=etcd-v$ETCD_VERSION-linux-$arch
  sum=$(published "$ETCD_RELEASES/v$ETCD_VERSION/SHA256SUMS" | awk -v file="$name.tar.gz" '$2 == file { print $1 }')
  fetch "$ETCD_RELEASES/v$ETCD_VERSION/$name.tar.gz" "$PREFIX/etcd.tar.gz" "$sum"
  tar -xzf "$PREFIX/etcd.tar.gz" -C "$PREFIX/bin" --strip-components 1 "$name/etcd"
  rm "$PREFIX/etcd.tar.gz"
}

install() {
  local tool
  for tool in micromamba mamba conda; do
    if [ -z "${KUBERNETES_RELEASES:-}" ] && has "$tool"; then
      "$tool" create --yes --quiet --prefix "$PREFIX" --override-channels -c conda-forge \
        "kubernetes-server=$VERSION" "kubernetes-client=$VERSION" etcd >&2
      return
    fi
  done
  from_releases
}

if [ ! -e "$PREFIX/.installed" ]; then
  echo "Installing $PREFIX" >&2
  rm -rf "$PREFIX"
  install
  touch "$PREFIX/.installed"
fi
echo "$PREFIX/bin"
