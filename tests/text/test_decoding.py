"""Text files open in every Unicode encoding, whatever they hold."""

import io
import pickle
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from minivllm.errors import InputError
from minivllm.utils.files import read_stream

CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")


def read(data):
    return read_stream(io.BytesIO(data), "f", 1 << 20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@given(text=st.text(CHARACTERS))
@example(text="Hi!\n")
@example(text="5 µs")
@example(text="🎉🔥✨\n")
@example(text="東京タワー")
@example(text="\x1b[31mred\x1b[0m")
@example(text='<meta charset="windows-1252">café')
def test_any_unicode_text_is_read_as_written(encoding, text):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@given(first=st.sampled_from("a#{é\n"), rest=st.text(CHARACTERS))
def test_a_wide_encoding_needs_no_byte_order_mark(encoding, first, rest):
    assert read((first + rest).encode(encoding)) == first + rest


@pytest.mark.parametrize("text", ["µs", "café", "Größe: “5 €”\n"])
def test_windows_1252_is_read_with_a_warning(text, monkeypatch):
    warnings = []
    monkeypatch.setattr("minivllm.utils.files.logger.warning", lambda *call: warnings.append(call))
    assert read(text.encode("cp1252")) == text
    assert len(warnings) == 1


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"hello\0world\n",
        pickle.dumps({"a": 1}),
        random.Random(0).randbytes(4000),
    ],
    ids=["png", "stray zero", "pickle", "random"],
)
def test_a_binary_file_is_refused(data):
    with pytest.raises(InputError, match="f is not a text file"):
        read(data)
