"""A checkpoint's search settings mean what they mean to transformers."""

import json
from pathlib import Path

import pytest
import torch

from allennlp_t5heads.checkpoints import read_checkpoint
from support.checkpoint_edits import copy_checkpoint
from support.checkpoints import reference_model
from support.texts import PAIRS

SOURCES = [english for english, _ in PAIRS[:6]]
USUAL = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "max_new_tokens": 8}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("\n".join(SOURCES))


def with_settings(original, name, generation, **config):
    file = copy_checkpoint(original, Path(name), **config) / "generation_config.json"
    file.unlink(missing_ok=True)
    if generation is not None:
        file.write_text(json.dumps(generation))
    return Path(name)


def their_ids(folder):
    model, tokenizer = reference_model(folder), read_checkpoint(folder).tokenizer
    spare = [[index] for index in range(len(tokenizer), model.config.vocab_size)]
    return [
        model.generate(torch.tensor([ids]), bad_words_ids=spare)[0, 1:].tolist()
        for ids in tokenizer.encode(SOURCES)
    ]


def assert_generates(run_allennlp, folder, ids):
    result = run_allennlp("t5heads", "generate", folder, "in.txt", "--generation-config")
    assert result.stdout.splitlines() == read_checkpoint(folder).tokenizer.decode(ids)


@pytest.fixture
def usual_ids(tiny_checkpoint):
    return their_ids(with_settings(tiny_checkpoint, "usual", USUAL))


def test_the_start_id_is_honoured_and_exported(tiny_checkpoint, usual_ids, run_allennlp):
    folder = with_settings(tiny_checkpoint, "model", {**USUAL, "decoder_start_token_id": 9})
    expected = their_ids(folder)
    assert expected != usual_ids
    assert_generates(run_allennlp, folder, expected)
    run_allennlp("t5heads", "export", folder, "exported")
    assert their_ids(Path("exported")) == expected


@pytest.mark.parametrize("also_the_usual", [True, False])
def test_end_ids_are_honoured_and_exported(
    tiny_checkpoint, usual_ids, run_allennlp, also_the_usual
):
    end = max(usual_ids, key=len)[2]
    ends = [1, end] if also_the_usual else end
    folder = with_settings(tiny_checkpoint, "model", {**USUAL, "eos_token_id": ends})
    expected = their_ids(folder)
    assert expected != usual_ids
    run_allennlp("t5heads", "export", folder, "exported")
    assert their_ids(Path("exported")) == expected
    assert_generates(run_allennlp, folder, expected)


def test_search_keys_in_an_older_config_json(tiny_checkpoint, usual_ids, run_allennlp):
    keys = {"max_length": 7, "min_length": 5, "repetition_penalty": 3.0}
    folder = with_settings(tiny_checkpoint, "model", None, **keys, top_k=50, num_beams=1)
    assert read_checkpoint(folder).generation == keys
    same = with_settings(tiny_checkpoint, "same", {**USUAL, **keys, "max_new_tokens": None})
    assert their_ids(same) != usual_ids
    assert_generates(run_allennlp, folder, their_ids(same))


def test_our_own_limit_on_new_tokens_is_no_cause_for_a_warning(tiny_checkpoint, run_allennlp):
    run_allennlp("t5heads", "add-tokens", tiny_checkpoint, "extended", "--tokens", "<sep>")
    command = ("t5heads", "generate", "extended", "in.txt", "--max-steps", 3)
    assert "max_new_tokens" not in run_allennlp(*command).stderr
    Path("extended/generation_config.json").write_text(json.dumps(USUAL))
    assert "max_new_tokens=8" in run_allennlp(*command).stderr
