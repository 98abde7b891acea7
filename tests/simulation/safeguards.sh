#!/usr/bin/env bash
# Shows that the simulation's checks can fail. Each patch in safeguards/ takes one safeguard out of a scratch
# copy of the source, and is named after the rule that must then be reported as broken.
# With --check it only shows that every patch still applies, which takes no build.
set -euo pipefail

cd "$(dirname "$0")/../.."

apply() {
  local file=$1
  shift
  patch -p1 -s -f -F0 --no-backup-if-mismatch "$@" < "$file" && return
  echo "$file does not apply: the code has moved, so move the patch with it" >&2
  return 2
}

if [ "${1:-}" = --check ]; then
  stale=0
  for file in tests/simulation/safeguards/*.patch; do
    apply "$file" --dry-run || stale=2
  done
  exit $stale
fi

root=$PWD
scratch=$root/target/safeguards
rm -rf "$scratch/source"
mkdir -p "$scratch/source"
git ls-files -z --cached --others --exclude-standard | tar -c --null -T - -f - | tar -x -m -f - -C "$scratch/source"
cd "$scratch/source"
export CARGO_TARGET_DIR=$scratch/target

[ $# -gt 0 ] || set -- tests/simulation/safeguards/*.patch
missed=0
for file in "$@"; do
  name=$(basename "$file" .patch)
  rule=$((10#${name%%-*}))
  apply "$file"
  cargo build --quiet -p offramp-simulation --bin soak 2> "$scratch/build.log" || { cat "$scratch/build.log" >&2; exit 2; }
  # A patch for NodePools or moves names the seeds that have them.
  seeds=$(sed -n 's/^Seeds: //p' "$file")
  # shellcheck disable=SC2086
  caught=$("$CARGO_TARGET_DIR/debug/soak" ${seeds:---first-seed 0} --histories 3000 --no-stories --threads 1 --rule "$rule" 2> /dev/null | grep '^FAILED' || true)
  if [ -n "$caught" ]; then
    echo "caught $name: ${caught#FAILED }"
  else
    echo "MISSED $name"
    missed=1
  fi
  apply "$file" -R
done
exit $missed
