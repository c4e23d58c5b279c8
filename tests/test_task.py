import json

import pytest

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import FORMAT_2_DEFAULTS, Task

KEYS = {
    "source_prefix": "rate: ",
    "source_template": "Review: {text}",
    "target_labels": {"0": "bad", "1": "good"},
    "source_max_tokens": 20,
    "parts": {
        "de": {"source_prefix": "de: ", "source_field": "en", "target_labels": None},
        "short": {"source_max_tokens": 5},
    },
}
TASK = Task().updated(KEYS)


def test_a_part_inherits_what_it_does_not_set():
    assert TASK.part("de") == Task("de: ", source_max_tokens=20)
    assert TASK.part("short") == Task("rate: ", "Review: {text}", KEYS["target_labels"], 5)
    assert TASK.part(None).source_max_tokens == 20
    assert set(TASK.fixed_texts()) == {"rate: ", "Review: ", "bad", "good", "de: "}


def test_a_misspelt_part_is_refused_where_parts_matter():
    with pytest.raises(InputError, match="no part 'dee'. The parts are de, short"):
        TASK.part("dee")
    assert Task("p: ").part("news") == Task("p: ")


def test_an_absent_key_is_kept_and_null_removes_it():
    assert TASK.updated({"source_prefix": None, "encoding": "cp1252"}) == TASK
    removed = dict.fromkeys(["source_template", "target_labels", "source_max_tokens", "parts"])
    assert TASK.updated(removed) == Task("rate: ")
    more = TASK.updated({"parts": {"de": {"target_max_tokens": 9}, "fr": {}}})
    assert list(more.parts) == ["de", "short", "fr"]
    assert more.part("de") == Task("de: ", None, None, 20, 9)


def test_json_gives_the_task_back():
    assert Task().updated(json.loads(json.dumps(TASK.to_json()))) == TASK


@pytest.mark.parametrize(
    "keys",
    [
        {"source_template": "no field"},
        {"target_labels": ["one"]},
        {"source_max_tokens": 1},
        {"source_prefix": 3},
        {"parts": ["de"]},
    ],
    ids=str,
)
def test_a_bad_key_is_named(keys):
    with pytest.raises(InputError, match=f"`{next(iter(keys))}` is"):
        Task().updated(keys)


def test_old_configs_give_the_task_that_they_had():
    def task(reader, **config):
        return FORMAT_2_DEFAULTS.under_config({"dataset_reader": reader, **config})

    ours = {"type": "t5heads", "model_name": "m", "source_prefix": "p: "}
    assert task(ours) == Task("p: ", None, None, 512, 512, "none")
    assert task({"type": "seq2seq", "source_max_tokens": 9}) == Task(
        source_max_tokens=9, split="none"
    )
    assert task(ours, validation_dataset_reader={**ours, **KEYS}).target_labels["0"] == "bad"
    assert task({"type": "interleaving", "readers": {"a": ours}}).part("a") == task(ours)
    named = task({**ours, "parts": {"de": {}}}, train_data_path={"de": "a", "raw": "b"})
    assert list(named.parts) == ["de", "raw"]


def test_a_config_states_a_task_and_keeps_its_file_layout():
    old = {"dataset_reader": {"type": "t5heads", "encoding": "cp1252", **KEYS}}
    changed = TASK.updated({"source_prefix": "new: ", "source_max_tokens": None})
    config = changed.stated_in(old)
    assert Task().under_config(config) == changed
    assert config["dataset_reader"]["encoding"] == "cp1252"
    assert config["dataset_reader"]["parts"]["de"]["source_field"] == "en"
    assert old["dataset_reader"]["source_prefix"] == "rate: "
