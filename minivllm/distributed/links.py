"""A rank's ties to the others, through torch.distributed, and the time that it spends on them."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from minivllm.model.shard import Layout

# The driver judges who is late. This only has to outlast the slowest rank's loading.
PATIENCE = timedelta(hours=2)


def host_store(address: str) -> tuple[Any, int]:
    """A meeting place on a free port of one address. By itself, torch would listen on all."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    ), port


def join_store(address: str, port: int) -> Any:
    return TCPStore(address, port, timeout=PATIENCE)


def _interface_of(address: str) -> str | None:
    cards = psutil.net_if_addrs().items()
    return next((name for name, own in cards if any(one.address == address for one in own)), None)


class Links:
    def __init__(
        self, layout: Layout, rank: int, device: torch.device, own_address: str, store: Any
    ) -> None:
        if interface := _interface_of(own_address):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, interface)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        library = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            library, store=store, rank=rank, world_size=layout.ranks, timeout=PATIENCE
        )
        stages = [
            list(range(first, first + layout.tensor))
            for first in range(0, layout.ranks, layout.tensor)
        ]
        # Every rank must help to make every group.
        self._stage = [dist.new_group(ranks, timeout=PATIENCE) for ranks in stages][
            rank // layout.tensor
        ]
        self._rank, self._width, self._device = rank, layout.tensor, device
        self.seconds = {"collective": 0.0, "handover": 0.0}
        self.is_waiting = False
        self.is_exact = False  # A GPU only queues these, unless it is made to wait.

    def add_up(self, x: Tensor) -> None:
        with self._timed("collective"):
            dist.all_reduce(x, group=self._stage)

    def gather(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(part) for _ in range(self._width)]
        with self._timed("collective"):
            dist.all_gather(parts, part, group=self._stage)
        return parts

    def send_on(self, x: Tensor) -> None:
        with self._timed("handover"):
            dist.send(x, self._rank + self._width)

    def receive(self, x: Tensor) -> None:
        with self._timed("handover"):
            dist.recv(x, self._rank - self._width)

    @contextmanager
    def _timed(self, kind: str) -> Iterator[None]:
        self._settle()
        start, self.is_waiting = time.perf_counter(), True
        yield
        self._settle()
        self.is_waiting = False
        self.seconds[kind] += time.perf_counter() - start

    def _settle(self) -> None:
        if self.is_exact and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
