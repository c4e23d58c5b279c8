from pathlib import Path

SHIPPED = Path(__file__).parents[2] / "training_configs"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*sonnet")}


def test_every_config_is_copied(run_allennlp, tmp_path):
    result = run_allennlp("t5heads", "configs", tmp_path / "mine")
    assert str(tmp_path / "mine" / "mt5_small.jsonnet") in result.stdout
    assert contents(tmp_path / "mine") == contents(SHIPPED)


def test_an_edited_config_is_replaced_only_by_force(run_allennlp, tmp_path):
    (tmp_path / "mt5_small.jsonnet").write_text("edited")
    assert "--force" in run_allennlp("t5heads", "configs", tmp_path).stderr
    assert contents(tmp_path) == {"mt5_small.jsonnet": b"edited"}
    run_allennlp("t5heads", "configs", tmp_path, "--force")
    assert contents(tmp_path) == contents(SHIPPED)
