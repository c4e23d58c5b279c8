import json
import shutil

import pytest
import torch
from allennlp.models.archival import load_archive

from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers import lazy
from allennlp_t5heads.training import averaging
from allennlp_t5heads.training.averaging import choose_checkpoints
from allennlp_t5heads.training.run_folder import Point, RunFolder
from support.runs import names_in, trained


def mean_of(*states):
    return dict(averaging.mean_of({f"{number}.th": own for number, own in enumerate(states)}))


def folder_with(folder, points, **scores):
    """A run folder with empty checkpoints, and each validation metric's value by epoch."""
    run = RunFolder(folder)
    for point in points:
        run.path(Point(*point)).touch()
    for epoch, values in enumerate(zip(*scores.values())):
        metrics = {f"validation_{name}": value for name, value in zip(scores, values)}
        (folder / f"metrics_epoch_{epoch}.json").write_text(json.dumps(metrics))
    return run


def chosen(folder, count, from_best=False):
    files = choose_checkpoints(folder, count, from_best)
    return [file.stem[len("model_state_") :] for file in files]


def test_the_mean_keeps_the_newest_integers():
    def state(value, step):
        return {"weight": torch.tensor([value, -value]), "step": torch.tensor(step)}

    mean = mean_of(state(1.0, 10), state(2.0, 20), state(6.0, 30))
    torch.testing.assert_close(mean, state(3.0, 30), rtol=0, atol=0)


def test_the_sum_is_taken_in_float64():
    states = ({"w": torch.tensor([value])} for value in (2.0**30, 3.0, -(2.0**30)))
    assert mean_of(*states)["w"].item() == 1.0


def test_a_matrix_is_summed_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(lazy, "_BLOCK", 6)
    matrix, scalar = torch.arange(15.0).view(5, 3), torch.tensor(2.0)
    mean = mean_of({"w": matrix, "s": scalar}, {"w": 3 * matrix, "s": 3 * scalar})
    torch.testing.assert_close(mean, {"w": 2 * matrix, "s": 2 * scalar}, rtol=0, atol=0)


def test_copies_of_one_checkpoint_average_to_it():
    state = {"w": torch.randn(1000, generator=torch.Generator().manual_seed(0))}
    assert torch.equal(mean_of(*[state] * 7)["w"], state["w"])


@pytest.mark.parametrize(
    "other, message",
    [
        ({"w": torch.ones(1)}, r"w is \[1\] in .*1.th but \[2\] in .*0.th"),
        ({}, "w is missing in .*1.th"),
        ({"w": torch.ones(2), "x": torch.ones(2)}, "x is .* but missing in .*0.th"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(other, message):
    with pytest.raises(InputError, match=message):
        mean_of({"w": torch.ones(2)}, other)


def test_a_checkpoint_that_broke_off_is_named(tiny_archive, run_allennlp, tmp_path):
    run = shutil.copytree(tiny_archive.parent, tmp_path / "run")
    file = run / "model_state_e1_b0.th"
    file.write_bytes(file.read_bytes()[:200])
    result = run_allennlp("t5heads", "average", run, tmp_path / "mean.tar.gz", "--last", 1)
    assert "model_state_e1_b0.th is cut short" in result.stderr


def test_last_orders_checkpoints_by_number(tmp_path):
    folder_with(tmp_path, [(9, 0), (9, 200), (9, 1000), (10, 0)])
    assert chosen(tmp_path, 3) == ["e9_b200", "e9_b1000", "e10_b0"]


def test_from_best_starts_at_the_lowest_perplexity(tmp_path, caplog):
    points = [(1, 0), (2, 0), (2, 5), (3, 0), (4, 0)]
    folder_with(tmp_path, points, perplexity=[float("nan"), 3, 4, 3], loss=[1, 3, 2, 2])
    assert chosen(tmp_path, 3, from_best=True) == ["e2_b0", "e2_b5", "e3_b0"]
    assert len(chosen(tmp_path, 9, from_best=True)) == 4
    assert "Only 4 of 9" in caplog.text


def test_from_best_goes_by_the_loss_of_a_model_without_perplexity(tmp_path):
    folder_with(tmp_path, [(1, 0), (2, 0), (3, 0)], loss=[3, 1, 2])
    assert chosen(tmp_path, 1, from_best=True) == ["e2_b0"]


def test_neither_mode_reaches_across_a_deleted_checkpoint(tmp_path):
    run = folder_with(tmp_path, [(1, 0), (1, 5), (1, 10), (2, 0)], perplexity=[1, 2])
    run.delete_weights(Point(1, 10))
    assert chosen(tmp_path, 4) == ["e2_b0"]
    assert chosen(tmp_path, 4, from_best=True) == ["e1_b0", "e1_b5"]


@pytest.mark.parametrize(
    "points, scores, message",
    [
        ([], {}, "holds no checkpoints"),
        ([(1, 0)], {}, "was validated. Use --last"),
        ([(2, 0), (3, 0)], {"loss": [1, 2, 3]}, "model_state_e1_b0.th, was not kept"),
    ],
)
def test_a_run_without_the_checkpoints_says_what_to_do(tmp_path, points, scores, message):
    folder_with(tmp_path, points, **scores)
    with pytest.raises(InputError, match=message):
        chosen(tmp_path, 2, from_best=True)


def test_the_command_archives_the_mean_of_a_stock_checkpointers_run(
    tmp_path, make_checkpoint, pairs_file, run_allennlp
):
    overrides = {"trainer.checkpointer": {}, "trainer.optimizer.lr": 0.01, "model.metrics": []}
    run = trained(tmp_path / "run", make_checkpoint("t5"), pairs_file, overrides)
    archive = tmp_path / "mean.tar.gz"

    result = run_allennlp("t5heads", "average", run, archive, "--last", 5, "--json")
    used = json.loads(result.stdout)["checkpoints"]
    assert used == ["model_state_e2_b0.th", "model_state_e3_b0.th"]
    assert names_in(tmp_path, "*") == ["mean.tar.gz", "run"]
    model = load_archive(archive).model
    older, newer = (load_tensors(run / name) for name in used)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.data, (older[name] + newer[name]) / 2)
    assert model.t5.lm_head.weight is model.t5.token_embeddings.weight

    again = ["t5heads", "average", run, archive, "--from-best", 1]
    assert "--force" in run_allennlp(*again).stderr
    assert "the mean of model_state_e3_b0.th." in run_allennlp(*again, "--force").stdout
