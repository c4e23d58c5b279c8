import copy
import json
import pickle
import random
import shutil
import unicodedata

import pytest
import sentencepiece
import tokenizers
import transformers

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from support.texts import SENTENCES
from support.tokenizer_files import arbitrary_texts, sentencepiece_model, write_tokenizer

SPIECE_KINDS = ["t5", "mt5", "madlad", "bpe", "verbatim"]
KINDS = [*SPIECE_KINDS, "umt5", "byt5", "codet5"]
TEXTS = SENTENCES + arbitrary_texts(seed=0)
AWKWARD = [
    "",
    "  two  spaces ",
    "a\nb\tc\xa0d",
    "ﬁ …",
    "中文 x😀",
    "a<extra_id_0> b",
    "a </s> b",
]
needs_transformers_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="transformers 4 treats odd spacing otherwise"
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {kind: write_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}
    for kind, folder in folders.items():
        model_type = kind if kind in ("mt5", "umt5") else "t5"
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folders


@pytest.fixture
def copy_of(folders, tmp_path):
    def make(kind, without=()):
        ignored = shutil.ignore_patterns(*without)
        return shutil.copytree(folders[kind], tmp_path / "copy", ignore=ignored)

    return make


def reference(folder):
    return transformers.AutoTokenizer.from_pretrained(str(folder))


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_bytes()), **changes}))


def random_rows(ids):
    return [random.Random(seed).choices(sorted(ids), k=12) for seed in range(100)]


@pytest.mark.parametrize("kind", SPIECE_KINDS)
def test_spiece_model_gives_the_ids_and_text_of_sentencepiece(folders, kind):
    library = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(kind))
    tokenizer = TextTokenizer.load(folders[kind])
    rows = tokenizer.encode(TEXTS)
    assert rows == library.encode(TEXTS, add_eos=True)
    shown = {
        i for i in range(3, len(library)) if not library.is_control(i)
    } - tokenizer.sentinel_ids
    rows = random_rows(shown) + [row for row in rows if tokenizer.unk_id not in row]
    assert tokenizer.decode(rows) == library.decode(rows)


def test_marks_and_emoji_survive(folders):
    tokenizer = TextTokenizer.load(folders["mt5"])
    texts = [unicodedata.normalize("NFD", "Größe tiếng Việt"), "ﾊﾟﾝﾀﾞ", "🦙"]
    assert tokenizer.decode(tokenizer.encode(texts)) == ["Größe tiếng Việt", "パンダ", "🦙"]
    assert tokenizer.pieces(tokenizer.encode(["🦙"])[0])[1:3] == ["<0xF0>", "<0x9F>"]


@pytest.mark.parametrize("without", [[], ["spiece.model"]])
def test_tokenizer_json_runs_as_written(copy_of, without):
    path = copy_of("t5", without) / "tokenizer.json"
    library = tokenizers.Tokenizer.from_file(str(path))
    library.normalizer = tokenizers.normalizers.Lowercase()
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single="<pad> $A </s>", special_tokens=[("<pad>", 0), ("</s>", 1)]
    )
    library.save(str(path))
    tokenizer = TextTokenizer.load(path.parent)
    assert tokenizer.encode(TEXTS) == [encoding.ids for encoding in library.encode_batch(TEXTS)]
    assert tokenizer.decode(tokenizer.encode(["Maria lives in Rome"])) == ["maria lives in rome"]
    assert tokenizer.start_ids == [0]


def test_editing_the_tokenizer_json_that_we_saved_takes_effect(folders, tmp_path):
    TextTokenizer.load(folders["t5"]).save(tmp_path)
    edit(tmp_path / "tokenizer.json", normalizer={"type": "Lowercase"})
    tokenizer = TextTokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode(["Das Haus"])) == ["das haus"]


@pytest.mark.parametrize("switched_on", [True, False])
def test_byte_pieces_of_a_tokenizer_json_are_used(copy_of, switched_on):
    folder = copy_of("umt5", ["spiece.model"])
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    edit(folder / "tokenizer.json", model={**model, "byte_fallback": switched_on})
    library = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model("umt5"))
    tokenizer, texts = TextTokenizer.load(folder), [*SENTENCES, "Das 中文 x😀 {"]
    assert tokenizer.encode(texts) == library.encode(texts, add_eos=True)
    assert tokenizer.decode(tokenizer.encode(texts)) == texts


def test_format_1_keeps_its_ids_though_spiece_model_lies_beside_it(folders, tmp_path):
    """Such a model never saw byte pieces: it was trained with the unknown token for them."""
    library = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model("mt5"))
    vocabulary = [(library.id_to_piece(i), library.get_score(i)) for i in range(len(library))]
    spaces = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    written_then = {
        "model": {"type": "Unigram", "unk_id": 2, "vocab": vocabulary, "byte_fallback": False},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "decoder": spaces,
    }
    folder = shutil.copytree(folders["mt5"], tmp_path / "bundle")
    (folder / "tokenizer.json").write_text(json.dumps(written_then))
    TextTokenizer.load(folder).save(tmp_path / "again")
    for place in (folder, tmp_path / "again"):
        expected = [*library.encode("Haus"), library.piece_to_id("▁"), 2, 1]
        assert TextTokenizer.load(place).encode(["Haus 🦙"]) == [expected]


def test_codet5_equals_transformers_and_keeps_every_character(folders):
    tokenizer = TextTokenizer.load(folders["codet5"])
    texts = ["def f():\n\treturn {'a': 1}\n", "a <mask> b", *TEXTS]
    rows = tokenizer.encode(texts)
    assert rows[:1] + rows[2:] == reference(folders["codet5"])(texts[:1] + TEXTS)["input_ids"]
    assert tokenizer.decode(rows) == texts
    assert (tokenizer.pad_id, tokenizer.start_ids, tokenizer.eos_id) == (0, [1], 2)
    assert tokenizer.pieces(tokenizer.encode([" ~\n"])[0]) == ["<s>", "▁", "~", "Ċ", "</s>"]


@needs_transformers_5
@pytest.mark.parametrize("kind", ["t5", "umt5", "byt5"])
def test_ids_and_text_equal_transformers(folders, kind):
    ours, theirs = TextTokenizer.load(folders[kind]), reference(folders[kind])
    assert len(ours) == len(theirs)
    rows = ours.encode(SENTENCES + AWKWARD)
    assert rows == theirs(SENTENCES + AWKWARD)["input_ids"]
    rows = [row for row in rows if ours.unk_id not in row]
    assert ours.decode(rows) == theirs.batch_decode(rows, skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_token_bytes_join_to_the_decoded_text(folders, kind):
    tokenizer = TextTokenizer.load(folders[kind])
    spelled = tokenizer.token_bytes()
    assert len(spelled) == len(tokenizer)
    rows = tokenizer.encode([f"Das {text} <extra_id_0>" for text in TEXTS])
    joined = [b"".join(spelled[index] for index in row).decode().lstrip() for row in rows]
    assert joined == tokenizer.decode(rows)


@pytest.mark.parametrize(
    "kind, text, change",
    [
        ("t5", " Gro\u0308ße <extra_id_0> a </s>", None),
        ("t5", "a {b}", ("a \ufffdb\ufffd", "{}")),
        ("t5", "a\tb\nc  d", ("a b c d", " \t\n")),
        ("t5", "a </s> b", ("a b", "")),
        ("mt5", "下雨，在家？", ("下雨,在家?", "，？")),
        ("verbatim", "a\tb\nc  d，", None),
        ("codet5", "a\tb\nc  d，", None),
        ("byt5", "a\tb\nc  d，", None),
    ],
)
def test_round_trip_names_what_would_cure_it(folders, kind, text, change):
    assert TextTokenizer.load(folders[kind]).changes([text]) == [change]


@pytest.mark.parametrize("kind", KINDS)
def test_a_typed_end_token_is_the_only_one(folders, kind):
    tokenizer = TextTokenizer.load(folders[kind])
    texts = ["Haus </s>", "Haus</s>\n", "Haus </s> </s>"]
    assert tokenizer.encode(texts) == tokenizer.encode(["Haus"] * 3)
    assert list(map(tokenizer.without_end, texts)) == ["Haus"] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_the_unknown_token_is_shown(folders, kind):
    tokenizer = TextTokenizer.load(folders[kind])
    (ids,), unknown = tokenizer.encode(["Haus"]), [tokenizer.unk_id]
    assert tokenizer.decode([ids[:-1] + unknown, unknown]) == ["Haus\ufffd", "\ufffd"]
    assert tokenizer.token_bytes()[tokenizer.unk_id] == "\ufffd".encode()


@pytest.mark.parametrize("without", [["tokenizer.json"], ["spiece.model"], ["spiece.model", "*_*"]])
def test_either_file_alone_gives_the_same_tokenizer(folders, copy_of, without):
    whole, partial = TextTokenizer.load(folders["t5"]), TextTokenizer.load(copy_of("t5", without))
    assert partial.fingerprint == whole.fingerprint
    assert partial.encode(SENTENCES) == whole.encode(SENTENCES)


def test_spacing_does_not_change_ids(folders):
    tokenizer = TextTokenizer.load(folders["t5"])
    a, b, _ = tokenizer.encode(["a b"])[0]
    expected = [[a, b, 1], [a, len(tokenizer) - 1, b, 1], [a, len(tokenizer) - 1, b, 1]]
    assert tokenizer.encode([" a \t b ", "a <extra_id_0> b", "a<extra_id_0>b"]) == expected


@pytest.mark.parametrize("kind, appended", [("t5", 100), ("mt5", 0)])
def test_bare_spiece_model_gets_sentinels_unless_it_has_its_own(tmp_path, kind, appended):
    (tmp_path / "spiece.model").write_bytes(sentencepiece_model(kind))
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(kind))
    assert len(TextTokenizer.load(tmp_path)) == len(pieces) + appended


@pytest.mark.parametrize("kind", KINDS)
def test_saved_and_pickled_copies_need_no_original(copy_of, tmp_path, kind):
    folder = copy_of(kind)
    tokenizer = TextTokenizer.load(folder)
    shutil.rmtree(folder)
    tokenizer.save(tmp_path / "saved")
    rows = tokenizer.encode(SENTENCES + AWKWARD)
    for other in (TextTokenizer.load(tmp_path / "saved"), pickle.loads(pickle.dumps(tokenizer))):
        assert (other.fingerprint, other.pad_id) == (tokenizer.fingerprint, tokenizer.pad_id)
        assert other.encode(SENTENCES + AWKWARD) == rows
        assert other.decode(rows) == tokenizer.decode(rows)
    assert copy.deepcopy(tokenizer) is tokenizer


@pytest.mark.parametrize("kind", [*SPIECE_KINDS, "byt5", "codet5"])
def test_transformers_gives_the_same_ids_for_what_we_save(folders, tmp_path, kind):
    tokenizer = TextTokenizer.load(folders[kind])
    tokenizer.save(tmp_path)
    shutil.copy(folders[kind] / "config.json", tmp_path)
    theirs, texts = reference(tmp_path), [*TEXTS, "a<tag> b<extra_id_0>c"]
    assert (len(theirs), theirs.pad_token_id) == (len(tokenizer), tokenizer.pad_id)
    assert theirs(texts)["input_ids"] == tokenizer.encode(texts)
    text = "Das Haus" + " 🦙" * (not tokenizer.unrepresentable("🦙"))
    assert theirs.decode(theirs(text)["input_ids"], skip_special_tokens=True).lstrip() == text


@pytest.mark.parametrize("use_fast", [True, False])
def test_tokens_that_transformers_added_are_kept_and_shown(folders, tmp_path, use_fast):
    theirs = transformers.AutoTokenizer.from_pretrained(str(folders["t5"]), use_fast=use_fast)
    theirs.add_tokens(["<url>"])
    theirs.add_special_tokens({"sep_token": "<sep>"})
    theirs.save_pretrained(str(tmp_path))
    ours, text = TextTokenizer.load(tmp_path), "Das <url> Haus <sep> ist"
    (ids,) = ours.encode([text])
    assert ids == theirs(text)["input_ids"]
    assert ours.decode([ids]) == [text]
    assert ours.fingerprint != TextTokenizer.load(folders["t5"]).fingerprint


def test_control_symbol_is_shown(folders):
    tokenizer = TextTokenizer.load(folders["bpe"])
    assert tokenizer.decode(tokenizer.encode(["a <ctl> b<tag>c"])) == ["a <ctl> b<tag>c"]


def test_truncation_and_padding_saved_in_the_file_are_ignored(folders, copy_of):
    folder = copy_of("t5", ["spiece.model"])
    truncation = {"max_length": 3, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    edit(folder / "tokenizer.json", truncation=truncation, padding={"strategy": {"Fixed": 50}})
    expected = TextTokenizer.load(folders["t5"]).encode(SENTENCES)
    assert TextTokenizer.load(folder).encode(SENTENCES) == expected


@pytest.mark.parametrize("without", [[], ["tokenizer_config.json"]])
def test_madlad_ids(copy_of, without):
    folder = copy_of("madlad", without)
    edit(folder / "config.json", pad_token_id=1, eos_token_id=2)
    tokenizer = TextTokenizer.load(folder)
    assert (tokenizer.unk_id, tokenizer.pad_id, tokenizer.eos_id) == (0, 1, 2)
    assert tokenizer.encode(["中"])[0][-2:] == [0, 2]


@pytest.mark.parametrize("kind", ["umt5", "byt5"])
def test_bytes_represent_any_text(folders, kind):
    tokenizer = TextTokenizer.load(folders[kind])
    assert tokenizer.decode(tokenizer.encode(["中文 and 😀!"])) == ["中文 and 😀!"]
    assert tokenizer.unrepresentable("中文") == ""


def test_byt5_ids_are_bytes_plus_three(folders):
    tokenizer = TextTokenizer.load(folders["byt5"])
    assert tokenizer.encode(["a ü"]) == [[100, 35, 198, 191, 1]]
    assert tokenizer.pieces([100, 35, 198, 1]) == ["a", "▁", "<0xC3>", "</s>"]
    assert tokenizer.decode([[100, 198]]) == ["a"]  # half a character is dropped
    assert len(tokenizer) == 384


@pytest.mark.parametrize("kind", ["t5", "mt5", "umt5"])
def test_sentinels_are_hidden_unless_asked_for(folders, kind):
    tokenizer, text = TextTokenizer.load(folders[kind]), "<extra_id_0> Haus <extra_id_1> ist"
    rows = tokenizer.encode([text])
    assert rows[0][0] == tokenizer.sentinels[0]
    assert tokenizer.pieces(tokenizer.sentinels)[3].endswith("<extra_id_3>")
    assert tokenizer.decode(rows)[0].split() == ["Haus", "ist"]
    assert tokenizer.decode(rows, keep_sentinels=True) == [text]


def test_byt5_has_the_sentinels_of_its_pretraining(folders):
    tokenizer, text = TextTokenizer.load(folders["byt5"]), "<0xFF>a<0xFE><extra_id_0>"
    assert tokenizer.sentinels == list(range(258, 247, -1))
    rows = tokenizer.encode([text])
    assert rows == [[258, 100, 257, 259, 1]]
    assert tokenizer.decode(rows) + tokenizer.decode(rows, keep_sentinels=True) == ["a", text]


def test_ids_that_only_the_model_has_are_dropped(folders):
    tokenizer = TextTokenizer.load(folders["t5"])
    assert tokenizer.decode([[len(tokenizer), *tokenizer.encode(["Haus"])[0], 0]]) == ["Haus"]
    assert tokenizer.pieces([1, 9999]) == ["</s>", "<9999>"]


def test_spaces_before_punctuation_stay_whatever_the_checkpoint_says(copy_of, tmp_path):
    folder, texts = copy_of("t5"), ["bash ./run.sh", "Is n't it ?", "cd .."]
    edit(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    tokenizer = TextTokenizer.load(folder)
    rows = tokenizer.encode(texts)
    assert tokenizer.decode(rows) == texts
    tokenizer.save(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "tokenizer_config.json").read_text())
    assert saved["clean_up_tokenization_spaces"] is False


def test_unrepresentable_names_each_character_once(folders):
    tokenizer = TextTokenizer.load(folders["t5"])
    assert tokenizer.unrepresentable("Das 中文 ﬁ 中 {") == "中文{"
    assert tokenizer.unrepresentable("Größe ﬁ") == ""


def test_folder_without_a_vocabulary_is_refused(copy_of):
    with pytest.raises(InputError, match="holds no tokenizer.*train-tokenizer"):
        TextTokenizer.load(copy_of("t5", ["tokenizer.json", "spiece.model"]))


@pytest.mark.parametrize("content", [b"", b"{}", b"version https://git-lfs.github.com/spec/v1\n"])
@pytest.mark.parametrize("name", ["tokenizer.json", "spiece.model"])
def test_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is not"):
        TextTokenizer.load(tmp_path)


def test_default_tokenizer_saved_without_a_vocabulary_is_refused(copy_of):
    """transformers 5 makes one of these, silently, from a folder that lacks spiece.model."""
    folder = copy_of("t5")
    vocabulary = [[piece, 0.0] for piece in ("<pad>", "</s>", "<unk>", "▁", "<extra_id_0>")]
    edit(folder / "tokenizer.json", model={"type": "Unigram", "unk_id": 2, "vocab": vocabulary})
    with pytest.raises(InputError, match="only special tokens"):
        TextTokenizer.load(folder)
