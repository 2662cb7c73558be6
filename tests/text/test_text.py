import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from minivllm.text.detokenizer import Detokenizer
from minivllm.text.stop_strings import StopStrings
from support.models import byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer


def stream(stops, pieces, include=False):
    finder, shown = StopStrings(stops, include), []
    for piece in pieces:
        shown.append(finder.add(piece))
        if finder.matched:
            break
    return [*shown, finder.flush()], finder.matched


def test_a_stop_string_in_pieces_is_never_streamed():
    assert stream(["STOPHERE"], ["a ST", "OPH", "ERE b"]) == (["a ", "", "", ""], "STOPHERE")


def test_a_false_start_is_streamed_once():
    assert stream(["User:"], ["User", "!", "Us"]) == (["", "User!", "", "Us"], None)


def test_a_stop_string_can_be_kept():
    assert stream(["ab"], ["xa", "bc"], include=True) == (["x", "ab", ""], "ab")


@given(st.lists(st.text("ab", min_size=1, max_size=4), min_size=1), st.lists(st.text("abc")))
def test_stopping_does_not_depend_on_how_text_is_cut(stops, pieces):
    text = "".join(pieces)
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(stream(stops, pieces)[0]) == (text[: min(found)[1]] if found else text)


def detokenize(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@pytest.mark.parametrize("text", ["東京 tower", "a🙂👩‍👩‍👧b", "naïve"])
def test_split_characters_come_out_whole(text):
    pieces = detokenize(BYTES, BYTES.encode("前置き").ids, BYTES.encode(text).ids)
    assert "".join(pieces) == text and "" in pieces[1:-1]


@given(st.lists(st.integers(0, 258)))
def test_any_tokens_join_to_the_full_decode(tokens):
    assert "".join(detokenize(BYTES, [64], tokens)) == BYTES.decode(tokens)


def test_sentencepiece_spaces_and_bytes():
    words = ["▁Hello", "▁world", "<0xE6>", "<0x9D>", "<0xB1>"]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    assert (
        "".join(detokenize(tokenizer, [0], [1, 5, 1, 2, 3, 4, 2, 3, 4, 0]))
        == " world world東東 Hello"
    )
