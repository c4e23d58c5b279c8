import random

import pytest

from allennlp_t5heads.tokenization.spec import AddedToken, TokenizerSpec, template
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from allennlp_t5heads.tokenization.training import train_tokenizer
from allennlp_t5heads.tokenization.trimming import needed_ids, restrict, used_ids
from support.texts import SENTENCES
from support.tokenizer_files import write_tokenizer


def trim(tokenizer, texts, **options):
    return restrict(tokenizer, sorted(needed_ids(tokenizer, used_ids(tokenizer, texts), **options)))


def pieces(tokenizer, texts):
    return [tokenizer.pieces(row) for row in tokenizer.encode(texts)]


def unigram(scores):
    specials = ["<pad>", "</s>", "<unk>"]
    vocabulary = [(name, 0.0) for name in specials] + list(scores.items())
    spaces = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    pipeline = {
        "normalizer": None,
        "pre_tokenizer": spaces,
        "model": {"type": "Unigram", "unk_id": 2, "vocab": vocabulary},
        "post_processor": template([], "</s>", {"</s>": 1}),
        "decoder": spaces,
    }
    return TextTokenizer(TokenizerSpec(pipeline, list(map(AddedToken, specials))))


@pytest.mark.parametrize("kind", ["t5", "mt5", "umt5", "madlad", "bpe", "codet5", "trained"])
def test_texts_tokenize_as_before_and_others_stay_spellable(tmp_path, kind):
    if kind == "trained":
        whole = train_tokenizer(SENTENCES, 300)
    else:
        whole = TextTokenizer.load(write_tokenizer(tmp_path, kind))
    others = [*SENTENCES, "中文 <tag>"]
    for seed in range(5):
        texts = random.Random(seed).sample(SENTENCES, 4)
        trimmed = trim(whole, texts, all_scripts=seed % 2)
        assert len(trimmed) < len(whole)
        assert pieces(trimmed, texts) == pieces(whole, texts)
        assert trimmed.decode(trimmed.encode(others)) == whole.decode(whole.encode(others))
        assert sorted(trimmed.pieces(trimmed.sentinel_ids)) == sorted(
            whole.pieces(whole.sentinel_ids)
        )


def test_letters_of_other_scripts_go_only_when_asked():
    whole = unigram({**dict.fromkeys("▁aßя中7€", -1.0), "▁q": -1.0, "▁a": -1.0, "aa": -9.0})
    assert trim(whole, ["a"]).unrepresentable("q ßя中7€") == ""
    assert trim(whole, ["a"], all_scripts=False).unrepresentable("q ßя中7€") == "я中"
    assert trim(whole, ["aя"], all_scripts=False).unrepresentable("q ßя中7€") == "中"


def test_unknown_character_does_not_become_cheaper():
    # "a" alone is unknown, and scores 10 below the rarest piece. Without "rare", a|bcd would win.
    whole = unigram({"▁": -1.0, "ab": -15.0, "cd": -15.0, "bcd": -1.0, "rare": -40.0})
    texts = ["abcd", "bcd"]
    assert pieces(trim(whole, texts), texts) == pieces(whole, texts)
    assert pieces(whole, texts)[0] == ["▁", "ab", "cd", "</s>"]
