"""Reads PEFT's adapter_config.json, and refuses all that is more than plain LoRA."""

import re
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from minivllm.errors import InputError
from minivllm.records.record import read_json

T = TypeVar("T")

CONFIG = "adapter_config.json"
MERGE = "Merge it into the model with PEFT's merge_and_unload()."

# Each changes what the model computes, unless it is empty or false.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "lora_bias": "biases",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on bare parameters, such as experts'",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# The others, such as PiSSA's and LoftQ's, also change the base model's weights.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal")


class AdapterConfig(BaseModel):
    """The fields that bear on inference, with PEFT's names, defaults and rules of matching."""

    r: PositiveInt
    lora_alpha: FiniteFloat
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] = {}
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] = []
    layers_to_transform: Annotated[list[int] | int, Field(union_mode="left_to_right")] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        values = {key: value for key, value in read_json(path).items() if value is not None}
        _refuse_unsupported(values)
        try:
            return cls.model_validate(values)
        except ValidationError as failure:
            error = failure.errors()[0]
            problem = f"{CONFIG} has no valid {error['loc'][0]} ({error['msg']})."
            raise InputError(f"{problem} Save it again with PEFT.") from None

    def rank(self, module: str) -> int:
        return _look_up(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _look_up(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return float(alpha / (rank**0.5 if self.use_rslora else rank))

    def targets(self, module: str, layer: int) -> bool:
        """Whether PEFT would load this module's tensors."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _matches(self.exclude_modules, module):
            return False
        if isinstance(targets, list) and module in targets:
            return True
        if layers not in ([], layer) and (isinstance(layers, int) or layer not in layers):
            return False
        return targets is None or targets == re.compile("all-linear") or _matches(targets, module)


def _refuse_unsupported(values: dict[str, Any]) -> None:
    if (kind := values.get("peft_type", "LORA")) != "LORA":
        raise InputError(f"Its peft_type is {kind}, and only LORA is supported. {MERGE}")
    for key, what in _UNSUPPORTED.items():
        if values.get(key):
            raise InputError(f"It has {what} ({key}), which is not supported. {MERGE}")
    if (bias := values.get("bias", "none")) != "none":
        raise InputError(f"It has trained biases (bias is {bias}), which is not supported. {MERGE}")
    if str(start := values.get("init_lora_weights", True)).lower() not in _PLAIN_INITIALISATIONS:
        raise InputError(
            f"Its init_lora_weights is {start}, which may need changed base weights. "
            "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it."
        )


def _matches(names: list[str] | re.Pattern[str], module: str) -> bool:
    if isinstance(names, list):
        return any(f".{module}".endswith(f".{name}") for name in names)
    return bool(names.fullmatch(module))


def _look_up(patterns: dict[re.Pattern[str], T], module: str, default: T) -> T:
    found = (key for key in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return next((patterns[key] for key in found), default)
