#!/usr/bin/env bash
# Runs libFuzzer on each parser, under a cap on memory and on the time for one input.
# Usage: scripts/fuzz.sh SECONDS_EACH [PARSER...]. Needs stable Rust and a C++ compiler.
set -euo pipefail

cd "$(dirname "$0")/.."
seconds=${1:?usage: $0 SECONDS_EACH [PARSER...]}
shift
if [ $# -eq 0 ]; then set -- notices wake-ups input snapshot policy migrate-nth; fi

# The flags of `cargo fuzz --sanitizer none`. Naming the target keeps them off build scripts and macros.
host=$(rustc -vV | sed -n 's/^host: //p')
RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
-Cllvm-args=-sanitizer-coverage-trace-compares" \
  cargo build --manifest-path tests/fuzz/Cargo.toml --target "$host" --target-dir target/fuzz

for parser in "$@"; do
  corpus=target/fuzz/corpus/$parser
  mkdir -p "$corpus"
  if ! PARSER=$parser "target/fuzz/$host/debug/offramp-fuzz" "$corpus" events cli/tests/cli/inputs tests/fuzz/seeds \
    -seed=1 -max_total_time="$seconds" -max_len=16384 -rss_limit_mb=512 -timeout=5 \
    -artifact_prefix="target/fuzz/$parser-" >"$corpus.log" 2>&1; then
    tail -n 30 "$corpus.log" >&2
    exit 1
  fi
  echo "$parser: $(tail -n 1 "$corpus.log")"
done
