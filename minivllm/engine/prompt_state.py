"""What the engine keeps about one prompt, from `add_request` until it finishes or is aborted."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from minivllm.core.request import Event, Request
from minivllm.outputs import StreamChunk


class PromptState(ABC):
    """Turns the events of a prompt's sequences, which are its samples or beams, into its output."""

    root: Request  # The first sequence. Every other one is forked from it.
    finished = False

    @abstractmethod
    def update(self, event: Event) -> StreamChunk | None:
        """Takes one sequence's event, and returns any new output that can be streamed."""

    @abstractmethod
    def sequences(self) -> Iterable[Request]:
        """Every sequence that the scheduler may still hold."""

    @abstractmethod
    def output_lengths(self) -> Iterable[int]:
        """The tokens in each output, once all are finished."""


@dataclass(slots=True)
class PromptUpdate:
    """What a prompt's listener is told when a step advances one of its sequences."""

    request: Request  # The sequence that the step advanced.
    time: float
    chunk: StreamChunk | None = None
    finished: bool = False  # Nothing more will come for this prompt.
    error: Exception | None = None
