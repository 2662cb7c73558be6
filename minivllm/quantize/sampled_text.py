"""Calibration text that the model writes itself. It is more varied than any one document."""

import random

from minivllm.config.engine_config import EngineConfig
from minivllm.llm import LLM
from minivllm.model.spec import ModelSpec
from minivllm.quantize.calibration import CalibrationSet
from minivllm.sampling_params import SamplingParams
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.progress import progress

SEQ_LEN = 256
NUM_HELD_OUT = 4


def sample_calibration_set(
    config: EngineConfig, spec: ModelSpec, tokenizer: Tokenizer | None, num_tokens: int
) -> CalibrationSet:
    """Each sequence starts from a random token, and so is on a subject of its own."""
    length = min(SEQ_LEN, spec.max_positions, num_tokens)
    seeds = range(NUM_HELD_OUT + num_tokens // length)
    bos = tokenizer.encode("a")[:1] if tokenizer else []
    if tokenizer and bos != [tokenizer.inner.bos_token_id]:
        bos = []
    sequences = [[*bos, random.Random(seed).randrange(spec.vocab_size)] for seed in seeds]
    prompts = [{"prompt_token_ids": list(start)} for start in sequences]
    max_tokens = length - len(sequences[0])
    params = [SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True) for seed in seeds]
    with (
        LLM(config=config, max_model_len=length) as llm,
        progress("Writing the calibration text", unit="tokens") as report,
    ):
        for chunk in llm.stream(prompts, params):
            sequences[chunk.index] += chunk.token_ids
            report(sum(map(len, sequences)), len(sequences) * length)
    return CalibrationSet(sequences[NUM_HELD_OUT:], sequences[:NUM_HELD_OUT])
