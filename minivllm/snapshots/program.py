"""Follows the tensors of a whole program: in each thread, from whenever it imports torch."""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import FrameType
from typing import Any

from minivllm.snapshots.launch import RecordOptions
from minivllm.snapshots.recorder import DEFAULT_MAX_EVENTS, CudaHistory


class _AfterImport:
    """An import hook that calls a function as soon as a module has loaded."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_call(module: Any) -> None:
                load(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self._callback()

            spec.loader.exec_module = load_and_call  # type: ignore[method-assign]
        return spec


class ProgramHistory:
    """Has no tensors until torch is imported, then the CPU's, and a GPU's once CUDA starts."""

    def __init__(
        self,
        options: RecordOptions,
        on_step: Callable[[], None],
        on_error: Callable[[BaseException], None],
        on_growth: Callable[[FrameType], None],
    ) -> None:
        self._device = options.device
        self._exact = options.exact
        self._on_growth = on_growth
        self._on_step = on_step
        self._on_error = on_error
        self._cpu: Any = None
        self._sampler: Any = None
        self._cuda: CudaHistory | None = None
        self._thread = threading.local()
        self._is_on = False

    @property
    def device_type(self) -> str:
        return "cuda" if self._cuda else "cpu"

    @property
    def is_cut(self) -> bool:
        history = self._cuda or self._cpu
        return history is not None and history.is_cut

    @property
    def has_trace(self) -> bool:
        return self._exact or self._cuda is not None

    @property
    def is_paused(self) -> bool:
        return self._sampler is not None and self._sampler.is_paused and not self._cuda

    @property
    def num_skipped(self) -> int:
        return self._cpu.num_skipped if self._sampler else 0

    def start(self) -> None:
        self._is_on = True
        run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def run_followed(thread: threading.Thread) -> None:
            self.follow_thread()
            try:
                run_thread(thread)
            finally:
                self._leave_thread()

        threading.Thread._bootstrap_inner = run_followed  # type: ignore[attr-defined]
        if "torch" in sys.modules:
            self._attach()
        else:
            sys.meta_path.insert(0, _AfterImport("torch", self._attach))

    def stop(self) -> None:
        self._is_on = False
        self._leave_thread()

    def snapshot(self) -> dict[str, Any]:
        if history := self._cuda or self._cpu:
            return history.snapshot()
        marker = {"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "frames": []}
        return {"segments": [], "device_traces": [[marker]]}

    def follow_thread(self) -> None:
        """torch's modes belong to one thread, which must enter them itself."""
        if not self._is_on or not self._cpu or self._cuda:
            return
        if not vars(self._thread):
            self._thread.is_followed = True
            self._cpu.__enter__()
        elif self._sampler:
            self._sampler.resume()

    def _leave_thread(self) -> None:
        if vars(self._thread).pop("is_followed", False):
            from torch.overrides import _get_current_function_mode
            from torch.utils._python_dispatch import _get_current_dispatch_mode

            # A mode that the program entered later may still be open.
            if self._cpu in (_get_current_function_mode(), _get_current_dispatch_mode()):
                self._cpu.__exit__(None, None, None)

    def _attach(self) -> None:
        if not self._is_on or self._cpu:
            return
        import torch
        from torch.compiler import is_dynamo_compiling
        from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
        from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step

        from minivllm.snapshots.calls import CallHistory
        from minivllm.snapshots.cpu import CpuHistory
        from minivllm.snapshots.sampling import Sampler

        def is_sampled() -> bool:
            return self._is_on and self._sampler is not None and bool(vars(self._thread))

        def before_step(*arguments: Any) -> None:
            if not is_dynamo_compiling() and is_sampled():
                self._sampler.before_step(*arguments)

        def after_step(*_: Any) -> None:
            if is_dynamo_compiling():
                return
            if not is_sampled():
                self.follow_thread()
            elif not self._cuda:  # CUDA's allocator has the stacks, so a pause need not end.
                self._sampler.after_step()
            self._on_step()

        if self._exact:
            self._cpu = CpuHistory(DEFAULT_MAX_EVENTS, self._on_error)
        else:
            self._cpu = CallHistory(self._on_error, self._on_growth)
            self._sampler = Sampler(self._cpu)
        before_each_step(before_step)
        after_each_step(after_step)
        if self._device != "cpu":  # Starting CUDA ourselves would break the program's forks.
            torch.cuda._lazy_call(self._attach_cuda)
        self.follow_thread()

    def _attach_cuda(self) -> None:
        import torch

        def on_out_of_memory(*_: int) -> None:
            self._on_error(torch.OutOfMemoryError("CUDA out of memory."))

        if self._is_on:
            self._cuda = CudaHistory(DEFAULT_MAX_EVENTS, native_frames=self._exact)
            self._cuda.start()
            torch._C._cuda_attach_out_of_memory_observer(on_out_of_memory)  # type: ignore[attr-defined]
