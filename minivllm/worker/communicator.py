"""A rank's collectives, and its sends between stages, through torch.distributed."""

import os
import socket
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from minivllm.model.shard import ParallelLayout
from minivllm.worker.timer import RankTimer

# The driver judges who is late. This only has to outlast the slowest rank's loading.
TIMEOUT = timedelta(hours=2)


class RankInfo(NamedTuple):
    rank: int
    address: str
    ranks_on_machine: int  # They share its memory.
    rendezvous: tuple[str, int]  # The address and port of rank 0's store.


def host_store(address: str) -> tuple[Any, int]:
    """The rendezvous store, on a free port of one address. By itself, torch would listen on all."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    descriptor = listener.detach()
    store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
    )
    return store, port


class Communicator:
    def __init__(
        self,
        layout: ParallelLayout,
        info: RankInfo,
        device: torch.device,
        hosted_store: Any,
        timer: RankTimer,
    ) -> None:
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == info.address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=hosted_store or TCPStore(*info.rendezvous, timeout=TIMEOUT),
            rank=info.rank,
            world_size=layout.world_size,
            timeout=TIMEOUT,
        )
        # Every rank must take part in making every stage's group.
        groups = [
            dist.new_group(list(range(first, first + layout.tensor)), timeout=TIMEOUT)
            for first in range(0, layout.world_size, layout.tensor)
        ]
        self._tensor_group = groups[info.rank // layout.tensor]
        self._tensor_size = layout.tensor
        self._rank = info.rank
        self._timer = timer

    def all_reduce(self, x: Tensor) -> None:
        with self._timer.timed("collective"):
            dist.all_reduce(x, group=self._tensor_group)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(x) for _ in range(self._tensor_size)]
        with self._timer.timed("collective"):
            dist.all_gather(gathered, x, group=self._tensor_group)
        return gathered

    def send_to_next_stage(self, x: Tensor) -> None:
        with self._timer.timed("handover"):
            dist.send(x, self._rank + self._tensor_size)

    def receive_from_previous_stage(self, x: Tensor) -> None:
        with self._timer.timed("handover"):
            dist.recv(x, self._rank - self._tensor_size)
