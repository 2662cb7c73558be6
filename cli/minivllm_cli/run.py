"""minivllm run"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minivllm import BeamSearchParams, EngineConfig, SamplingParams
from minivllm.errors import InputError
from minivllm.records.record import new_record
from minivllm.text.prompt_file import PromptEntry
from minivllm_cli import run_output
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, OutputJson
from minivllm_cli.output import Output
from minivllm_cli.run_prompts import Prompt, as_chat, read_prompts, with_images

if TYPE_CHECKING:
    from minivllm.llm import LLM, Stream

DEFAULT_MAX_TOKENS = 256

_SAMPLING_FLAGS = Flags(
    SamplingParams,
    "Sampling",
    omit=("seed", "detokenize", "priority", "client"),
    defaults={
        "max_tokens": str(DEFAULT_MAX_TOKENS),
        "temperature": "0, or 1 with --n, --top-k, --top-p or --min-p",
    },
)
_PROMPTS = typer.Argument(help="The prompts. With none, or for -, standard input is read as one.")
_FILE = typer.Option(
    "--file", "-f", metavar="FILE", help="A prompt on each line: text or JSON. - is standard input."
)
_IMAGE = typer.Option(metavar="FILE", help="An image to go before each prompt. Repeat for several.")
_RAW = typer.Option("--raw", help="Do not wrap the prompts in the model's chat template.")
_SYSTEM = typer.Option(metavar="TEXT", help="A system message for the chat template.")
_BEAM_WIDTH = typer.Option(
    metavar="N", help="Use beam search, and print all N, best first.", rich_help_panel="Sampling"
)


def run(
    sampling: Annotated[dict[str, Any], _SAMPLING_FLAGS],
    engine: EngineFlags,
    prompts: Annotated[list[str] | None, _PROMPTS] = None,
    file: Annotated[Path | None, _FILE] = None,
    image: Annotated[list[Path] | None, _IMAGE] = None,
    raw: Annotated[bool, _RAW] = False,
    system: Annotated[str | None, _SYSTEM] = None,
    beam_width: Annotated[int | None, _BEAM_WIDTH] = None,
    config: ConfigFile = None,
    output_json: OutputJson = None,
) -> None:
    """Answer prompts, streaming the text as it is generated."""
    output = Output(output_json, [file, config, *(image or ())])
    engine_config = EngineConfig.load(config, **engine)
    SamplingParams(**_with_defaults(sampling))  # A wrong flag must not be blamed on a file's line.
    entries = read_prompts(prompts or [], file)
    params = [_sampling_params(sampling, entry, has_record=bool(output_json)) for entry in entries]
    beams = None if beam_width is None else _beam_params(beam_width, sampling, entries)

    from minivllm.vision.images import open_images

    images = open_images(image or [])  # A wrong file is reported before the wait for torch.
    from minivllm import LLM

    llm = LLM(config=engine_config)
    if own := llm._engine.sampling_defaults:
        params = [_sampling_params({**own, **sampling}, e, bool(output_json)) for e in entries]
    requests = [entry.prompt for entry in entries]
    if _uses_chat_template(llm, raw, system):
        requests = [as_chat(request, system) for request in requests]
    if images:
        requests = [with_images(request, images) for request in requests]

    start = time.perf_counter()
    if beams:
        results = llm.beam_search(requests, beams)
        chunks = run_output.beams_as_chunks(results)
        num_samples = [len(result.sequences) for result in results]
    else:
        chunks = _start_stream(llm, entries, requests, params)
        num_samples = [request_params.n for request_params in params]
    as_ids = llm.get_tokenizer() is None
    with closing(chunks):
        outputs, first_token = run_output.collect(chunks, num_samples, not output.to_stdout, as_ids)
    speed = run_output.speed(outputs, first_token - start, time.perf_counter() - start)

    rows = []
    for request_output, request_params in zip(outputs, params, strict=True):
        rows += run_output.record_rows(request_output, asdict(beams or request_params))
    facts = {"model_id": llm.config.model, "backend": llm.config.backend, "setting": llm.backend}
    record = new_record("run", **facts, **speed, options=asdict(llm.config), outputs=rows)
    output.save(record)
    run_output.print_summary(record)


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    wants_sampling = options.keys() & {"top_k", "top_p", "min_p"} or options.get("n", 1) != 1
    return {"max_tokens": DEFAULT_MAX_TOKENS, "temperature": 1 if wants_sampling else 0, **options}


def _sampling_params(flags: dict[str, Any], entry: PromptEntry, has_record: bool) -> SamplingParams:
    with _naming_line(entry):
        params = SamplingParams(**_with_defaults(flags | entry.sampling))
    if not has_record and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise InputError("Log-probabilities are not printed. Add --output-json FILE to save them.")
    return params


def _beam_params(width: int, flags: dict[str, Any], entries: list[PromptEntry]) -> BeamSearchParams:
    other_flags = flags.keys() - {"max_tokens", "ignore_eos"}
    if unsupported := other_flags.union(*(entry.sampling for entry in entries)):
        name = min(unsupported)
        raise InputError(f"Beam search does not take {name}, only --max-tokens and --ignore-eos.")
    max_tokens = flags.get("max_tokens", DEFAULT_MAX_TOKENS)
    return BeamSearchParams(width, max_tokens, ignore_eos=flags.get("ignore_eos", False))


def _uses_chat_template(llm: "LLM", raw: bool, system: str | None) -> bool:
    uses_template = not raw and bool(getattr(llm.get_tokenizer(), "chat_template", None))
    if system is not None and not uses_template:
        cause = "--raw turns it off" if raw else "this model has none"
        raise InputError(f"--system needs a chat template, and {cause}. Put it in the prompt.")
    return uses_template


def _start_stream(
    llm: "LLM", entries: list[PromptEntry], requests: list[Prompt], params: list[SamplingParams]
) -> "Stream":
    try:
        return llm.stream(requests, params)
    except InputError:
        # Each is tried alone, to name the line at fault. A stream that is not read starts nothing.
        for entry, request, request_params in zip(entries, requests, params, strict=True):
            if entry.where:
                with _naming_line(entry):
                    llm.stream(request, request_params)
        raise


@contextmanager
def _naming_line(entry: PromptEntry) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{entry.where}: {error}" if entry.where else error) from None
