"""What the `t5` of allennlp-models trained must mean the same to us, mistakes included."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from allennlp.common import Registrable
from allennlp.models import Model, load_archive
from allennlp.predictors import Predictor
from allennlp_models.generation.models.t5 import T5 as StockT5

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import read_checkpoint
from allennlp_t5heads.errors import InputError
from support.checkpoint_edits import (
    assert_same_logits,
    copy_checkpoint,
    our_logits,
    padded_batch,
    relative_error,
    stored_tensors,
)
from support.checkpoints import reference_model
from support.texts import PAIRS


def stock_class_registered():
    return mock.patch.dict(Registrable._registry[Model], t5=(StockT5, None))


def untied_in_every_release():
    """transformers 5 reports every config as tied; archives were made when it did not."""
    read = transformers.AutoConfig.from_pretrained

    def read_as_written(name, **options):
        config = read(name, **options)
        config.tie_word_embeddings = "untied" not in str(name).rsplit("/")[-1]
        return config

    return mock.patch.object(transformers.AutoConfig, "from_pretrained", read_as_written)


@pytest.fixture(scope="module", params=["tied", "untied"])
def stock_run(request, make_checkpoint, pairs_file, run_allennlp, tmp_path_factory):
    """A run folder and its model, from a base with settings that the stock layers ignore."""
    folder, original = tmp_path_factory.mktemp("stock"), make_checkpoint("t5")
    tensors, tied = stored_tensors(original), request.param == "tied"
    if not tied:
        tensors["lm_head.weight"] = tensors["shared.weight"].flip(1)
    settings = {"tie_word_embeddings": tied, "scale_decoder_outputs": tied}
    settings.update(relative_attention_max_distance=40, layer_norm_epsilon=0.1 if tied else 1e-6)
    base = str(copy_checkpoint(original, folder / request.param, tensors, "bin", **settings))
    pretrained = {"type": "pretrained_transformer", "model_name": base}
    config = {
        "dataset_reader": {
            "type": "seq2seq",
            "source_tokenizer": pretrained,
            "source_token_indexers": {"tokens": {**pretrained, "namespace": "tokens"}},
            "source_add_start_token": False,
            "source_add_end_token": False,
            "target_add_start_token": False,
            "target_add_end_token": False,
        },
        "train_data_path": str(pairs_file),
        "model": {"type": "t5", "model_name": base, "beam_search": {"max_steps": 6}},
        "data_loader": {"batch_size": 8},
        "trainer": {"num_epochs": 1, "cuda_device": -1, "optimizer": {"type": "adam"}},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with stock_class_registered(), untied_in_every_release():
        run_allennlp("train", folder / "config.json", "-s", folder / "run")
        archive = load_archive(folder / "run" / "model.tar.gz")
    assert type(archive.model) is StockT5
    return folder / "run", archive


@pytest.mark.parametrize("name", ["model.tar.gz", "."])
def test_logits_are_the_stock_models(stock_run, name):
    run, stock = stock_run
    module, _ = assemble(run / name)
    batch = padded_batch(module.geometry)
    with torch.no_grad():
        expected = stock.model.eval().t5(*batch).logits[batch[3]]
    assert relative_error(our_logits(module, batch), expected) < 1e-4
    assert module.geometry.tie_word_embeddings == stock.model.t5._tie_word_embeddings


def test_predictions_are_the_stock_models(stock_run):
    run, stock = stock_run
    ours = load_archive(run / "model.tar.gz")
    assert type(ours.model) is not StockT5
    inputs = [{"source": english} for english, _ in PAIRS[:4]]
    spare = len(ours.model.tokenizer)  # Ids from here on have no text, and we never choose one.
    take_step = stock.model.t5.take_search_step

    def step_without_spare_ids(last, state, step):
        log_probs, state = take_step(last, state, step)
        log_probs[:, spare:] = -torch.inf
        return log_probs, state

    with mock.patch.object(stock.model.t5, "take_search_step", step_without_spare_ids):
        expected = Predictor.from_archive(stock).predict_batch_json(inputs)
    for output, wanted in zip(Predictor.from_archive(ours).predict_batch_json(inputs), expected):
        assert output["predicted_text"] == wanted["predicted_text"]
        assert output["predicted_log_probs"] == pytest.approx(wanted["predicted_log_probs"], 1e-4)


def test_recovering_a_stock_run_keeps_its_geometry(stock_run, tmp_path):
    run = shutil.copytree(stock_run[0], tmp_path / "run")
    expected = assemble(run)[0].geometry
    base = stock_run[1].config["model"]["model_name"]
    for _ in range(2):  # the first recovery writes a bundle, and the second reads it
        assert assemble(base, serialization_dir=run)[0].geometry == expected


def test_export_folds_the_wrong_scale_but_cannot_have_two_epsilons(
    stock_run, run_allennlp, tmp_path
):
    run, _ = stock_run
    result = run_allennlp("t5heads", "export", run / "model.tar.gz", tmp_path / "export")
    module, _ = assemble(run)
    if module.geometry.tie_word_embeddings:
        assert result.returncode == 1 and "attention_norm_epsilon (1e-06) differs" in result.stderr
    else:
        assert_same_logits(module, reference_model(tmp_path / "export"))


def test_a_lost_base_checkpoint_is_named(tmp_path):
    config = {"model": {"type": "t5", "model_name": "./gone"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="stock t5.*base checkpoint.*gone' does not exist"):
        read_checkpoint(tmp_path)
