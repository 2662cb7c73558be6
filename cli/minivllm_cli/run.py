"""minivllm run"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import (
    BeamSearchParams,
    CompletionOutput,
    EngineConfig,
    RequestOutput,
    SamplingParams,
    StreamChunk,
)
from minivllm.errors import InputError
from minivllm.records.record import new_record
from minivllm.text.prompt_file import MAX_PROMPT_FILE_BYTES, PromptEntry, parse_prompts
from minivllm.utils.files import read_stream, read_text
from minivllm_cli import run_output
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, OutputJson
from minivllm_cli.output import STANDARD_STREAM, Output

if TYPE_CHECKING:
    from minivllm.llm import LLM, Stream

DEFAULT_MAX_TOKENS = 256

SamplingFlags = Annotated[
    dict[str, Any],
    Flags(
        SamplingParams,
        "Sampling",
        omit=("seed", "detokenize", "priority", "client"),
        defaults={
            "max_tokens": str(DEFAULT_MAX_TOKENS),
            "temperature": "0, or 1 with --n, --top-k, --top-p or --min-p",
        },
    ),
]


def run(
    sampling: SamplingFlags,
    engine: EngineFlags,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(
            help="With none, or for -, standard input is one prompt.", show_default=False
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file",
            "-f",
            metavar="FILE",
            help="A prompt on each line, as text or JSON Lines; - for standard input.",
        ),
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="An image to go before each prompt. Repeat it for several."
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message for the chat template.")
    ] = None,
    beam_width: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Search with this many beams, and print all, best first.",
            rich_help_panel="Sampling",
        ),
    ] = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Answer prompts, streaming the text as it is made."""
    output, options = (
        Output(output_json, [file, config, *(image or ())]),
        EngineConfig.load(config, **engine),
    )
    _params(PromptEntry("", {}), sampling)
    entries = _read_prompts(prompts or [], file)
    params = [_params(entry, sampling) for entry in entries]
    if not output_json and any(
        (one.logprobs, one.prompt_logprobs) != (None, None) for one in params
    ):
        raise InputError("Log-probabilities are written to the record. Add --output-json FILE.")
    search = None if beam_width is None else _search_params(beam_width, sampling, entries)
    images = _open_images(image or [])

    from minivllm import LLM

    llm = LLM(config=options)
    chat = _uses_template(llm, raw, system)
    requests = [_as_chat(entry.prompt, system) if chat else entry.prompt for entry in entries]
    requests = [_with_images(request, images) if images else request for request in requests]
    as_text = run_output.ids_as_text if llm.get_tokenizer() is None else attrgetter("text")
    start = time.perf_counter()
    if search:
        chunks, counts = _beams(llm, requests, search)
    else:
        chunks, counts = _start(llm, entries, requests, params), [one.n for one in params]
    with closing(chunks):
        outputs, first_token = run_output.follow(chunks, counts, as_text, show=not output.to_stdout)
    speed = run_output.speed(outputs, first_token - start, time.perf_counter() - start)

    described = [
        entry
        for one, settings in zip(outputs, params, strict=True)
        for entry in run_output.describe(one, asdict(search or settings))
    ]
    facts = {"model_id": llm.config.model, "backend": llm.config.backend, "setting": llm.backend}
    output.save(new_record("run", **facts, **speed, options=asdict(llm.config), outputs=described))
    cut = any(entry["finish_reason"] == "length" for entry in described)
    print(
        f"{speed['total_input_tokens']:,} tokens in, {speed['total_output_tokens']:,} out"
        f"{' (cut at the length limit)' if cut else ''} | {speed['output_throughput']:,.1f} output "
        f"tok/s | first token in {speed['ttft_ms']:,.0f} ms | {llm.backend}",
        file=sys.stderr,
    )


def _read_prompts(arguments: list[str], file: Path | None) -> list[PromptEntry]:
    def standard_input() -> str:
        return read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_FILE_BYTES)

    if not arguments and not file:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError('Give a prompt, as in: minivllm run "Why is the sky blue?"')
        arguments = ["-"]
    texts = [standard_input().removesuffix("\n") if text == "-" else text for text in arguments]
    if not all(texts):
        raise InputError(
            "The prompt is empty. Give some text, as an argument or on standard input."
        )
    entries = [PromptEntry("", {"prompt": text}) for text in texts]
    if file == STANDARD_STREAM:
        entries += parse_prompts(standard_input(), "standard input")
    elif file:
        entries += parse_prompts(read_text(file, MAX_PROMPT_FILE_BYTES), str(file))
    return entries


def _params(entry: PromptEntry, flags: dict[str, Any]) -> SamplingParams:
    given = flags | entry.sampling
    filtered = given.keys() & {"top_k", "top_p", "min_p"} or given.get("n", 1) != 1
    defaults: dict[str, Any] = {
        "max_tokens": DEFAULT_MAX_TOKENS,
        "temperature": 1 if filtered else 0,
    }
    with _blaming(entry):
        return SamplingParams(**defaults | given)


def _uses_template(llm: LLM, raw: bool, system: str | None) -> bool:
    chat = not raw and bool(getattr(llm.get_tokenizer(), "chat_template", None))
    if system is not None and not chat:
        cause = "--raw turns it off" if raw else "this model has none"
        raise InputError(
            f"--system needs a chat template, and {cause}. Put the text in the prompt."
        )
    return chat


def _as_chat(prompt: dict[str, Any], system: str | None) -> dict[str, Any]:
    if "prompt_token_ids" in prompt:
        return prompt
    messages = prompt.get("messages") or [{"role": "user", "content": prompt["prompt"]}]
    has_own = isinstance(messages[0], dict) and messages[0].get("role") == "system"
    opening = [] if system is None or has_own else [{"role": "system", "content": system}]
    return {"messages": opening + messages}


def _open_images(paths: list[Path]) -> list[Any]:
    from minivllm.vision.images import open_images

    return open_images(paths)


def _with_images(prompt: dict[str, Any], images: list[Any]) -> dict[str, Any]:
    if "messages" not in prompt:
        return prompt | {"multi_modal_data": {"image": images}}
    *earlier, last = prompt["messages"]
    if not (isinstance(last, dict) and isinstance(content := last.get("content"), str | list)):
        return prompt  # The chat template says what is wrong with it.
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    shown = [{"type": "image", "image": image} for image in images]
    return {"messages": [*earlier, last | {"content": shown + parts}]}


def _start(
    llm: LLM,
    entries: list[PromptEntry],
    requests: list[dict[str, Any]],
    params: list[SamplingParams],
) -> Stream:
    try:
        return llm.stream(requests, params)
    except ValueError:
        # Find the one at fault, to name its line. A stream that is never read starts nothing.
        for entry, request, own in zip(entries, requests, params, strict=True):
            with _blaming(entry) if entry.where else suppress(ValueError):
                llm.stream(request, own)
        raise


def _search_params(
    width: int, flags: dict[str, Any], entries: list[PromptEntry]
) -> BeamSearchParams:
    others = flags.keys() - {"max_tokens", "ignore_eos"}
    if others := others.union(*(entry.sampling for entry in entries)):
        raise InputError(
            f"Beam search does not take {min(others)}. Give only --max-tokens and --ignore-eos."
        )
    return BeamSearchParams(
        width, flags.get("max_tokens", DEFAULT_MAX_TOKENS), flags.get("ignore_eos", False)
    )


def _beams(
    llm: LLM, requests: list[dict[str, Any]], params: BeamSearchParams
) -> tuple[Stream, list[int]]:
    """Each sequence as one chunk, and how many each prompt has."""
    chunks, results = [], llm.beam_search(requests, params)
    for index, result in enumerate(results):
        best = result.sequences[0]
        prompt = best.tokens[: -len(best.output_tokens)]
        output = RequestOutput(str(index), None, prompt, [], finished=True)
        for sample, one in enumerate(result.sequences):
            made = one.output_text or "", one.output_tokens
            output.outputs.append(
                CompletionOutput(sample, *made, one.cum_logprob, None, one.finish_reason)
            )
            chunks.append(StreamChunk(index, *made, one.finish_reason, output, sample))
    return (chunk for chunk in chunks), [len(result.sequences) for result in results]


@contextmanager
def _blaming(entry: PromptEntry) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{entry.where}: {error}" if entry.where else error) from None
