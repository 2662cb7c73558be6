"""Starts the server, and stops it without dropping a request."""

import asyncio
import ipaddress
import logging
import signal
import socket
import threading
from pathlib import Path

import uvicorn

from minivllm.config.engine_config import EngineConfig
from minivllm.config.server_options import ServerOptions
from minivllm.engine.create import create_engine
from minivllm.errors import InputError
from minivllm.loader.generation_config import read_sampling_defaults
from minivllm.server.app import create_app
from minivllm.server.connections import protocol_with_header_timeout
from minivllm.server.errors import ApiError
from minivllm.server.service import Service
from minivllm.utils.files import read_text
from minivllm.utils.logs import debugging

logger = logging.getLogger(__name__)

MAX_TEMPLATE_BYTES = 1 << 20
STATS_SECONDS = 10
GRACE_SECONDS = 5  # For clients to be told that their requests were cut off.
KEEP_ALIVE_SECONDS = 75  # Longer than clients keep an idle socket, or they would race its closing.


def create_service(config: EngineConfig, options: ServerOptions) -> Service:
    template_file = options.chat_template
    template = read_text(Path(template_file), MAX_TEMPLATE_BYTES) if template_file else None
    if options.lora_modules:
        config.check_lora()
    indices = range(config.data_parallel_size)
    replicas = [create_engine(config, replica=i, may_pool=True) for i in indices]
    return Service(replicas, options, template)


class Server(uvicorn.Server):
    def __init__(self, config: EngineConfig, options: ServerOptions) -> None:
        self._socket = _bind(options)  # Before the model loads, so that a taken port costs no wait.
        self.service = create_service(config, options)
        extra_routes = {}
        if options.enable_debug_routes:
            from minivllm.server.debug import DebugRoutes

            extra_routes = DebugRoutes(self.service).routes()
        settings = uvicorn.Config(
            create_app(self.service, extra_routes),
            log_level="debug" if debugging() else "critical",
            access_log=False,
            lifespan="off",
            http=protocol_with_header_timeout(options.client_timeout),
            ws="none",
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.drain_timeout + GRACE_SECONDS,
        )
        super().__init__(settings)
        self.ready = threading.Event()

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run_until_stopped(self) -> None:
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has drained, which would end us with it.
            signal.signal(signal.SIGTERM, lambda *_: None)
        self.run([self._socket])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        service = self.service
        for thread in service.threads:
            thread.start()
        await super().startup(sockets)
        address = ipaddress.ip_address(self._socket.getsockname()[0])
        if not (service.options.api_key or address.is_loopback):
            logger.warning("Anyone who can reach this machine can use the server. Set --api-key.")
        backend = service.engine.describe()
        logger.info("Serving %s at %s, on the %s.", service.model_name, self.url, backend)
        if own := read_sampling_defaults(service.engine.checkpoint):
            listed = ", ".join(f"{name} {value}" for name, value in own.items())
            use = (
                "They apply"
                if service.engine.sampling_defaults
                else "--generation-config auto applies them"
            )
            logger.info("The model has its own sampling defaults: %s. %s.", listed, use)
        if not service.options.disable_log_stats:
            self._stats_task = asyncio.create_task(self._log_stats())
        self.ready.set()

    async def _log_stats(self) -> None:
        while True:
            await asyncio.sleep(STATS_SECONDS)
            for thread in self.service.threads:
                if line := thread.metrics.throughput_line():
                    logger.info("%s", line)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self.service
        service.draining = True
        logger.info("Finishing the open requests, for up to %d s.", service.options.drain_timeout)
        timer = asyncio.get_running_loop().call_later(service.options.drain_timeout, self._cut_off)
        await super().shutdown(sockets)
        timer.cancel()
        for thread in service.threads:
            await asyncio.to_thread(thread.stop)

    def _cut_off(self) -> None:
        for thread in self.service.threads:
            thread.fail_all(ApiError(503, "The server shut down before the request was finished."))


def _bind(options: ServerOptions) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            options.host, options.port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {options.host}:{options.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from error
    return bound
