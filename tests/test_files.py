from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import new_file, new_folder


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), new_file(path, force=True) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_force_replaces_a_model_but_never_other_files(tmp_path):
    (tmp_path / "spiece.model").write_text("old")
    with new_folder(tmp_path, force=True) as folder:
        (folder / "tokenizer.json").write_text("new")
    assert [file.name for file in tmp_path.iterdir()] == ["tokenizer.json"]

    (tmp_path / "train.tsv").write_text("data")
    with pytest.raises(InputError, match="holds train.tsv"), new_folder(tmp_path, force=True):
        pass
    assert (tmp_path / "train.tsv").read_text() == "data"


def test_force_replaces_a_model_card_only_in_a_folder_of_ours(tmp_path):
    (tmp_path / "README.md").write_text("notes")
    with pytest.raises(InputError, match="holds README.md"), new_folder(tmp_path, force=True):
        pass
    (tmp_path / "t5heads.json").write_text("{}")
    with new_folder(tmp_path, force=True):
        pass
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("new, inside", [(new_file, ""), (new_folder, "config.json")])
def test_of_writers_with_one_output_one_wins_and_no_result_is_lost(tmp_path, new, inside):
    all_are_writing = Barrier(2)

    def write(text):
        with new(tmp_path / "out") as temporary:
            (temporary / inside).write_text(text)
            all_are_writing.wait(60)

    with ThreadPoolExecutor(2) as pool:
        errors = {text: pool.submit(write, text) for text in "ab"}
    loser, winner = sorted(errors, key=lambda text: errors[text].exception() is None)
    assert errors[winner].exception() is None and "out.new" in str(errors[loser].exception())
    found = {path.name: (path / inside).read_text() for path in tmp_path.iterdir()}
    assert found == {"out": winner, "out.new": loser}


def test_force_replaces_a_file_that_appears_meanwhile(tmp_path):
    with new_file(tmp_path / "out", force=True) as temporary:
        temporary.write_text("ours")
        (tmp_path / "out").write_text("theirs")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["ours"]


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run/vocabulary/.t5heads").mkdir(parents=True)
    for name in "in.txt par.en par.de par.png t5.out run/best.th run/scores.json".split():
        (tmp_path / name).write_text("old")
    (tmp_path / "run/vocabulary/.t5heads/geometry.json").write_text("old")
    (tmp_path / "link.txt").symlink_to("in.txt")
    return ["in.txt", "par.de", "run", "t5", "-", None]


@pytest.mark.parametrize(
    "name",
    ["in.txt", "link.txt", "run/../par.de", "run/best.th", "run/vocabulary/.t5heads/geometry.json"],
)
def test_no_input_is_replaced_even_when_forced(name, inputs, tmp_path):
    with pytest.raises(InputError, match="is an input"), new_file(name, True, inputs):
        pass
    assert (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize("name", ["par.png", "t5.out", "run/scores.json"])
def test_an_earlier_output_beside_the_inputs_is_replaced(name, inputs, tmp_path):
    with new_file(name, True, inputs) as temporary:
        temporary.write_text("new")
    assert (tmp_path / name).read_text() == "new"


def test_a_folder_that_holds_an_input_is_never_replaced(tmp_path):
    (tmp_path / "spiece.model").write_text("old")
    for source in (tmp_path, tmp_path / "spiece.model"):
        with pytest.raises(InputError, match="holds the"), new_folder(tmp_path, True, [source]):
            pass
