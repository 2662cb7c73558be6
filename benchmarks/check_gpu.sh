#!/usr/bin/env bash
# The whole GPU check, offline and on dummy weights. It needs a GPU with 80 GB.
# Usage: benchmarks/check_gpu.sh [FOLDER for the records]
set -uo pipefail
out=$(mkdir -p "${1:-gpu-results}" && cd "${1:-gpu-results}" && pwd)
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
failed=0

step() {
  echo "== $*"
  python -m "$@" || failed=1
}

python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")' || exit 2
model=(--model benchmarks/shapes/llama-8b --load-format dummy)
mixed=(--input-len 32:512 --output-len 16:256 --num-prompts 256)

step pytest -q --numprocesses 8 tests/kernels tests/engine tests/model/test_families.py \
  tests/profiling tests/memory -k 'triton or cuda or gpu or compiled or neighbouring'
step minivllm_cli doctor "${model[@]}"
step minivllm_cli bench kernels "${model[@]}" --output-json "$out/gpu-kernels.json"
step minivllm_cli bench latency "${model[@]}" --num-iters 3 --num-iters-warmup 1 \
  --baseline transformers --output-json "$out/gpu-one-stream.json"
step minivllm_cli bench "${model[@]}" "${mixed[@]}" --repeats 2 \
  --baseline transformers --output-json "$out/gpu-mixed.json"

python - "$out" <<'PYTHON' || failed=1
import json, pathlib, sys

one_stream = json.loads(pathlib.Path(sys.argv[1], "gpu-one-stream.json").read_text())
mixed = json.loads(pathlib.Path(sys.argv[1], "gpu-mixed.json").read_text())
share = one_stream["limits"]["decode"]["share"]
ratio = mixed["baselines"][0]["speedup"]["output_throughput"]["value"]
print(f"Decode reaches {share:.0%} of memory bandwidth. Under 80% fails.")
print(f"256 mixed requests run {ratio:.1f} times as fast as transformers. Under 5 fails.")
sys.exit(share < 0.8 or ratio < 5)
PYTHON
exit $failed
