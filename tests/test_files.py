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
