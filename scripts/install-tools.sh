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
#   package  cargo-lambda, cargo-zigbuild and zig in .tools/package/bin
#
# With no argument: python, node and lint.
set -euo pipefail
cd "$(dirname "$0")/.."

LINTERS=(actionlint=1.7.12 shellcheck=0.11.0)
PROMETHEUS=prometheus=2.34.0
TERRAFORM=(opentofu=1.11.5 terraform-provider-aws=6.46.0 tflint=0.62.1)
HELM=kubernetes-helm=4.2.0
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

# conda-forge's Prometheus lacks it. Debian's package is only unpacked, since installing it would add a service.
install_promtool() {
  mkdir -p .tools/promtool/bin
  if has promtool; then
    ln -s "$(command -v promtool)" .tools/promtool/bin/
    return
  fi
  has apt-get || die "promtool is missing. Install it (brew install prometheus)."
  local dir=$PWD/.tools/promtool
  local apt=(apt-get -qq -o "Dir::State::Lists=$dir/lists" -o "Dir::Cache=$dir/cache" -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$dir/lists/partial" "$dir/cache/archives/partial"
  "${apt[@]}" update
  # Later releases have it in a package of its own.
  (cd "$dir" && { "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus; })
  dpkg-deb -x "$dir"/*.deb "$dir/unpacked"
  mv "$dir/unpacked/usr/bin/promtool" "$dir/bin/"
  rm -rf "$dir"/*.deb "$dir/unpacked" "$dir/lists" "$dir/cache"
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
  package) once .tools/package "${PACKAGERS[*]}" make_venv .tools/package "${PACKAGERS[@]}" ;;
  *) die "unknown set '$name'. Choose from python, node, lint, prometheus, promtool, terraform, helm and package." ;;
  esac
done
