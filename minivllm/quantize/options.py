"""What `quantize` is asked for. Each field is a flag."""

import re
from dataclasses import dataclass

from minivllm.config.engine_config import GROUP_SIZE
from minivllm.errors import InputError
from minivllm.loader.scheme import Scheme, default_group
from minivllm.model.spec import ModelSpec
from minivllm.utils.options import choice, integer, number, option, text, validate
from minivllm_kernels.shapes import Format

Place = tuple[int, str]  # A layer, and one of its `ModelSpec.matrices`.

MAX_CALIBRATION_TOKENS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    method: str = option("int8", choice("int8", "awq", "gptq"), "int8, awq or gptq.")
    bits: int | None = option(None, integer(4, 8), "4, or 8 for gptq.")
    group_size: int | None = option(
        None,
        GROUP_SIZE,
        "Inputs that share a scale; the largest of 128, 64 and 32 that fits if unset.",
    )
    calibration: str | None = option(
        None, text("FILE"), "Text, or JSON Lines of prompts or messages; Python's manual if unset."
    )
    calibration_tokens: int = option(
        16384, integer(64, MAX_CALIBRATION_TOKENS), "Most tokens to calibrate on."
    )
    max_kl: float | None = option(
        None,
        number(0, above=True),
        "Keep the most sensitive layers wide, until the KL is under this.",
    )
    skip_layers: str | None = option(
        None,
        text("LAYER,.."),
        "Keep these wide: numbers, ranges such as 0-2, or names such as down_proj.",
    )

    def __post_init__(self) -> None:
        validate(self)
        if (
            self.bits
            not in {"int8": (None, 8), "awq": (None, 4), "gptq": (None, 4, 8)}[self.method]
        ):
            raise InputError("awq has 4 bits, int8 has 8, and gptq has 4 or 8. Change --bits.")

    def scheme(self, spec: ModelSpec) -> Scheme:
        if self.method == "int8":
            scheme = Scheme("compressed-tensors", "int8", self.group_size, "packed")
        else:
            format: Format = "int8" if self.bits == 8 else "int4"
            scheme = Scheme(
                self.method, format, self.group_size or default_group(spec), self.method
            )
        if spec.experts and self.method != "int8":
            raise InputError(
                f"{self.method} does not calibrate experts. Use --method int8, or run the original "
                "with --quantization int4."
            )
        for matrix in spec.matrices.values():
            for name, outputs in matrix.modules.items():
                if scheme.group and matrix.inputs % scheme.group:
                    raise InputError(
                        f"{name} has {matrix.inputs} inputs, which do not divide into groups of "
                        f"{scheme.group}. Choose another --group-size, or --method int8 with none."
                    )
                if outputs % 8 and self.method != "int8":
                    raise InputError(
                        f"{name} has {outputs} outputs, and {self.method} packs them in eights. "
                        "Use --method int8."
                    )
        return scheme

    def skipped(self, spec: ModelSpec) -> set[Place]:
        """Modules that are multiplied as one, such as those of Q, K and V, are skipped as one."""
        names = {
            (index, place): [
                f".{spec.names.root}{spec.names.layer.format(index)}{one}."
                for one in matrix.modules
            ]
            for index in range(spec.num_layers)
            for place, matrix in spec.matrices.items()
        }
        skipped = set()
        for word in (self.skip_layers or "").replace(",", " ").split():
            if span := re.fullmatch(r"(\d+)(?:-(\d+))?", word):
                first, last = int(span[1]), int(span[2] or span[1])
                found = {one for one in names if first <= one[0] <= last < spec.num_layers}
            else:
                found = {one for one in names if any(f".{word}." in name for name in names[one])}
            if not found and word not in (spec.names.head, spec.names.embedding):
                raise InputError(
                    f"--skip-layers {word} matches nothing. Give layers from 0 to "
                    f"{spec.num_layers - 1}, or a name such as {spec.names.attention_out}."
                )
            skipped |= found
        if len(skipped) == len(names):
            raise InputError("--skip-layers leaves nothing to quantise.")
        return skipped
