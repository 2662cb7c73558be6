"""Runs a batch's lines through the server's routes, with no socket."""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from itertools import islice

from starlette.requests import Request
from starlette.types import Message

from minivllm.errors import GenerationError
from minivllm.server.app import Routes
from minivllm.server.batch_files import BatchLine, result_line
from minivllm.server.errors import ApiError, as_api_error
from minivllm.server.request_body import Json
from minivllm.server.service import Service

LOOK_AHEAD = 1024  # This many results may wait for a slow line before them.
RETRY_SECONDS = 0.05


class BatchRunner:
    def __init__(self, service: Service) -> None:
        self._service = service
        table = Routes(service).table()
        self._routes = {name[5:]: table[name] for name in table if name.startswith("POST ")}
        # Twice what the engines run at once, so that a freed place is taken in the next step.
        self._num_open = 2 * len(service.threads) * service.engine.config.max_num_seqs
        self._open = asyncio.Semaphore(self._num_open)

    async def run(self, lines: list[BatchLine], on_result: Callable[[Json], None]) -> None:
        """Gives the results in the order of their lines."""
        for thread in self._service.threads:
            thread.start()
        tasks = (asyncio.create_task(self._run_line(line)) for line in lines)
        started = deque(islice(tasks, self._num_open + LOOK_AHEAD))
        try:
            while started:
                on_result(await started.popleft())
                started.extend(islice(tasks, 1))
        finally:
            for task in started:
                task.cancel()
            await asyncio.gather(*started, return_exceptions=True)
            for thread in self._service.threads:
                await asyncio.to_thread(thread.stop)

    async def _run_line(self, line: BatchLine) -> Json:
        if line.problem:
            return result_line(line, 400, ApiError(400, line.problem).body)
        async with self._open:
            request = json.loads(line.text)
            while True:
                try:
                    return result_line(line, 200, await self._post(request["url"], request["body"]))
                except Exception as failure:
                    error = as_api_error(failure)
                if error.status == 503:  # The line is not at fault, so a later run must try it.
                    raise GenerationError(f"{error} Run the command again to resume.")
                if error.status != 429:
                    return result_line(line, error.status, error.body_for(request["url"]))
                await asyncio.sleep(RETRY_SECONDS)

    async def _post(self, url: str, body: Json) -> Json:
        if url not in self._routes:
            raise ApiError(404, f"url must be one of {', '.join(self._routes)}.", "url")
        messages: asyncio.Queue[Message] = asyncio.Queue()  # No disconnect follows the body.
        messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "method": "POST", "path": url, "headers": []}
        response = await self._routes[url](Request(scope, messages.get))
        return dict(json.loads(bytes(response.body)))
