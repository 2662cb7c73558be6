"""How a caller names an adapter."""

import os
from dataclasses import dataclass

from minivllm.utils.options import check, integer, text


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter, in a folder or on the hub. It is read once for each id and path."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        check("lora_name", self.lora_name, text())
        check("lora_int_id", self.lora_int_id, integer(1))
        check("lora_path", self.lora_path, text())
