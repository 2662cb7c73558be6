"""Stores what a release offers and writes, for later releases to be tested against.

    RELEASE/.venv/bin/python tests/release/freeze.py tests/release/NUMBER

The interpreter decides which build is frozen. It needs redis-server.
"""

import gzip
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis
import torch
import transformers

from minivllm import LLM, SamplingParams, memory_snapshot

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support.models import BOS, EOS, VOCAB, byte_tokenizer, save_random  # noqa: E402

PROMPT = {"prompt_token_ids": list(range(3, 43))}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SHAPE = {
    "vocab_size": VOCAB,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
MODELS = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 3,
            "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
}
MODEL = "--model models/llama --device cpu --threads 1"
ENGINE = f"{MODEL} --num-kv-blocks 64"
WORK = "--input-len 20 --output-len 3 --num-prompts 2"
TUNE = f"{ENGINE} {WORK} --measure-seconds 2"
RECORDS = {
    "run": f"run Hello {ENGINE} --max-tokens 3 --logprobs 1 --length-history history.json",
    "bench.throughput": f"bench {ENGINE} {WORK} --repeats 2 --baseline transformers",
    "bench.throughput-ranks": f"bench {ENGINE} {WORK} --repeats 2 --pipeline-parallel-size 2",
    "bench.latency": f"bench latency {ENGINE} --input-len 8 --output-len 2 --num-iters 2",
    "bench.serve": f"bench serve {ENGINE} {WORK} --repeats 2",
    "bench.workload": f"bench {ENGINE} {WORK} --dry-run",
    "bench.sweep": f"bench sweep {ENGINE} {WORK} --repeats 2 --block-size 8,16",
    "bench.kernels": f"bench kernels {MODEL} --tokens 1 --repeats 1",
    "bench.compare": "bench compare records/bench.throughput.json records/bench.throughput.json",
    "bench.ab": f"bench ab {ENGINE} {WORK} --repeats 2 -b block_size=8 --max-regression 1000%",
    "profile": f"profile {ENGINE} {WORK} --snapshot engine.pkl",
    "memdiff": "memdiff before.pkl after.pkl",
    "doctor": f"doctor {MODEL}",
    "verify": f"verify {ENGINE} --max-tokens 40",
    "build": "build --model models/llama --target sm_90",
    "tune.block-size": f"tune block-size {TUNE} --candidates 8,16 --write-config tuned.yaml "
    "--save-cost-model cost_model.json",
    "tune.scheduler": f"tune scheduler {ENGINE} {WORK} --no-measure --cost-model cost_model.json",
    "tune.cache": "tune cache --model models/llama --input-len 40 --prefix-len 32 --num-prompts 8",
    "tune.parallel": "tune parallel --model models/llama --devices 2",
    "report": "report records/run.json records/bench.workload.json",
}
QUANTISED = {
    "int8": "--method int8",
    "awq": "--method awq --group-size 16",
    "gptq": "--method gptq --group-size 16",
}
# A block's key depends on the kernels, and the portable ones run on every processor.
STORED_KV = [
    {"model": "models/llama"},
    {"model": "models/llama", "backend": "reference"},
    {"model": "models/llama", "pipeline_parallel_size": 2},
    {"model": "models/gemma3"},
    {"model": "models/gemma3", "pipeline_parallel_size": 2},
]


def command(words):
    subprocess.run([sys.executable, "-m", "minivllm_cli", *words.split()], check=True)


def tokens_of(**options):
    with LLM(device="cpu", threads=1, num_kv_blocks=64, **options) as llm:
        return llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids


def save_models():
    for name, (family, shape) in MODELS.items():
        config = transformers.AutoConfig.for_model(family, dtype="bfloat16", **SHAPE, **shape)
        save_random(transformers.AutoModelForCausalLM, config, f"models/{name}")
    byte_tokenizer().save_pretrained("models/llama")


def save_snapshots():
    program = "kept = [torch.ones(1024)]\nsave('before.pkl')\nkept += [torch.ones(4096)]"
    with memory_snapshot("after.pkl", device="cpu") as recorder:
        names = {"torch": torch, "save": recorder.save}
        exec(compile(program, "train.py", "exec"), names)


def save_quantised():
    tokens = {}
    for name, flags in QUANTISED.items():
        outputs = f"-o models/{name} --output-json records/quantize.json"
        command(f"quantize {MODEL} {flags} --calibration-tokens 256 {outputs}")
        tokens[name] = tokens_of(model=f"models/{name}")
    return tokens


def save_kv_store():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    flags = ["--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    stores = []
    with subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL) as server:
        time.sleep(2)
        client = redis.Redis("127.0.0.1", port)
        for options in STORED_KV:
            client.flushall()
            tokens = tokens_of(kv_store=f"redis://127.0.0.1:{port}", **options)
            values = {key.decode(): client.get(key).hex() for key in client.scan_iter()}
            stores.append({"options": options, "tokens": tokens, "values": values})
        server.kill()
    Path("kv_store.json.gz").write_bytes(gzip.compress(json.dumps(stores).encode(), mtime=0))


def without_machine_paths(value, roots):
    """Snapshots and records name source files, by paths that mean nothing elsewhere."""
    if isinstance(value, str):
        for root, stand_in in roots.items():
            value = value.replace(root, stand_in)
        return value
    if isinstance(value, dict):
        return {key: without_machine_paths(item, roots) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(without_machine_paths(item, roots) for item in value)
    return value


def tidy():
    import minivllm

    roots = {
        str(Path(torch.__file__).parents[1]): "/venv/lib/python3.11/site-packages",
        sys.base_prefix: "/usr",
        str(Path(minivllm.__file__).parents[1]): "/minivllm",
        str(HERE.parents[1]): "/minivllm",
        os.environ["XDG_CACHE_HOME"]: "/cache",
    }
    for path in Path().glob("*.pkl"):
        snapshot = without_machine_paths(pickle.loads(path.read_bytes()), roots)
        path.with_suffix(".pkl.gz").write_bytes(gzip.compress(pickle.dumps(snapshot, 4), mtime=0))
        path.unlink()
    for path in Path().rglob("*.json"):
        path.write_text(without_machine_paths(path.read_text(), roots))


def main(folder):
    Path(folder, "records").mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ |= {"MINIVLLM_CPU_ISA": "portable", "XDG_CACHE_HOME": tempfile.mkdtemp()}
    Path("surface.json").write_bytes(subprocess.check_output([sys.executable, HERE / "surface.py"]))
    example = HERE.parents[1] / "examples" / "tiled_attention"
    shutil.copytree(example, "tiled_attention", dirs_exist_ok=True)
    save_models()
    save_snapshots()
    for name, words in RECORDS.items():
        command(f"{words} --output-json records/{name}.json")
    expected = {"prompt": PROMPT, "quantised": save_quantised()}
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    save_kv_store()
    tidy()


if __name__ == "__main__":
    main(sys.argv[1])
