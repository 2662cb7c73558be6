"""The options of `minivllm quantize`. Each field is a flag."""

import math
import re
from dataclasses import dataclass

from minivllm.config.engine_config import GROUP_SIZE
from minivllm.errors import InputError
from minivllm.loader.scheme import MIXED, Scheme, default_group_size
from minivllm.model.layer_spec import Matrix
from minivllm.model.spec import ModelSpec
from minivllm.utils.options import SIZE, choice, integer, number, option, text, validate
from minivllm_kernels.shapes import Format

MatrixId = tuple[int, str]  # A layer's index, and a key of `LayerSpec.matrices`.

MIN_CALIBRATION_TOKENS = 64
MAX_CALIBRATION_TOKENS = 1 << 20
_BITS_BY_METHOD = {"int8": [8], "awq": [4], "gptq": [4, 8], "mixed": []}
DEFAULT_BITS_PER_WEIGHT = 5.25


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    method: str = option(
        "int8",
        choice(*_BITS_BY_METHOD),
        "int8 (round to nearest), awq, gptq, or mixed: the most accurate for its size, with 4 to 8 "
        "bits chosen for each matrix. Only minivllm loads mixed.",
    )
    bits: int | None = option(None, integer(4, 8), "Bits per weight. gptq takes 4 (default) or 8.")
    bits_per_weight: float | None = option(
        None,
        number(0, 32, above=True),
        "mixed's budget: the most bits a weight, on average and with the scales. From a little "
        f"over 4.5; {DEFAULT_BITS_PER_WEIGHT:g} if there is no --max-size or --max-kl.",
    )
    max_size: int | None = option(None, SIZE, "mixed's budget, as the size of the weights' files.")
    group_size: int | None = option(
        None,
        GROUP_SIZE,
        "Weights that share a scale. If unset: a whole row for int8, or else the largest of 128, "
        "64 and 32 that fits.",
    )
    calibration: str | None = option(
        None,
        text("FILE"),
        "Text, or JSON Lines of prompts or messages. If unset: Python's manual, or for mixed, "
        "text that the model writes.",
    )
    calibration_tokens: int | None = option(
        None,
        integer(MIN_CALIBRATION_TOKENS, MAX_CALIBRATION_TOKENS),
        "Calibrate on up to this many tokens; 16,384 if unset, or 8,192 for mixed.",
    )
    max_kl: float | None = option(
        None,
        number(0, above=True),
        "Leave the most sensitive layers unquantised, or with mixed widen them, until the KL "
        "divergence is under this.",
    )
    skip_layers: str | None = option(
        None,
        text("LAYER,.."),
        "Leave these unquantised: layer numbers, ranges such as 0-2, or modules such as down_proj.",
    )

    def __post_init__(self) -> None:
        validate(self)
        if self.method == "mixed" and (self.bits or self.group_size):
            raise InputError(
                "mixed chooses each matrix's bits and groups. Give it --bits-per-weight or "
                "--max-size, in place of --bits and --group-size."
            )
        if self.method != "mixed" and (self.bits_per_weight, self.max_size) != (None, None):
            raise InputError("--bits-per-weight and --max-size need --method mixed.")
        if self.bits is not None and self.bits not in _BITS_BY_METHOD[self.method]:
            raise InputError("awq has 4 bits, int8 has 8, and gptq has 4 or 8. Change --bits.")

    @property
    def num_tokens(self) -> int:
        return self.calibration_tokens or (8192 if self.method == "mixed" else 16384)

    def max_bytes(self, parameters: int) -> float:
        """The budget of `mixed`, for the weights' files."""
        has_other_limit = self.max_size is not None or self.max_kl
        bits = self.bits_per_weight or (math.inf if has_other_limit else DEFAULT_BITS_PER_WEIGHT)
        return min(bits * parameters / 8, math.inf if self.max_size is None else self.max_size)

    def scheme(self, spec: ModelSpec) -> Scheme:
        if self.method == "mixed":
            return MIXED
        if self.method == "int8":
            scheme = Scheme("compressed-tensors", "int8", self.group_size, layout="packed")
        elif self.method == "awq" and (obstacle := _obstacle_to_awq(spec)):
            raise InputError(
                f"awq cannot rescale {spec.family}, which has {obstacle}. "
                "Use --method mixed, gptq or int8."
            )
        else:
            format: Format = "int8" if self.bits == 8 else "int4"
            group_size = self.group_size or default_group_size(spec)
            scheme = Scheme(self.method, format, group_size, layout=self.method)
        for matrix in matrices_by_id(spec).values():
            for name, outputs in matrix.modules.items():
                if scheme.group and matrix.inputs % scheme.group:
                    raise InputError(
                        f"{name} has {matrix.inputs} inputs, which do not divide into groups of "
                        f"{scheme.group}. Choose another --group-size, or --method int8 with none."
                    )
                if outputs % 8 and self.method != "int8":
                    raise InputError(
                        f"{name} has {outputs} outputs, and {self.method} needs a multiple of 8. "
                        "Use --method int8."
                    )
        return scheme

    @property
    def skip_words(self) -> list[str]:
        return (self.skip_layers or "").replace(",", " ").split()

    def skipped(self, spec: ModelSpec) -> set[MatrixId]:
        """The matrices that --skip-layers names. Fused modules, such as QKV, go together."""
        skipped = set()
        tables = spec.names.head, spec.names.embedding, spec.names.per_layer_embedding
        for word in self.skip_words:
            matches = _match_matrices(word, spec)
            if not matches and word not in tables:
                raise InputError(
                    f"--skip-layers {word} matches nothing. Give layers from 0 to "
                    f"{spec.num_layers - 1}, or a name such as {spec.names.attention_out}."
                )
            skipped |= matches
        if len(skipped) == len(matrices_by_id(spec)):
            raise InputError("--skip-layers leaves nothing to quantise.")
        return skipped


def _obstacle_to_awq(spec: ModelSpec) -> str | None:
    """AWQ moves scales into whatever makes a matrix's inputs, which nothing else may read."""
    obstacles = {
        "recurrent layers": spec.recurrent,
        "latent attention": spec.latent,
        "gated attention": spec.attention_gates,
        "a mixture of experts": spec.experts,
        "its norms after the residual sums": spec.post_norm,
        "no norm before its matrices": not (spec.names.attention_norm and spec.names.mlp_norm),
        "a norm of the values": spec.value_norm,
        "keys that serve as values": spec.keys_as_values,
        "layers that share KV": spec.kv_sources,
        "layers that differ in shape": spec.own_heads or spec.dense_sizes,
    }
    return next((name for name, is_present in obstacles.items() if is_present), None)


def matrices_by_id(spec: ModelSpec) -> dict[MatrixId, Matrix]:
    return {
        (index, name): matrix
        for index, layer in enumerate(spec.layers)
        for name, matrix in layer.matrices.items()
    }


def _match_matrices(word: str, spec: ModelSpec) -> set[MatrixId]:
    """`word` is a layer, a range of layers, or whole components of a module's dotted name."""
    if numbers := re.fullmatch(r"(\d+)(?:-(\d+))?", word):
        first, last = int(numbers[1]), int(numbers[2] or numbers[1])
        layers = range(first, last + 1) if last < spec.num_layers else ()
        return {(index, name) for index in layers for name in spec.layers[index].matrices}
    return {
        (index, name)
        for (index, name), matrix in matrices_by_id(spec).items()
        for module in matrix.modules
        if f".{word}." in f".{spec.names.root}{spec.names.layer.format(index)}{module}."
    }
