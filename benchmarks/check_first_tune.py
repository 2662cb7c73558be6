"""Times a first `tune block-size`, with no cached cost model. Arguments go to the command."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAX_SECONDS = 45


def main() -> None:
    command = [sys.executable, "-m", "minivllm_cli", "tune", "block-size", *sys.argv[1:]]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    models = {"HF_HOME": str(user_cache / "huggingface")}  # These must not be fetched again.
    with tempfile.TemporaryDirectory() as cache:
        began = time.monotonic()
        subprocess.run(command, env={**models, **os.environ, "XDG_CACHE_HOME": cache}, check=True)
        seconds = time.monotonic() - began
    print(f"\nA first run took {seconds:.1f} s. The limit is {MAX_SECONDS} s.")
    sys.exit(seconds > MAX_SECONDS)


if __name__ == "__main__":
    main()
