"""Our own server, as a worker: it ends when the benchmark does, however that ends."""

import threading
from dataclasses import asdict
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.records.environment import hardware
from minivllm.server.main import Server
from minivllm.server.options import ServerOptions
from minivllm.utils.logs import configure_logging, explain
from minivllm_bench.driver.adapter import RpcHandler


class OwnServer(RpcHandler):
    def start(self, options: dict[str, Any]) -> dict[str, Any]:
        configure_logging()
        # A benchmark may queue any number, and a refusal would count as a failure.
        server = Server(EngineConfig.load(**options), ServerOptions(port=0, max_queue=10**7))
        self._server = server
        self._thread = thread = threading.Thread(target=server.run_until_stopped, daemon=True)
        thread.start()
        while not server.ready.wait(0.1):
            if not thread.is_alive():
                raise InputError(
                    "The server did not start. Set MINIVLLM_LOG_LEVEL=DEBUG to see why."
                )
        engine = server.service.engine
        return {
            "url": server.url,
            "setting": engine.describe(),
            "options": asdict(engine.config),
            "hardware": hardware(
                None if engine.config.device == "cpu" else engine.executor.describe()
            ),
        }

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    def explain(self, error: Exception) -> str:
        return explain(error)
