import json

import pytest
import torch
from allennlp.common.checks import ConfigurationError
from allennlp.data import Vocabulary
from allennlp.models import Model
from allennlp.modules.transformer.attention_module import T5Attention

from allennlp_t5heads import T5HeadsPredictor
from support.texts import PAIRS

FLAN = "google/flan-t5-small"
SMALL = {"hidden_size": 10, "feedforward_size": 8, "attention_head_size": 4}


@pytest.fixture
def train(run_allennlp, tiny_config, tmp_path):
    def run(overrides=None, **model_keys):
        arguments = ["-s", tmp_path / "run", "-o", json.dumps(overrides or {})]
        return run_allennlp("train", tiny_config(tmp_path, **model_keys), *arguments)

    return run


def metrics_of(folder):
    return json.loads((folder / "run" / "metrics.json").read_text())


def test_stock_allennlp_refuses_mt5s_heads():
    with pytest.raises(ConfigurationError, match=r"\(512\) is not a multiple .* \(6\)"):
        T5Attention(hidden_size=512, key_value_proj_dim=64, num_heads=6)


def test_a_stock_config_runs_on_flan_t5_small(run_allennlp, tmp_path):
    data = tmp_path / "data.tsv"
    data.write_text("translate English to German: Good morning.\tGuten Morgen.\n" * 2)
    transformer = {"type": "pretrained_transformer", "model_name": FLAN}
    config = {
        "dataset_reader": {
            "type": "seq2seq",
            "source_tokenizer": transformer,
            "source_token_indexers": {"tokens": {**transformer, "namespace": "tokens"}},
            **{
                f"{side}_add_{end}_token": False
                for side in ("source", "target")
                for end in ("start", "end")
            },
        },
        "train_data_path": str(data),
        "validation_data_path": str(data),
        "model": {"type": "t5", "model_name": FLAN},
        "data_loader": {"batch_size": 2},
        "trainer": {"num_epochs": 1, "cuda_device": -1, "optimizer": {"type": "sgd", "lr": 1e-6}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert run_allennlp("train", tmp_path / "config.json", "-s", tmp_path / "run").returncode == 0
    names = {name for name in metrics_of(tmp_path) if name.startswith("validation_")}
    rouge = {f"ROUGE-{n}_{part}" for n in (1, 2) for part in ("R", "P", "F1")}
    assert names == {f"validation_{name}" for name in {"loss", "BLEU", "ROUGE-L", *rouge}}
    assert metrics_of(tmp_path)["validation_loss"] < 3  # The stock scale gives about 10.

    inputs, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    inputs.write_text('{"source": "translate English to German: Thank you."}\n')
    run_allennlp("predict", tmp_path / "run" / "model.tar.gz", inputs, "--output-file", output)
    prediction = json.loads(output.read_text())
    assert set(prediction) == {"predictions", "predicted_log_probs", "predicted_text"}
    assert "Dank" in prediction["predicted_text"]


def test_a_model_from_scratch_learns_its_data_by_heart(train, tmp_path):
    module = {"type": "transformer", "hidden_size": 40, "num_attention_heads": 3, "dropout": 0}
    module.update(attention_head_size=8, value_head_size=12, feedforward_size=64)
    module.update(num_encoder_layers=1, num_decoder_layers=1, norm_position="pre")
    overrides = {"data_loader": {"batch_size": 16, "batches_per_epoch": 120}}
    overrides.update({"trainer.optimizer.lr": 0.01, "validation_data_loader": {"batch_size": 16}})
    train(overrides, load_weights=False, module=module, beam_search={"max_steps": 100})
    assert metrics_of(tmp_path)["validation_chrf"] > 90


def test_the_term_is_logged_apart_and_validation_can_skip_the_search(train, tmp_path):
    train(disagreement={"weight": 2.0}, metrics=[])
    metrics = metrics_of(tmp_path)
    assert -1 < metrics["training_disagreement"] < 0
    parts = metrics["training_cross_entropy"] - 2 * metrics["training_disagreement"]
    assert metrics["training_loss"] == pytest.approx(parts, rel=1e-5)
    assert not {"validation_bleu", "validation_disagreement"} & set(metrics)
    predictor = T5HeadsPredictor.load(tmp_path / "run" / "model.tar.gz")
    assert "predicted_text" in predictor.predict_json({"source": PAIRS[0][0]})


def test_bfloat16_trains_float32_weights(train, tiny_archive, tmp_path):
    train(precision="bfloat16")
    wide = json.loads(tiny_archive.with_name("metrics.json").read_text())["validation_loss"]
    assert metrics_of(tmp_path)["validation_loss"] == pytest.approx(wide, rel=0.05)
    model = T5HeadsPredictor.load(tmp_path / "run" / "model.tar.gz", precision="float32").model
    assert {str(weight.dtype) for weight in model.parameters()} == {"torch.float32"}
    weight = model.t5.decoder.blocks[0].self_attention.output.weight
    assert not weight.bfloat16().float().equal(weight)


def test_data_past_a_position_table_is_refused_before_training(train):
    module = {**SMALL, "encoder_attention": {"type": "rposnet"}, "max_positions": 8}
    result = train(load_weights=False, module=module)
    assert "module.max_positions" in result.stderr and "source_max_tokens to 8" in result.stderr
    assert "Beginning training" not in result.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"precision": "float16"}, "There is no float16"),
        ({"precision": "int8"}, "is for prediction"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"beam_search": {"beam_size": 0}}, "beam_size is 0, but must be"),
        ({"disagreement": {"terms": ["outputs"]}}, "disagreement.terms"),
        ({"scheduled_sampling": {"type": "exponential", "k": 2}}, "scheduled_sampling.k is 2"),
        ({"label_smoothing": "0.1"}, "label_smoothing to be numeric"),
        ({"scheduled_sampling": {"k": 5, "flor": 0.5}}, "scheduled_sampling.flor"),
        ({"label_smoothnig": 0.1}, "label_smoothnig"),
    ],
)
def test_a_wrong_key_ends_in_one_message(train, keys, message):
    result = train(**keys)
    assert result.returncode == 1 and message in result.stderr.strip().split("\n")[-1]


def test_another_tokenizer_in_the_reader_is_refused(train, make_checkpoint):
    result = train({"dataset_reader.model_name": str(make_checkpoint("byt5"))})
    assert "The reader's tokenizer is not the model's" in result.stderr


def test_testing_after_training_reports_the_text_metrics(train, pairs_file, tmp_path):
    train({"test_data_path": str(pairs_file), "evaluate_on_test": True})
    assert metrics_of(tmp_path)["test_chrf"] == metrics_of(tmp_path)["validation_chrf"]


def test_testing_after_distributed_training_is_refused_at_the_start(train, tmp_path):
    result = train({"distributed": {"cuda_devices": [-1, -1]}, "evaluate_on_test": True})
    assert result.returncode == 1 and "allennlp evaluate" in result.stderr
    assert not list(tmp_path.rglob("*.th"))


def test_a_batch_of_fillers_scores_nothing(tiny_checkpoint):
    model = Model.by_name("t5")(Vocabulary.empty(), str(tiny_checkpoint), metrics=["chrf"]).eval()
    field = {"tokens": {"token_ids": torch.tensor([[5, 1]]), "mask": torch.ones(1, 2).bool()}}
    assert model(field, field, [{"filler": True}]) == {"loss": 0}
    assert set(model.get_metrics(reset=True).values()) == {0}
