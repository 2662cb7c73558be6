"""Routes that profile the live engine, and take snapshots of its memory."""

import asyncio
import pickle
from contextlib import ExitStack

from fastapi import Request, Response

from minivllm.profiling.session import Profile, measure_limits, profile_engine
from minivllm.records.record import dump_record
from minivllm.server.app import Route
from minivllm.server.errors import ApiError
from minivllm.server.options import MAX_PROFILE_SECONDS
from minivllm.server.service import Service
from minivllm.snapshots.recorder import MemoryRecorder, memory_snapshot
from minivllm.utils.options import check, number

MAX_EVENTS = 100_000


class DebugRoutes:
    """Both run on the engine's thread, between steps: their recorders belong to one thread."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._thread = service.threads[0]
        self._limits = measure_limits(service.engine)  # Now, while nothing else runs.
        self._profiling = asyncio.Lock()
        self._recording = ExitStack()
        self._recorder: MemoryRecorder | None = None

    def routes(self) -> dict[str, Route]:
        return {"POST /debug/profile": self.profile, "POST /debug/snapshot": self.snapshot}

    async def profile(self, request: Request) -> Response:
        word = request.query_params.get("seconds", "5")
        value = float(word) if word.replace(".", "", 1).isdecimal() else word
        seconds = check("seconds", value, number(0, MAX_PROFILE_SECONDS, above=True))
        self._service.check_health()
        if self._profiling.locked():
            raise ApiError(409, "A profile is being taken already.")
        result = Profile()
        profiling = ExitStack()
        async with self._profiling:
            watch = profile_engine(self._thread.engine, result, self._limits)
            await self._thread.call(lambda: profiling.enter_context(watch))
            try:
                await asyncio.sleep(seconds)
            finally:
                await self._thread.call(profiling.close)
        return Response(dump_record(result.record), media_type="application/json")

    async def snapshot(self, request: Request) -> Response:
        """The first call starts a recording, which names later allocations and slows the engine."""
        stop = request.query_params.get("stop", "false").lower() in ("1", "true")

        def take() -> bytes:
            if self._recorder is None:
                device = self._thread.engine.config.device
                recording = memory_snapshot(
                    device=device, native_frames=False, max_events=MAX_EVENTS
                )
                self._recorder = self._recording.enter_context(recording)
            taken = pickle.dumps(self._recorder.take(), protocol=4)
            if stop:
                self._recorder = None
                self._recording.close()
            return taken

        return Response(await self._thread.call(take), media_type="application/octet-stream")
