import pytest
import transformers

from allennlp_t5heads.tokenization import TextTokenizer
from allennlp_t5heads.tokenization.extending import extend, missing_characters
from allennlp_t5heads.tokenization.training import train_tokenizer
from support.texts import SENTENCES
from support.tokenizer_files import arbitrary_texts, write_tokenizer

TOKENS = ["<hl>", "{", "}", "é"]
TEXTS = ["a <hl> b<hl>c", "<hl> Haus <hl>", '{"a": {"b": 1}, "c": { }}', "Café é"]


def load(folder, kind):
    write_tokenizer(folder, kind.replace(".json", ""))
    if kind.endswith(".json"):
        (folder / "spiece.model").unlink()
    return TextTokenizer.load(folder)


@pytest.mark.parametrize("kind", ["t5", "t5.json", "mt5", "bpe", "codet5", "umt5", "byt5"])
def test_text_comes_back_with_its_spacing_and_old_ids_stay(tmp_path, kind):
    old = load(tmp_path / "old", kind)
    extend(extend(old, TOKENS[:2]), TOKENS).save(tmp_path / "new")
    new = TextTokenizer.load(tmp_path / "new")
    assert new.decode(new.encode(TEXTS)) == TEXTS
    assert new.spec.ids["<hl>"] in new.encode(TEXTS)[0]
    others = [*SENTENCES, "a <extra_id_1> b </s>"] if old.sentinels else SENTENCES
    assert new.encode(others) == old.encode(others)
    assert new.decode(new.encode(others), True) == old.decode(old.encode(others), True)


@pytest.mark.parametrize("kind", ["t5", "t5.json", "mt5", "bpe", "codet5"])
def test_transformers_gives_the_same_ids(tmp_path, kind):
    new = extend(load(tmp_path / "old", kind), [*TOKENS, "\n", "～ﬁ"])
    new.save(tmp_path / "new")
    texts = [*TEXTS, "a～ﬁ\nb <extra_id_0>", *arbitrary_texts(seed=1)]
    theirs = transformers.AutoTokenizer.from_pretrained(str(tmp_path / "new"))
    assert theirs(texts)["input_ids"] == new.encode(texts)


@pytest.mark.parametrize("kind", ["t5", "t5.json", "mt5", "bpe", "umt5", "trained"])
def test_the_missing_characters_cure_every_text(tmp_path, kind):
    texts = [
        "if a:\n\tb\n    c  d",
        "下雨了，在家：好？",
        "x² … a\xa0b 👩\u200d💻",
        "a <extra_id_1> b",
    ]
    old = train_tokenizer(SENTENCES, 200, 2) if kind == "trained" else load(tmp_path / "old", kind)
    extend(old, missing_characters(old, texts)).save(tmp_path / "new")
    new = TextTokenizer.load(tmp_path / "new")
    assert new.decode(new.encode(texts), keep_sentinels=True) == texts
    assert new.encode(SENTENCES) == old.encode(SENTENCES)
    if kind != "umt5":  # the classic stack's transformers has no byte fallback
        theirs = transformers.AutoTokenizer.from_pretrained(str(tmp_path / "new"))
        assert theirs(texts)["input_ids"] == new.encode(texts)


def test_missing_characters_include_what_the_normaliser_composes(tmp_path):
    old, texts = load(tmp_path, "t5"), ["Haus 中", "Cafe\u0301"]
    new = extend(old, missing_characters(old, texts))
    assert new.decode(new.encode(texts)) == ["Haus 中", "Café"]
