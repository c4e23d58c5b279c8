"""Pieces of text for tokens that come one by one, with each kind of tokenizer."""

import random

import pytest

from allennlp_t5heads.serving.limits import Refusal, Room
from allennlp_t5heads.serving.transcript import END, STOP, Token, Transcript
from allennlp_t5heads.tokenization import TextTokenizer
from support.tokenizer_files import arbitrary_texts, write_tokenizer


@pytest.mark.parametrize("kind", ["t5", "mt5", "byt5", "codet5"])
def test_pieces_join_to_the_text_up_to_a_stop_however_they_come(kind, tmp_path):
    tokenizer, rng = TextTokenizer.load(write_tokenizer(tmp_path, kind)), random.Random(0)
    spellings = tokenizer.token_bytes()
    for ids in tokenizer.encode(list(arbitrary_texts(0, 100))):
        (text,), start = tokenizer.decode([ids]), rng.randrange(12)
        stop = text[start : start + rng.randrange(1, 4)] or "never"
        whole, streamed = (Transcript(spellings, tokenizer.eos_id, [stop], False) for _ in range(2))
        tokens = [Token(id, 0.0, []) for id in ids]
        whole.read(tokens, text, END)
        for count in range(1, len(ids)):
            if not streamed.finish:
                certain = tokenizer.decode([ids[:count]])[0].rstrip("\ufffd").rstrip()
                streamed.read(tokens[count - 1 : count], certain, None)
        if not streamed.finish:
            streamed.read(tokens[-1:], text, END)
        assert whole.text == streamed.text == text.partition(stop)[0]
        assert whole.finish == streamed.finish == (STOP if stop in text else END)


def test_each_token_gets_its_own_text_at_once():
    transcript = Transcript([b"", b" Gr", b"\xc3", b"\xbc", b"n", b" ", b"Tee"], 0, [], False)
    texts = ["Gr", "Gr", "Grü", "Grün", "Grün", "Grün Tee"]
    counts = []
    for id, text in enumerate(texts, 1):
        transcript.read([Token(id, 0.0, [])], text, None)
        counts.append(len(transcript.tokens))
    assert [token.text for token in transcript.tokens] == ["Gr", "", "ü", "n", " ", "Tee"]
    assert counts == [1, 2, 3, 4, 4, 6]


def test_large_requests_leave_room_for_small_ones():
    room = Room(100)
    room.take(40)
    with pytest.raises(Refusal, match="queue is full"):
        room.take(40)
    room.take(10)
    room.give_back(40)
    room.take(40)
