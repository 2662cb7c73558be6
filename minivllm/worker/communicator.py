"""A rank's ties to the others, through torch.distributed."""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from minivllm.distributed.pool import RankInfo
from minivllm.model.shard import Layout
from minivllm.worker.timer import RankClock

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
        self, layout: Layout, seat: RankInfo, device: torch.device, store: Any, clock: RankClock
    ) -> None:
        if interface := _interface_of(seat.address):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, interface)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        library = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            library, store=store, rank=seat.rank, world_size=layout.ranks, timeout=PATIENCE
        )
        stages = [
            list(range(first, first + layout.tensor))
            for first in range(0, layout.ranks, layout.tensor)
        ]
        # Every rank must help to make every group.
        groups = [dist.new_group(ranks, timeout=PATIENCE) for ranks in stages]
        self._stage, self._timed = groups[seat.rank // layout.tensor], clock.timed
        self._rank, self._width = seat.rank, layout.tensor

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
