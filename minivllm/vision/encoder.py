"""SmolVLM's processor and vision tower, from transformers. The decoder sees only embeddings."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from minivllm.core.step import ImageFeature
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import Weights
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.progress import progress

MAX_CACHED_TILES = 256  # The cache pays because a conversation resends its images with each turn.


class ImageEncoder:
    """An image becomes tiles, and then a global tile of the whole. Each fills a range of tokens."""

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, tokenizer: Tokenizer, device: torch.device
    ) -> None:
        self._checkpoint = checkpoint
        self._weights = weights
        self._tokenizer = tokenizer
        self._device = device
        self._dtype = torch.float32 if device.type == "cpu" else weights.dtype
        # An LRU cache of embeddings, by the image's digest and the tile's index.
        self._cache: OrderedDict[tuple[bytes, int], Any] = OrderedDict()
        self._processor_lock = threading.Lock()
        self._tower_lock = threading.Lock()
        if device.type != "cpu":
            _ = self._tower  # Loads it now: once the KV pool is allocated, there may be no room.

    def check_placeholders(self, text: str, images: int) -> None:
        """Checks that the text has one placeholder for each image."""
        placeholder = self._tokenizer.inner.convert_ids_to_tokens(self._checkpoint.spec.image_token)
        count = text.count(placeholder)
        if count != images:
            raise InputError(
                f"The prompt has {images} image(s), and {placeholder} {count} time(s). Each image "
                "needs one, which a chat template adds. Other text may not hold it."
            )

    def process(
        self, text: str, images: list[Image.Image], special: bool
    ) -> tuple[list[int], Tensor]:
        """Returns the tokens, with each placeholder expanded, and the pixels of all the tiles."""
        with self._processor_lock:
            inputs = self._processor(
                text=text, images=[images], add_special_tokens=special, return_tensors="pt"
            )
        return inputs["input_ids"][0].tolist(), inputs["pixel_values"][0]

    def embed(
        self, tokens: Sequence[int], images: list[Image.Image], tiles: Tensor
    ) -> tuple[ImageFeature, ...]:
        image_token = self._checkpoint.spec.image_token
        ranges = groupby(range(len(tokens)), lambda position: tokens[position] == image_token)
        starts = [next(positions) for is_image, positions in ranges if is_image]
        global_tag = self._tokenizer.inner.convert_tokens_to_ids(self._processor.global_image_tag)
        digests = map(_digest, images)
        digest, index = next(digests), 0
        features = []
        in_main_thread = threading.current_thread() is threading.main_thread()
        with (
            self._tower_lock,
            progress("Reading images", enabled=in_main_thread, unit="tiles") as report,
        ):
            for start, tile in zip(starts, tiles, strict=True):
                embeddings = self._embed_tile((digest, index), tile)
                features.append(ImageFeature(start, digest, embeddings))
                report(len(features), len(starts))
                index += 1
                if tokens[start - 1] == global_tag:  # The global tile is an image's last.
                    digest, index = next(digests, b""), 0
        return tuple(features)

    @torch.inference_mode()
    def _embed_tile(self, key: tuple[bytes, int], tile: Tensor) -> Any:
        """Tiles are not batched, so that a tile's bits do not depend on its neighbours."""
        if key not in self._cache:
            pixels = tile[None].to(self._device, self._dtype)
            hidden = self._tower.vision_model(pixels).last_hidden_state
            self._cache[key] = self._tower.connector(hidden)[0].float().cpu().numpy()
            if len(self._cache) > MAX_CACHED_TILES:
                self._cache.popitem(last=False)
        self._cache.move_to_end(key)
        return self._cache[key]

    @cached_property
    def _processor(self) -> Any:
        from transformers import Idefics3ImageProcessorPil, Idefics3Processor

        folder, config = self._checkpoint.folder, self._checkpoint.config
        try:
            tiler = Idefics3ImageProcessorPil.from_pretrained(folder, local_files_only=True)
        except OSError as error:
            message = f"{folder} has no preprocessor_config.json, which images need."
            raise InputError(message) from error
        vision = config["vision_config"]
        side = vision["image_size"] // vision["patch_size"] // config.get("scale_factor", 2)
        return Idefics3Processor(tiler, self._tokenizer.inner, image_seq_len=side**2)

    @cached_property
    def _tower(self) -> Any:
        from transformers import Idefics3Config
        from transformers.models.idefics3 import modeling_idefics3 as modeling

        config = Idefics3Config.from_dict(self._checkpoint.config, attn_implementation="sdpa")
        tower = torch.nn.Module()
        with torch.device("meta"):
            tower.vision_model = modeling.Idefics3VisionTransformer(config.vision_config)
            tower.connector = modeling.Idefics3Connector(config)
        state = {
            name: self._weights.read(f"model.{name}", *empty.shape).to(self._device, self._dtype)
            for name, empty in tower.state_dict().items()
        }
        tower.load_state_dict(state, assign=True)
        return tower.eval()


def _digest(image: Image.Image) -> bytes:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
