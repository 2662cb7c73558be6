"""SmolVLM against transformers, and what may be sent as an image."""

import base64
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps
from transformers.modeling_outputs import BaseModelOutput

from minivllm import SamplingParams
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.vision.encoder import ImageEncoder
from minivllm.vision.images import open_image
from support.commands import eventually, record_of
from support.models import load
from support.servers import serving

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=12)

pytestmark = pytest.mark.xdist_group("images")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An image is one tile, since each takes seconds."""
    return with_longest_edge(512, tmp_path_factory.mktemp("smolvlm"))


def with_longest_edge(pixels, folder):
    """The published model, which would cut an image into sixteen tiles of 512 pixels."""
    checkpoint = Checkpoint(SMOLVLM)
    for path in checkpoint.weight_files()[0].parent.iterdir():
        if path.name == "preprocessor_config.json":
            (folder / path.name).write_text(
                json.dumps(json.loads(path.read_text()) | {"size": {"longest_edge": pixels}})
            )
        else:
            (folder / path.name).symlink_to(path)
    return folder


def drawing(colour, shape="ellipse"):
    image = Image.new("RGB", (300, 140), "white")
    getattr(ImageDraw.Draw(image), shape)((170, 20, 270, 120), fill=colour)
    return image


def as_bytes(image, format="PNG", **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def as_url(image):
    url = "data:image/png;base64," + base64.b64encode(as_bytes(image)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def question(*images, text="What colour is the shape?"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def encode_each_tile_once(encoder):
    """Tiles do not attend to one another, and four of the nine below are repeats."""
    forward, known = encoder.forward, {}

    def encode(tile):
        if (key := tile.numpy().tobytes()) not in known:
            known[key] = forward(tile[None]).last_hidden_state
        return known[key]

    def encode_all(inputs_embeds, attention_mask=None, **_):
        assert attention_mask is None or attention_mask.all()
        return BaseModelOutput(torch.cat([*map(encode, inputs_embeds)]))

    encoder.forward = encode_all


@pytest.mark.network
def test_answers_equal_transformers_and_images_share_no_block(tmp_path):
    folder = with_longest_edge(1024, tmp_path)
    red, blue = drawing("red"), drawing("blue", "rectangle")
    asked = [
        question(red),
        question(blue, red, text="What differs?"),
        question(text="Name a colour."),
    ]
    llm = load(folder, kv_cache_dtype="float32", max_num_batched_tokens=100)
    outputs = llm.chat(asked, GREEDY)

    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    encode_each_tile_once(model.model.vision_model.encoder)
    for messages, output in zip(asked, outputs, strict=True):
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0].tolist()
        assert output.prompt_token_ids + output.outputs[0].token_ids == expected

    # Their first tiles are equal, and so are all their token ids.
    again, other = llm.chat([question(red), question(blue)], GREEDY)
    assert other.prompt_token_ids == again.prompt_token_ids and again.num_cached_tokens > 190
    assert again.outputs == outputs[0].outputs and "Red" in again.outputs[0].text
    assert "Blue" in other.outputs[0].text
    llm.reset_prefix_cache()
    llm.chat(question(red), GREEDY)
    assert llm.chat(question(blue), GREEDY)[0].num_cached_tokens == 0


@pytest.mark.network
def test_the_server_takes_data_urls_and_nothing_else(folder, tmp_path):
    drawing("red").save(path := tmp_path / "red.png")
    with (
        serving(folder, {"threads": 2}) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        text = {"type": "text", "text": "What colour is the shape?"}
        assert "Green" in server.chat([as_url(drawing("green")), text]).choices[0].message.content
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/red.png"
        for url in (link, str(path), path.as_uri()):
            for part in (
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "image", "image": url},
            ):
                with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                    server.chat([part, text])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        for content, message in (
            ([as_url(drawing("red"))] * 9, "the limit is 8"),
            ([as_url(drawing("red")), {"type": "text", "text": "<image>"}], "Each image needs one"),
            ([{"type": "image"}], "An image is"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                server.chat(content)


@pytest.mark.network
def test_run_takes_an_image(folder, tmp_path):
    drawing("red").save(tmp_path / "red.jpg")
    record = record_of(
        "run",
        "What colour is the shape?",
        "--model",
        folder,
        "--image",
        tmp_path / "red.jpg",
        "--max-tokens",
        4,
    )
    assert "Red" in record["outputs"][0]["text"]


def test_a_text_model_refuses_images(tiny):
    with pytest.raises(ValueError, match="takes no images"):
        load(tiny()).chat(question(drawing("red")))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: as_bytes(drawing("red"))[:200], "damaged"),
        (lambda: b"%PDF-1.4", "not an image"),
        (lambda: "data:image/png;base64,", "base64"),
        (lambda: "data:image/png;base64,!!", "not valid base64"),
        (lambda: as_bytes(Image.new("1", (8000, 8000))), "pixels"),
        (lambda: as_bytes(Image.new("1", (20000, 20000))), "pixels"),
        (lambda: bytes(33 << 20), "larger than"),
    ],
)
def test_a_broken_or_oversized_image_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        open_image(source(), "It")


def test_images_read_as_people_see_them():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert open_image(as_bytes(drawing("red"), "JPEG", exif=turned), "").size == (140, 300)
    for image, seen in (
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("I;16", (2, 2), 128 * 257), (128, 128, 128)),
        (Image.new("RGB", (2, 2), "red").convert("P"), (255, 0, 0)),
    ):
        assert open_image(as_bytes(image), "").getpixel((0, 0)) == seen
    assert open_image(Image.new("I", (2, 2), 90), "").getpixel((0, 0)) == (90, 90, 90)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_turns_as_in_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = as_bytes(drawing("red"), exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert open_image(data, "").tobytes() == expected.tobytes()


def test_faulty_exif_does_not_spoil_sound_pixels():
    data = as_bytes(drawing("red"), exif=b"Exif\0\0not a TIFF header")
    assert open_image(data, "").tobytes() == drawing("red").tobytes()


@pytest.mark.network
def test_images_that_wait_do_not_hold_up_text(folder, monkeypatch):
    gate, seen = threading.Event(), []

    def held(*_):
        seen.append(gate.wait(60))
        raise InputError("Let go.")

    monkeypatch.setattr(ImageEncoder, "process", held)
    body = {"messages": [{"role": "user", "content": [as_url(drawing("red"))]}]}
    with serving(folder) as server, ThreadPoolExecutor(40) as pool:
        free = server.server.service.free_slots
        answers = [pool.submit(server.post, "/v1/chat/completions", body) for _ in range(40)]
        eventually(lambda: server.server.service.free_slots == free - 40)
        assert server.chat(max_tokens=1).usage.completion_tokens == 1 and not seen
        gate.set()
        assert {answer.result()[0] for answer in answers} == {400}
        with pytest.raises(openai.BadRequestError, match="0 image"):
            server.chat("What is <image>?")
