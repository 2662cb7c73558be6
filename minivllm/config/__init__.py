"""The engine's options, and the YAML files that hold them."""

# Pickles of release 1 name the class by this path.
from minivllm.config.engine_config import EngineConfig

__all__ = ["EngineConfig"]
