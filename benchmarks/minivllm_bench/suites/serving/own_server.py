"""minivllm's server in a worker process, which ends with the benchmark, however that ends."""

import threading
from dataclasses import asdict
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.config.server_options import ServerOptions
from minivllm.errors import InputError
from minivllm.records.environment import hardware
from minivllm.server.main import Server
from minivllm_bench.harness.worker_process import MinivllmHandler

MAX_QUEUE = 10**7  # A benchmark may queue any number of requests, and a refusal would be a failure.


class OwnServer(MinivllmHandler):
    def start(self, options: dict[str, Any], lora_modules: list[str]) -> dict[str, Any]:
        config = EngineConfig.load(**options)
        settings = ServerOptions(
            port=0,
            lora_modules=lora_modules or None,
            max_queue=MAX_QUEUE,
            disable_uvicorn_access_log=True,
            disable_log_stats=True,
        )
        self._server = Server(config, settings)
        self._thread = threading.Thread(target=self._server.run_until_stopped, daemon=True)
        self._thread.start()
        while not self._server.ready.wait(0.1):
            if not self._thread.is_alive():
                raise InputError("The server did not start. MINIVLLM_LOG_LEVEL=DEBUG shows why.")
        engine = self._server.service.engine
        gpu = None if engine.config.device == "cpu" else engine.executor.describe()
        return {
            "url": self._server.url,
            "setting": engine.describe(),
            "options": asdict(engine.config),
            "hardware": hardware(gpu),
        }

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
