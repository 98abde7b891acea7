#!/usr/bin/env bash
# Installs pinned tools inside the checkout. A set that is up to date is left alone.
#
#   python   cfn-lint, sam, moto_server, ruff and mypy in .tools/venv/bin
#   node     the packages of infra/cdk
#   lint     actionlint and shellcheck in .tools/lint/bin
#   prometheus  the server in .tools/prometheus/bin, for the tests of gates and the exporter
#   promtool  in .tools/promtool/bin
#   terraform  tofu, tflint and the AWS provider in .tools/terraform
#   helm     in .tools/helm/bin
#   helm3    the older major version, in .tools/helm3/bin
#   argocd   Argo CD's CLI in .tools/argocd/bin
#   deny     cargo-deny in .tools/deny/bin
#   syft     in .tools/syft/bin, for the SBOM
#   hosts    containerd, runc, the CNI plugins and iptables in .tools/hosts, for make test-nodes
#   karpenter  tests/karpenter, built in .tools/karpenter/bin, with its definitions, for make test-karpenter
#   package  cargo-lambda, cargo-zigbuild and zig in .tools/package/bin
#
# With no argument: python, node and lint.
set -euo pipefail
cd "$(dirname "$0")/.."

LINTERS=(actionlint=1.7.12 shellcheck=0.11.0)
PROMETHEUS=prometheus=2.34.0
TERRAFORM=(opentofu=1.11.5 terraform-provider-aws=6.46.0 tflint=0.62.1)
HELM=kubernetes-helm=4.2.0
HELM3=kubernetes-helm=3.19.0
ARGOCD=argocd-cli=3.4.3
DENY=cargo-deny=0.19.0
SYFT=syft=1.44.0
HOST_PACKAGES=(containerd runc containernetworking-plugins iptables
  libip4tc2 libip6tc2 libxtables12 libmnl0 libnfnetlink0 libnetfilter-conntrack3 libnftnl11 libseccomp2)
PACKAGERS=(cargo-lambda==1.9.2 cargo-zigbuild==0.24.1 ziglang==0.17.1)

die() {
  echo "install-tools: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# once DIR PINS COMMAND...: runs COMMAND unless DIR was already built from PINS.
# The stamp holds the checkout's path too, since a moved virtual environment is broken.
once() {
  local dir=$1 stamp
  stamp="$(pwd -P) $2"
  shift 2
  if [ "$(cat "$dir/.installed" 2>/dev/null)" = "$stamp" ]; then return; fi
  echo "Installing $dir" >&2
  rm -rf "$dir"
  "$@"
  echo "$stamp" >"$dir/.installed"
}

make_venv() {
  local dir=$1 python=${PYTHON:-python3}
  shift
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    die "Python 3.10 or later is needed. Install it, or name it in PYTHON."
  "$python" -m venv "$dir"
  "$dir/bin/pip" install --quiet --no-compile --disable-pip-version-check "$@"
}

install_node_packages() {
  has npm || die "Node.js 20.19 or later is needed, with npm."
  (cd infra/cdk && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error)
}

# install_programs DIR NAME=VERSION...: from conda-forge, or else from PATH.
install_programs() {
  local dir=$1 tool
  shift
  for tool in micromamba mamba conda; do
    if has "$tool"; then
      "$tool" create --yes --quiet --prefix "$PWD/$dir" --override-channels -c conda-forge "$@" >/dev/null
      return
    fi
  done
  mkdir -p "$dir/bin"
  for tool in "${@%%=*}"; do
    tool=${tool#kubernetes-}
    tool=${tool%-cli}
    has "$tool" || die "$tool is missing. Install it (brew install $tool), or install micromamba."
    ln -s "$(command -v "$tool")" "$dir/bin/"
  done
}

# The provider comes from conda-forge too, so that the tests ask no registry. OpenTofu looks for it under its own name.
install_terraform() {
  has micromamba || has mamba || has conda || die "micromamba or conda is needed, for OpenTofu's AWS provider."
  install_programs .tools/terraform "${TERRAFORM[@]}"
  local provider mirrored
  provider=$(find .tools/terraform -type d -path '*/hashicorp/aws')
  mirrored=.tools/terraform/mirror/$(.tools/terraform/bin/tofu -chdir=infra/terraform providers -no-color |
    sed -n 's/.*provider\[\(.*\/aws\)\].*/\1/p' | head -n 1)
  mkdir -p "$(dirname "$mirrored")"
  mv "$provider" "$mirrored"
}

# unpack_packages DIR NAME...: Debian's packages are only unpacked, since installing them would add services.
# A NAME may be an apt pattern.
unpack_packages() {
  local dir=$PWD/$1 package
  shift
  local apt=(apt-get -qq -o "Dir::State::Lists=$dir/apt/lists" -o "Dir::Cache=$dir/apt/cache" -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$dir/apt/lists/partial" "$dir/apt/cache/archives/partial"
  "${apt[@]}" update
  (cd "$dir/apt" && "${apt[@]}" download "$@")
  for package in "$dir"/apt/*.deb; do dpkg-deb -x "$package" "$dir"; done
  rm -rf "$dir/apt"
}

install_host_programs() {
  has apt-get || die "the programs of real hosts come from Debian's packages, so apt-get is needed."
  unpack_packages .tools/hosts "${HOST_PACKAGES[@]}"
  local name
  for name in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi ".tools/hosts/usr/sbin/$name"; done
}

# conda-forge's Prometheus lacks it.
install_promtool() {
  mkdir -p .tools/promtool/bin
  if has promtool; then
    ln -s "$(command -v promtool)" .tools/promtool/bin/
    return
  fi
  has apt-get || die "promtool is missing. Install it (brew install prometheus)."
  # Later releases have it in a package of its own.
  unpack_packages .tools/promtool/unpacked '?or(?exact-name(promtool),?exact-name(prometheus))'
  mv .tools/promtool/unpacked/usr/bin/promtool .tools/promtool/bin/
  rm -rf .tools/promtool/unpacked
}

build_karpenter() {
  local out=$PWD/.tools/karpenter module
  mkdir -p "$out/definitions"
  tests/karpenter/go.sh build -ldflags='-s -w' -o "$out/bin/karpenter" .
  module=$(tests/karpenter/go.sh list -m -f '{{.Dir}}' sigs.k8s.io/karpenter)
  install -m 644 "$module"/pkg/apis/crds/karpenter.sh_node{pools,claims}.yaml tests/karpenter/ec2nodeclasses.yaml "$out/definitions"
}

[ $# -gt 0 ] || set -- python node lint
for name in "$@"; do
  case $name in
  python) once .tools/venv "$(cksum <scripts/test-tools.txt)" make_venv .tools/venv -r scripts/test-tools.txt ;;
  node) once infra/cdk/node_modules "$(cksum <infra/cdk/package-lock.json)" install_node_packages ;;
  lint) once .tools/lint "${LINTERS[*]}" install_programs .tools/lint "${LINTERS[@]}" ;;
  prometheus) once .tools/prometheus "$PROMETHEUS" install_programs .tools/prometheus "$PROMETHEUS" ;;
  promtool) once .tools/promtool "" install_promtool ;;
  terraform) once .tools/terraform "${TERRAFORM[*]}" install_terraform ;;
  helm) once .tools/helm "$HELM" install_programs .tools/helm "$HELM" ;;
  helm3) once .tools/helm3 "$HELM3" install_programs .tools/helm3 "$HELM3" ;;
  argocd) once .tools/argocd "$ARGOCD" install_programs .tools/argocd "$ARGOCD" ;;
  deny) once .tools/deny "$DENY" install_programs .tools/deny "$DENY" ;;
  syft) once .tools/syft "$SYFT" install_programs .tools/syft "$SYFT" ;;
  hosts) once .tools/hosts "${HOST_PACKAGES[*]}" install_host_programs ;;
  karpenter) once .tools/karpenter "$(cat tests/karpenter/* | cksum)" build_karpenter ;;
  package) once .tools/package "${PACKAGERS[*]}" make_venv .tools/package "${PACKAGERS[@]}" ;;
  *) die "unknown set '$name'. Choose from python, node, lint, prometheus, promtool, terraform, helm, helm3, argocd, deny, syft, hosts, karpenter and package." ;;
  esac
done
