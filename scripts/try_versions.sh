#!/usr/bin/env bash
# Trains and rehearses on the oldest torch of the images that the manual names and on the newest release, each installed
# afresh without the constraints file. The newest also rehearses on each Transformer Engine that an image has.
set -euo pipefail
cd "$(dirname "$0")/.."
tools="$(realpath "${1:-.venv}")/bin"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
read -ra guide <<<"$(PYTHONPATH=tests "$tools/python" -c 'from support.rehearsals import GUIDE; print(*GUIDE.split())')"

try() {
  local torch=$1 bin=$scratch/venv/bin
  shift
  "$tools/uv" venv --quiet --clear --python "$tools/python" "$scratch/venv"
  "$tools/uv" pip install --quiet --python "$bin/python" '.[rehearse]' "$torch"
  "$bin/python" -c 'from importlib.metadata import version; print("== torch", version("torch"))'
  "$bin/perf-recipes" run deepseek_v3_pretrain_256gpu_gb300_bf16 --proxy local --nproc 2 -ms 4 -sl 32 \
    --save_interval 2 --out "$(mktemp -d -p "$scratch")" | tail -n 1
  for engine in "$@"; do
    echo "== Transformer Engine $engine"
    "$bin/perf-recipes" rehearse "${guide[@]}" --rank 0 --te "$engine" | tail -n 1
  done
}

try 'torch==2.10.*' 2.12
try torch 2.12 2.16 2.20.2 2.21
