"""SmolVLM's processor and vision tower, from transformers. The decoder sees only embeddings."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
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

KEPT_TILES = 256  # A conversation sends its images again with each turn.
_PARTS = ("vision_model", "connector")


class ImageEncoder:
    """An image is cut into tiles, followed by one of the whole. Each becomes a run of tokens."""

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, tokenizer: Tokenizer, device: torch.device
    ) -> None:
        self._checkpoint, self._weights, self._tokenizer = checkpoint, weights, tokenizer
        self._device, self._token = device, checkpoint.spec.image_token
        self._dtype = torch.float32 if device.type == "cpu" else weights.dtype
        self._kept: OrderedDict[tuple[bytes, int], Any] = OrderedDict()
        self._processing, self._embedding = threading.Lock(), threading.Lock()
        self._processor: Any = None
        self._tower: Any = None
        if device.type != "cpu":  # Once the KV pool has its share, there may be no room.
            self._tower = self._load_tower()

    def check_marks(self, text: str, images: int) -> None:
        mark = self._tokenizer.inner.convert_ids_to_tokens(self._token)
        if (marks := text.count(mark)) != images:
            raise InputError(
                f"The prompt has {images} image(s), and {mark} {marks} time(s). Each image needs "
                "one, which a chat template adds. Other text may not hold it."
            )

    def process(
        self, text: str, images: list[Image.Image], special: bool
    ) -> tuple[list[int], Tensor]:
        """The tokens, with room for each image where the text has its mark, and all the tiles."""
        with self._processing:
            processor = self._processor = self._processor or self._load_processor()
            made = processor(
                text=text, images=[images], add_special_tokens=special, return_tensors="pt"
            )
        return made["input_ids"][0].tolist(), made["pixel_values"][0]

    def embed(
        self, tokens: Sequence[int], images: list[Image.Image], tiles: Tensor
    ) -> tuple[ImageFeature, ...]:
        digests = (
            hashlib.sha256(repr(one.size).encode() + one.tobytes()).digest() for one in images
        )
        runs = groupby(range(len(tokens)), lambda place: tokens[place] == self._token)
        starts = [next(places) for is_image, places in runs if is_image]
        whole = self._tokenizer.inner.convert_tokens_to_ids(self._processor.global_image_tag)
        pictures, digest, index = [], next(digests), 0
        with self._embedding, progress("Reading images", _in_foreground()) as report:
            for start, tile in zip(starts, tiles, strict=True):
                pictures.append(
                    ImageFeature(start, digest, self._embed_tile((digest, index), tile))
                )
                digest, index = (
                    (next(digests, b""), 0) if tokens[start - 1] == whole else (digest, index + 1)
                )
                report(len(pictures), len(starts))
        return tuple(pictures)

    @torch.inference_mode()
    def _embed_tile(self, key: tuple[bytes, int], tile: Tensor) -> Any:
        """One at a time, so that a tile's bits do not depend on what came with it."""
        if key not in self._kept:
            tower = self._tower = self._tower or self._load_tower()
            features = tower.vision_model(
                tile[None].to(self._device, self._dtype)
            ).last_hidden_state
            self._kept[key] = tower.connector(features)[0].float().cpu().numpy()
            if len(self._kept) > KEPT_TILES:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        return self._kept[key]

    def _load_processor(self) -> Any:
        from transformers import Idefics3ImageProcessorPil, Idefics3Processor

        folder, config = self._checkpoint.folder, self._checkpoint.config
        try:
            images = Idefics3ImageProcessorPil.from_pretrained(folder, local_files_only=True)
        except OSError as error:
            raise InputError(
                f"{folder} has no preprocessor_config.json, which images need."
            ) from error
        vision = config["vision_config"]
        side = vision["image_size"] // vision["patch_size"] // config.get("scale_factor", 2)
        return Idefics3Processor(images, self._tokenizer.inner, image_seq_len=side**2)

    def _load_tower(self) -> Any:
        from transformers import Idefics3Config
        from transformers.models.idefics3 import modeling_idefics3 as modeling

        config = Idefics3Config.from_dict(self._checkpoint.config, attn_implementation="sdpa")
        with torch.device("meta"):
            parts = (
                modeling.Idefics3VisionTransformer(config.vision_config),
                modeling.Idefics3Connector(config),
            )
        tower = torch.nn.ModuleDict(dict(zip(_PARTS, parts, strict=True)))
        state = {
            name: self._weights.read(f"model.{name}", *empty.shape).to(self._device, self._dtype)
            for name, empty in tower.state_dict().items()
        }
        tower.load_state_dict(state, assign=True)
        return tower.eval()


def _in_foreground() -> bool:
    return threading.current_thread() is threading.main_thread()
