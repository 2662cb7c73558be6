"""minivllm chat"""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import EngineConfig, SamplingParams
from minivllm.errors import InputError
from minivllm.outputs import RequestOutput
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, ModelName, with_model
from minivllm_reports.document import visible

if TYPE_CHECKING:
    from minivllm.llm import LLM

DEFAULTS: dict[str, Any] = {"max_tokens": 2048, "temperature": 0.7}
COMMANDS = "/clear forgets the conversation, /exit or Ctrl-D leaves, and Ctrl-C stops an answer."

_SAMPLING_FLAGS = Flags(
    SamplingParams,
    "Sampling",
    omit=("n", "seed", "logprobs", "prompt_logprobs", "detokenize", "priority", "client"),
    defaults={name: str(value) for name, value in DEFAULTS.items()},
)
_SYSTEM = typer.Option("--system", "--system-prompt", metavar="TEXT", help="A system message.")


def chat(
    sampling: Annotated[dict[str, Any], _SAMPLING_FLAGS],
    engine: EngineFlags,
    model_name: ModelName = None,
    system: Annotated[str | None, _SYSTEM] = None,
    config: ConfigFile = None,
) -> None:
    """Talk to a model in the terminal. Each line is a turn, and its speed follows the answer."""
    engine_config = EngineConfig.load(config, **with_model(engine, model_name))
    SamplingParams(**DEFAULTS | sampling)  # A wrong flag is reported before the wait for torch.
    from minivllm import LLM

    llm = LLM(config=engine_config)
    if not getattr(llm.get_tokenizer(), "chat_template", None):
        raise InputError(f"{llm.config.model} has no chat template. Use `minivllm run`.")
    params = SamplingParams(**{**DEFAULTS, **llm._engine.sampling_defaults, **sampling})
    conversation = Conversation(llm, params, system)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  With it, `input` has line editing and a history.
        print(f"{visible(llm.config.model)}, on the {llm.backend}.\n{COMMANDS}", file=sys.stderr)
    while (line := _read_line(is_interactive)) not in (None, "/exit"):
        if line == "/clear":
            conversation.clear()
        elif line == "/help":
            print(COMMANDS, file=sys.stderr)
        elif line:
            try:
                conversation.take_turn(line)
            except InputError as error:
                if not is_interactive:
                    raise
                print(f"error: {visible(str(error))} /clear starts afresh.", file=sys.stderr)


def _read_line(is_interactive: bool) -> str | None:
    try:
        return input("\n> " if is_interactive else "").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:  # It may have been meant for an answer that had just ended.
        if not is_interactive:
            raise
        return ""


class Conversation:
    """Each turn sends the whole history, and the prefix cache spares what was computed before."""

    def __init__(self, llm: "LLM", params: SamplingParams, system: str | None) -> None:
        self._llm = llm
        self._params = params
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        self._messages = list(self._opening)

    def take_turn(self, text: str) -> None:
        """Prints the answer. A turn that is refused or gets no answer stays out of the history."""
        messages = [*self._messages, {"role": "user", "content": text}]
        times = [time.perf_counter()]
        pieces, output = [], None
        try:
            with (
                _deferred_interrupt() as interrupted,
                closing(self._llm.stream({"messages": messages}, self._params)) as chunks,
            ):
                for chunk in chunks:
                    times.append(time.perf_counter())
                    pieces.append(chunk.text)
                    output = chunk.output
                    print(visible(chunk.text), end="", flush=True)
                    if interrupted.is_set():
                        raise KeyboardInterrupt
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(flush=True)
        if output:
            self._messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
            print(_speed(output, times), file=sys.stderr)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C inside a step empties the prefix cache, so only a second one strikes at once."""
    interrupted = threading.Event()

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def _speed(output: RequestOutput, times: list[float]) -> str:
    """`times` has the start of the turn, and then the arrival of each chunk."""
    [answer] = output.outputs
    num_tokens = len(answer.token_ids)
    ending = {"length": " (cut at the length limit)", None: " (stopped)"}.get(answer.finish_reason)
    prompt = f"{len(output.prompt_token_ids):,} tokens in ({output.num_cached_tokens:,} cached)"
    facts = [
        f"{prompt}, {num_tokens:,} out{ending or ''}",
        f"first token in {1000 * (times[1] - times[0]):,.0f} ms",
    ]
    if times[-1] > times[1]:
        facts.append(f"{(num_tokens - 1) / (times[-1] - times[1]):,.1f} output tok/s after it")
    return " | ".join(facts)
