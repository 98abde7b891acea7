#!/usr/bin/env bash
# Builds dist/offramp-TARGET.tar.gz, the CLI for one of Rust's targets.
# Usage: scripts/package-cli.sh TARGET
set -euo pipefail
cd "$(dirname "$0")/.."

# That of RHEL 8. Zig links against it, whatever the building machine has.
GLIBC=2.28

target=${1:?name a target, such as x86_64-unknown-linux-gnu}
case $target in
*-linux-*)
  scripts/install-tools.sh package
  PATH=$PWD/.tools/package/bin:$PATH cargo zigbuild --locked --release --target "${target/%gnu/gnu.$GLIBC}" -p offramp
  ;;
*) cargo build --locked --release --target "$target" -p offramp ;;
esac
mkdir -p dist
tar -czf "dist/offramp-$target.tar.gz" LICENSE -C "target/$target/release" offramp
