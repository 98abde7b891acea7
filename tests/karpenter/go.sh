#!/usr/bin/env bash
# go.sh COMMAND ARGUMENTS...: runs a command of Go's on this module.
# Karpenter is slow to compile, so all commands share the cheapest flags, and with them the build cache.
set -euo pipefail
cd "$(dirname "$0")"

if ! command -v go >/dev/null; then
  echo "Go $(sed -n 's/^go //p' go.mod) or later is needed, for the tests with Karpenter." >&2
  exit 1
fi
exec go "$1" -trimpath -gcflags='all=-N -l -dwarf=false' "${@:2}"
