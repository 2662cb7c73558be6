"""Times a first token with and without a hit in the KV store, on a Redis server that it starts.

python benchmarks/check_store.py [PROMPT TOKENS]
"""

import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time

from minivllm import LLM, SamplingParams

ROUNDS = 7


def first_token(llm: LLM, tokens: list[int]) -> tuple[float, int]:
    """The milliseconds to the first token, and the number of prompt tokens that were cached."""
    start = time.perf_counter()
    [output] = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1))
    return 1000 * (time.perf_counter() - start), output.num_cached_tokens


def main(prompt_len: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            url = f"redis://127.0.0.1:{port}"
            engines = {"no store": LLM(), "a miss": LLM(kv_store=url), "a hit": LLM(kv_store=url)}
            results = {name: [] for name in engines}
            for seed in range(ROUNDS + 1):
                tokens = random.Random(seed).choices(range(1000), k=prompt_len)
                for name, llm in engines.items():
                    results[name].append(first_token(llm, tokens))
                    time.sleep(0.3)  # The KV is uploaded in the background.
        finally:
            server.kill()
    for name, (_warm_up, *runs) in results.items():
        times, cached = zip(*runs, strict=True)
        spread = f"{min(times):.0f}-{max(times):.0f}"
        print(f"{name}: {statistics.median(times):.0f} ms ({spread}), {min(cached)} tokens cached")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
