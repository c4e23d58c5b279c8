import copy
import json
import pickle
import random
import shutil

import pytest
import sentencepiece
import transformers

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from support.texts import SENTENCES
from support.tokenizer_files import sentencepiece_model, write_tokenizer

pytestmark = pytest.mark.classic

KINDS = ["t5", "mt5", "umt5", "byt5", "madlad"]
AWKWARD = [
    "",
    "  two  spaces ",
    "a\nb\tc\xa0d",
    "ﬁ …",
    "中文 x😀",
    "a<extra_id_0> b",
    "a </s> b </s>",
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


@pytest.mark.parametrize("kind", ["t5", "mt5", "umt5", "madlad"])
def test_ids_are_those_of_sentencepiece(folders, kind):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(kind))
    tokenizer = TextTokenizer.load(folders[kind])
    texts = [*SENTENCES, "", "Das 中文 x😀"]
    assert tokenizer.encode(texts) == pieces.encode(texts, add_eos=True)
    assert tokenizer.decode(tokenizer.encode(SENTENCES)) == SENTENCES


@needs_transformers_5
@pytest.mark.parametrize(
    "kind, without",
    [
        ("t5", []),
        ("t5", ["tokenizer.json"]),
        ("t5", ["spiece.model"]),
        ("mt5", []),
        ("umt5", []),
        ("umt5", ["tokenizer_config.json"]),
        ("byt5", []),
    ],
)
def test_ids_and_text_equal_transformers(copy_of, kind, without):
    folder = copy_of(kind, without)
    ours, theirs = TextTokenizer.load(folder), reference(folder)
    assert len(ours) == len(theirs)
    assert ours.encode(SENTENCES + AWKWARD) == theirs(SENTENCES + AWKWARD)["input_ids"]
    ids = sorted(set(range(len(ours))) - ours.sentinel_ids)
    rows = [random.Random(seed).choices(ids, k=12) for seed in range(100)]
    assert ours.decode(rows) == theirs.batch_decode(rows, skip_special_tokens=True)


@pytest.mark.parametrize("without", [["tokenizer.json"], ["spiece.model"], ["spiece.model", "*_*"]])
def test_either_file_alone_gives_the_same_tokenizer(folders, copy_of, without):
    whole, partial = TextTokenizer.load(folders["t5"]), TextTokenizer.load(copy_of("t5", without))
    assert partial.fingerprint == whole.fingerprint
    assert partial.encode(AWKWARD) == whole.encode(AWKWARD)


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


@pytest.mark.parametrize("kind", ["t5", "mt5", "byt5", "madlad"])
def test_transformers_loads_what_we_save(folders, tmp_path, kind):
    tokenizer = TextTokenizer.load(folders[kind])
    tokenizer.save(tmp_path)
    shutil.copy(folders[kind] / "config.json", tmp_path)
    theirs = reference(tmp_path)
    assert (len(theirs), theirs.pad_token_id) == (len(tokenizer), tokenizer.pad_id)
    assert theirs([*SENTENCES, "a 中"])["input_ids"] == tokenizer.encode([*SENTENCES, "a 中"])


def test_tokens_that_a_user_added_are_kept_and_shown(folders, tmp_path):
    theirs = reference(folders["t5"])
    theirs.add_tokens(["{", "<url>"])
    theirs.add_special_tokens({"sep_token": "<sep>"})
    theirs.save_pretrained(str(tmp_path))
    ours = TextTokenizer.load(tmp_path)
    (ids,) = ours.encode(["a{<url><sep>"])
    assert ids == theirs("a{<url><sep>")["input_ids"]
    assert ours.decode([ids]) == ["a{<url>"]
    assert ours.fingerprint != TextTokenizer.load(folders["t5"]).fingerprint


def test_truncation_and_padding_saved_in_the_file_are_ignored(folders, copy_of):
    folder = copy_of("t5")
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


@pytest.mark.parametrize("kind", ["t5", "mt5", "umt5", "byt5"])
def test_sentinels_are_hidden_unless_asked_for(folders, kind):
    tokenizer = TextTokenizer.load(folders[kind])
    rows = tokenizer.encode(["<extra_id_0> Haus"])
    assert rows[0][0] in tokenizer.sentinel_ids
    assert tokenizer.decode(rows)[0].strip() == "Haus"
    assert tokenizer.decode(rows, keep_sentinels=True) == ["<extra_id_0> Haus"]


def test_ids_that_only_the_model_has_are_dropped(folders):
    tokenizer = TextTokenizer.load(folders["t5"])
    assert tokenizer.decode([[len(tokenizer), *tokenizer.encode(["Haus"])[0], 0]]) == ["Haus"]
    assert tokenizer.pieces([1, 9999]) == ["</s>", "<9999>"]


@pytest.mark.parametrize("clean_up, text", [(None, "Is n't it ?"), (True, "Isn't it?")])
def test_spaces_before_punctuation_stay_unless_the_checkpoint_says(copy_of, clean_up, text):
    folder = copy_of("t5")
    edit(folder / "tokenizer_config.json", clean_up_tokenization_spaces=clean_up)
    tokenizer = TextTokenizer.load(folder)
    assert tokenizer.decode(tokenizer.encode(["Is n't it ?"])) == [text]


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
