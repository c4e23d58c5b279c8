import json

import pytest
import transformers

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from allennlp_t5heads.tokenization.training import train_tokenizer
from support.texts import SENTENCES

PUNCTUATED = ['He said : "No , 3.5 (or 4)…"', "Quoi\xa0? L'ÉTÉ", "你好，世界！", "यह ज़रूरी है।"]


def test_text_comes_back_with_its_case_and_spacing(tmp_path):
    texts = SENTENCES + PUNCTUATED
    train_tokenizer(texts, 200).save(tmp_path)
    ours = TextTokenizer.load(tmp_path)
    assert (len(ours), ours.pad_id, ours.eos_id, ours.unk_id) == (200, 0, 1, 2)
    rows = ours.encode(texts)
    assert ours.decode(rows) == texts
    theirs = transformers.AutoTokenizer.from_pretrained(str(tmp_path))
    assert dict(theirs(texts)) == {
        "input_ids": rows,
        "attention_mask": [[1] * len(r) for r in rows],
    }


def test_words_and_punctuation_are_separate_tokens():
    tokenizer = train_tokenizer(["a dog.", "a dog!"] * 3, 100)
    assert tokenizer.pieces(tokenizer.encode([" a \t dog.\n"])[0]) == ["▁a", "▁dog", ".", "</s>"]
    assert tokenizer.unrepresentable("a cat") == "ct"


def test_result_does_not_depend_on_the_run_or_the_order():
    specs = [train_tokenizer(texts, 250).spec for texts in (SENTENCES, SENTENCES, SENTENCES[::-1])]
    assert specs[0] == specs[1] == specs[2]


@pytest.mark.parametrize(
    "texts, size, message",
    [([], 100, "no text"), (["abcdef"], 9, "need 10"), (["a"], 10**12, "at most 1,000,000")],
)
def test_impossible_request_is_refused(texts, size, message):
    with pytest.raises(InputError, match=message):
        train_tokenizer(texts, size)


def test_command_writes_a_folder_to_train_from(run_allennlp, pairs_file, tiny_config, tmp_path):
    folder = tmp_path / "tokenizer"
    command = ("t5heads", "train-tokenizer", folder, "--data", pairs_file, "--size", 150, "--json")
    assert json.loads(run_allennlp(*command).stdout)["vocab_size"] == 150
    assert "already exists" in run_allennlp(*command).stderr

    sizes = {"hidden_size": 16, "feedforward_size": 16, "attention_head_size": 2}
    config = tiny_config(tmp_path, model_name=folder, load_weights=False, module=sizes, metrics=[])
    assert run_allennlp("train", config, "-s", tmp_path / "run").returncode == 0
    report = run_allennlp("t5heads", "inspect", tmp_path / "run" / "model.tar.gz", "--json")
    assert '"vocab_size": 150' in report.stdout


def test_unreadable_data_leaves_nothing_behind(run_allennlp, tmp_path):
    data = tmp_path / "latin.txt"
    data.write_bytes("schön\n".encode("cp1252"))
    command = ("t5heads", "train-tokenizer", tmp_path / "out", "--data", data, "--size", 50)
    result = run_allennlp(*command)
    assert result.returncode == 1 and "latin.txt" in result.stderr
    assert list(tmp_path.iterdir()) == [data]

    assert "too few distinct words" in run_allennlp(*command, "--encoding", "cp1252").stdout
    assert TextTokenizer.load(tmp_path / "out").unrepresentable("schön") == ""


def test_sentinels_are_part_of_the_size_and_survive_saving(tmp_path):
    train_tokenizer(SENTENCES, 200, sentinels=3).save(tmp_path)
    tokenizer = TextTokenizer.load(tmp_path)
    assert len(tokenizer) == 200 and tokenizer.sentinels == [3, 4, 5]
    assert tokenizer.encode(["<extra_id_1>"]) == [[4, tokenizer.eos_id]]
