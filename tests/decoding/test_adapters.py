"""A model trained with LoRA decodes in the engine, as its base does."""

import importlib.util

import pytest
import torch
from allennlp.data import Vocabulary

from allennlp_t5heads import T5HeadsModel, T5HeadsPredictor
from allennlp_t5heads.training.adapters import Lora
from support.scoring import score_ids
from support.texts import SENTENCES

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("peft") is None, reason="peft does not run on the classic stack"
)

LORA = {"rank": 2, "alpha": 64, "targets": ["query", "value", "wo"]}
TEXTS = SENTENCES[:4]


def assert_native_and_adapted(predictor, base):
    assert predictor.kernels != "torch"
    outputs = [best for (best,) in predictor.search(TEXTS, beam_size=2, max_steps=6)]
    pairs = predictor.reader.encode_sources(TEXTS), [output.tokens for output in outputs]
    log_probs = pytest.approx([output.log_prob for output in outputs], abs=1e-3)
    assert score_ids(predictor, *pairs) == log_probs  # These call the layers themselves.
    assert score_ids(T5HeadsPredictor.load(base), *pairs) != log_probs


def test_the_archive_of_a_lora_run(run_allennlp, tiny_config, tiny_checkpoint, tmp_path):
    config = tiny_config(tmp_path, lora=LORA, metrics=[])
    result = run_allennlp("train", config, "-s", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    predictor = T5HeadsPredictor.load(tmp_path / "run" / "model.tar.gz")
    assert_native_and_adapted(predictor, tiny_checkpoint)


def test_an_adapter_that_is_not_merged_as_in_validation(tiny_checkpoint):
    torch.manual_seed(0)
    model = T5HeadsModel(Vocabulary.empty(), str(tiny_checkpoint), lora=Lora(**LORA))
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(weight, std=0.01)
    predictor = T5HeadsPredictor(model, T5HeadsPredictor.load(tiny_checkpoint).reader)
    assert_native_and_adapted(predictor, tiny_checkpoint)
