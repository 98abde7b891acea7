#!/usr/bin/env bash
# Builds target/lambda/offramp-NAME/bootstrap.zip for the three functions.
# Usage: scripts/package.sh x86_64|arm64
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-} in
x86_64) set -- ;;
arm64) set -- --arm64 ;;
*)
  echo "package: the architecture must be x86_64 or arm64, not '${1:-}'" >&2
  exit 2
  ;;
esac

if ! command -v cargo-lambda >/dev/null; then
  scripts/install-tools.sh package
  PATH=$PWD/.tools/package/bin:$PATH
fi

# AWS-LC would spend tens of milliseconds of each cold start on gathering the processor's timing jitter.
# Without it, random numbers are seeded by the kernel, and by the processor's generator where it has one.
export AWS_LC_SYS_NO_JITTER_ENTROPY=1

cargo lambda build --release --output-format zip -p offramp-intake -p offramp-worker -p offramp-sweeper "$@"
