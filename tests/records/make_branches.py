"""Makes release_1_branches.json.gz: records from the rarer branches of release 1's writers.

    RELEASE/.venv/bin/python tests/records/make_branches.py

tests/release/1/records/ has the usual record of each kind.
"""

import gzip
import json
import os
import pickle
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from minivllm import LLM, profile

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support.snapshots import block, event, segment, snapshot  # noqa: E402

MINIVLLM = [sys.executable, "-m", "minivllm_cli"]
CPU = "--device cpu --threads 1 --num-kv-blocks 64"
ENGINE = f"--model models/llama {CPU}"
BROKEN = f"--model models/nan {CPU}"
WORK = "--input-len 20 --output-len 3 --num-prompts 2"
COMMANDS = {
    "run-no-tokenizer": f"run --file ids.jsonl --model models/gemma3 {CPU} --max-tokens 2",
    "run-beams": f"run Hello {ENGINE} --max-tokens 2 --beam-width 2",
    "bench-all-failed": f"bench {BROKEN} {WORK} --repeats 2 --baseline transformers,vllm",
    "bench-one-token": f"bench {ENGINE} --input-len 8 --output-len 1 --num-prompts 1 --repeats 1 "
    "--baseline transformers --goodput ttft:1000 --label short",
    "bench-trace": f"bench {ENGINE} --trace trace.csv --trace-times --clip-lengths --repeats 2 "
    "--scale-lengths 0.5 --max-concurrency 1 --speculative-model ngram",
    "workload-trace": f"bench {ENGINE} --trace trace.csv --request-rate 2 --dry-run",
    "serve-external": f"bench serve --base-url URL {WORK} --repeats 1",
    "serve-search": f"bench serve --base-url URL {WORK} --repeats 1 --goodput ttft:9000",
    "sweep-partial": f"bench sweep {ENGINE} --input-len 20,900 --output-len 3 --num-prompts 2 "
    "--request-rate 500,inf --repeats 1",
    "sweep-all-failed": f"bench sweep {BROKEN} {WORK} --repeats 1",
    "compare-vllm": "bench compare vllm.json bench-one-token.json",
    "compare-failed": "bench compare bench-all-failed.json bench-all-failed.json",
    "profile-leak-check": f"profile {ENGINE} {WORK} --leak-check",
    "profile-ranks": f"profile {ENGINE} {WORK} --pipeline-parallel-size 2",
    "memdiff-series": "memdiff 1.pkl 2.pkl 3.pkl --group-by stack --max-growth 1",
    "memdiff-devices": "memdiff gpus.pkl gpus.pkl --max-peak-growth 5%",
    "doctor-no-backend": "doctor --backend triton --device cuda",
    "doctor-no-fit": "doctor --model models/llama --kv-cache-memory 900TiB",
    "verify-not-finite": f"verify {BROKEN} --max-tokens 20",
    "verify-ranks": f"verify {ENGINE} --max-tokens 20 --pipeline-parallel-size 2 --determinism",
    "quantize-int8": "quantize --model models/llama --device cpu --method int8 -o int8",
    "block-size-assumed": f"tune block-size {ENGINE} --input-len 20 --output-len 1 "
    "--num-prompts 2 --request-rate 5 --candidates 8,16 --no-measure",
    "scheduler-goodput": f"tune scheduler {ENGINE} {WORK} --goodput ttft:500 --no-measure",
    "scheduler-no-rate": f"tune scheduler {ENGINE} --input-len 20 --output-len 1 --num-prompts 2 "
    "--goodput ttft:0.000001 --no-measure",
    "parallel-no-fit": "tune parallel --model models/llama --devices 2 --device-memory 1KiB",
}


def save_inputs():
    shutil.copytree(HERE.parent / "release/1/models", "models")
    shutil.copytree("models/llama", "models/nan")
    weights = load_file("models/llama/model.safetensors")
    weights["model.layers.0.input_layernorm.weight"][0] = float("nan")
    save_file(weights, "models/nan/model.safetensors")
    Path("ids.jsonl").write_text('{"prompt_token_ids": [5, 6]}\n')
    Path("trace.csv").write_text("timestamp,input_len,output_len\n0,20,8\n0.1,1200,4\n")
    Path("vllm.json").write_text('{"avg_latency": 2.0}')
    for count in (1, 2, 3):
        blocks = [block(512, "train.py:3:step", "train.py:9:main") for _ in range(count)]
        Path(f"{count}.pkl").write_bytes(pickle.dumps(snapshot(*blocks)))
    trace = [event("alloc", 1, 70), event("free_completed", 1, 70), {"action": "oom", "size": 900}]
    segments = [segment(block(100)), segment(block(30), device=1)]
    Path("gpus.pkl").write_bytes(pickle.dumps({"segments": segments, "device_traces": [[], trace]}))


def start_server():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    words = f"serve {ENGINE} --host 127.0.0.1 --port {port}"
    server = subprocess.Popen([*MINIVLLM, *words.split()], stderr=subprocess.PIPE, text=True)
    for line in server.stderr:
        if f":{port}" in line:
            break
    return server, f"http://127.0.0.1:{port}"


def main():
    os.chdir(tempfile.mkdtemp())
    os.environ["XDG_CACHE_HOME"] = os.getcwd()
    save_inputs()
    server, url = start_server()
    try:
        for name, words in COMMANDS.items():
            arguments = shlex.split(words.replace("URL", url))
            subprocess.run([*MINIVLLM, *arguments, "--output-json", f"{name}.json"])
    finally:
        server.terminate()
    with profile(LLM("models/llama", num_kv_blocks=64), output_json="profile-no-steps.json"):
        pass
    names = [*COMMANDS, "profile-no-steps"]
    records = {name: json.loads(Path(f"{name}.json").read_text()) for name in names}
    content = gzip.compress(json.dumps(records).encode(), mtime=0)
    (HERE / "release_1_branches.json.gz").write_bytes(content)


if __name__ == "__main__":
    main()
