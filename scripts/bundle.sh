#!/usr/bin/env bash
# Wraps built zips into release files that deploy without Rust:
#   offramp-lambda-ARCH.tar.gz      the zips and the SAM template
#   offramp-terraform-ARCH.tar.gz   the module with the zips inside
#   offramp-cdk-VERSION.tgz         the construct with the zips inside (x86_64 only)
# Usage: scripts/bundle.sh x86_64|arm64 [ZIP_DIR [OUT_DIR [lambda|terraform|cdk]]]
set -euo pipefail
cd "$(dirname "$0")/.."

architecture=${1:-} zips=${2:-target/lambda} out=${3:-dist} kinds=${4:-lambda terraform cdk}
case $architecture in
x86_64 | arm64) ;;
*)
  echo "bundle: the architecture must be x86_64 or arm64, not '$architecture'" >&2
  exit 2
  ;;
esac

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$out"

copy_zips() {
  local name
  for name in offramp-intake offramp-worker offramp-sweeper; do
    mkdir -p "$1/$name"
    cp "$zips/$name/bootstrap.zip" "$1/$name/"
  done
}

bundle_lambda() {
  local bundle=offramp-lambda-$architecture
  copy_zips "$stage/$bundle"
  cp LICENSE "$stage/$bundle/"
  # The template allows only the zips' architecture, so an upgrade cannot keep another by mistake.
  sed -e 's|CodeUri: ../../target/lambda/|CodeUri: |' \
    -e "s|Default: x86_64|Default: $architecture|" \
    -e "s|AllowedValues: \[x86_64, arm64\]|AllowedValues: [$architecture]|" \
    infra/sam/template.yaml >"$stage/$bundle/template.yaml"
  tar -czf "$out/$bundle.tar.gz" -C "$stage" "$bundle"
}

bundle_terraform() {
  local bundle=offramp-terraform-$architecture
  copy_zips "$stage/$bundle/lambda/$architecture"
  cp -R LICENSE infra/terraform/*.tf infra/terraform/examples infra/terraform/tests "$stage/$bundle/"
  tar -czf "$out/$bundle.tar.gz" -C "$stage" "$bundle"
}

bundle_cdk() {
  [ "$architecture" = x86_64 ] || return 0
  scripts/install-tools.sh node
  npm --prefix infra/cdk run --silent build
  copy_zips "$stage/cdk/lambda/$architecture"
  mkdir "$stage/cdk/dist"
  cp -R infra/cdk/dist/lib "$stage/cdk/dist/"
  cp LICENSE infra/cdk/package.json "$stage/cdk/"
  npm pack --silent --ignore-scripts --pack-destination "$out" "$stage/cdk" >/dev/null
}

for kind in $kinds; do
  "bundle_$kind"
done
