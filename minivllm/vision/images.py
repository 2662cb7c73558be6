"""Opens a prompt's images. A string is only ever a data URL, never a path or a link."""

import base64
import contextlib
import io
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from minivllm.errors import InputError
from minivllm.text.chat import IMAGE_PART
from minivllm.utils.units import format_size

MAX_IMAGES = 8
MAX_IMAGE_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# ImageOps.exif_transpose also rewrites the EXIF, and fails if any other tag is faulty.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def take_images(messages: Any) -> tuple[Any, list[Any]]:
    """Returns the conversation with each image replaced by IMAGE_PART, and the images."""
    images: list[Any] = []

    def replace_image(part: Any) -> Any:
        match part:
            case {"type": "image_url", "image_url": {"url": image} | image}:
                images.append(image)
            case (
                {"type": "image", "image": image}
                | {"type": "image", "url": image}
                | {"image_pil": image}
            ):
                images.append(image)
            case {"type": "image" | "image_url"}:
                raise InputError(
                    'An image is {"type": "image", "image": …} or '
                    '{"type": "image_url", "image_url": {"url": …}}.'
                )
            case _:
                return part
        return IMAGE_PART

    if not isinstance(messages, list | tuple):
        return messages, []  # The chat template's checks will refuse it.
    stripped = []
    for message in messages:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            message = {**message, "content": list(map(replace_image, message["content"]))}
        stripped.append(message)
    return stripped, images


def open_images(sources: Sequence[Any]) -> list[Image.Image]:
    if len(sources) > MAX_IMAGES:
        raise InputError(f"The prompt has {len(sources)} images, and the limit is {MAX_IMAGES}.")
    return [open_image(source, f"Image {number}") for number, source in enumerate(sources, 1)]


def open_image(source: Any, name: str) -> Image.Image:
    """Returns the image upright and in RGB, with white behind anything transparent."""
    name = str(source) if isinstance(source, os.PathLike) else name
    data = None if isinstance(source, Image.Image) else _read_bytes(source, name)
    if data is None and (source.mode == "F" or 0 in source.size):
        raise InputError(f"{name} is empty, or of floats with no known range. Give 8-bit pixels.")
    too_large = InputError(f"{name} has more than {MAX_PIXELS:,} pixels. Make it smaller.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = source if data is None else Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height <= MAX_PIXELS:  # Known from the header, before decoding.
                return _to_rgb(_upright(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in one of: {', '.join(FORMATS)}.") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(f"{name} is damaged ({error}).") from None
    raise too_large


def _upright(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation, if any. Cameras often write faulty EXIF beside sound pixels."""
    image.load()
    with contextlib.suppress(Exception):
        orientation = image.getexif()[ExifTags.Base.Orientation]
        return image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    # A plain conversion would clip a 16-bit image to white.
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = image.convert("I").point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _read_bytes(source: Any, name: str) -> bytes:
    if isinstance(source, os.PathLike):
        try:
            with Path(source).open("rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from error
    elif isinstance(source, str) and source[:5].lower() == "data:":
        try:
            source = base64.b64decode("".join(source.partition(",")[2].split()), validate=True)
        except ValueError:
            raise InputError(f"{name} is a data URL that is not valid base64.") from None
        if not source:
            raise InputError(f"{name} is a data URL with no base64 data after its comma.")
    if not isinstance(source, bytes):
        raise InputError(
            f"{name} must be a data URL, as in data:image/png;base64,…: no link is fetched and no "
            "file is read by name. Python may also give a Path, bytes or a PIL image."
        )
    if len(source) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is larger than the limit of {format_size(MAX_IMAGE_BYTES)}.")
    return source
