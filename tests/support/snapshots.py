"""Snapshots in PyTorch's schema, made by hand."""

import pickle

from minivllm_bench.memdiff.diff import DiffOptions, compare_snapshots
from minivllm_bench.memdiff.parse import parse

NATIVE = [{"filename": "??", "line": 0, "name": "torch::unwind::unwind()"}]


def frames(*places):
    """From `file:line:function`, innermost first."""
    parts = (place.rsplit(":", 2) for place in places)
    return NATIVE + [{"filename": f, "line": int(line), "name": name} for f, line, name in parts]


def block(size, *places, state="active_allocated", requested=None):
    return {
        "size": size,
        "requested_size": requested or size,
        "state": state,
        "frames": frames(*places) if places else [],
    }


def segment(*blocks, device=0, address=4096):
    end = address
    for one in blocks:
        one["address"], end = end, end + one["size"]
    return {"device": device, "address": address, "total_size": end - address, "blocks": [*blocks]}


def event(action, address, size, *places):
    return {"action": action, "addr": address, "size": size, "frames": frames(*places)}


def snapshot(*blocks, trace=()):
    return {"segments": [segment(*blocks)], "device_traces": [list(trace)]}


def diff(*roots, **options):
    parsed = [parse(root, f"s{index}") for index, root in enumerate(roots)]
    return compare_snapshots(parsed, DiffOptions(**options))


def changes(record, key="delta_bytes"):
    return {site["site"]: site[key] for site in record["sites"] if site[key]}


def saved(folder, *roots):
    paths = [folder / f"s{index}.pkl" for index in range(len(roots))]
    for path, root in zip(paths, roots, strict=True):
        path.write_bytes(root if isinstance(root, bytes) else pickle.dumps(root))
    return paths
