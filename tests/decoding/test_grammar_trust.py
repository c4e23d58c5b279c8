"""A search that tries its likeliest tokens before it asks for a grammar's mask finds the same."""

import pytest

from allennlp_t5heads.decoding.grammar import Cursor
from allennlp_t5heads.decoding.jobs import Job
from support.texts import SENTENCES

pytest.importorskip("llguidance", reason="Grammars need the current stack")


@pytest.mark.parametrize("beam_size", [1, 3])
@pytest.mark.parametrize(
    ("regex", "is_wide"), [(r"[\w ]{1,40}\.?", True), (r"(Das|Ein) Hund( ist)*", False)]
)
def test_masks_change_nothing_and_a_wide_grammar_needs_few(
    predictor, monkeypatch, beam_size, regex, is_wide
):
    masks, allowed, start = [], Cursor.allowed, Job.__init__
    monkeypatch.setattr(Cursor, "allowed", lambda *args: masks.append(1) or allowed(*args))

    def search():
        masks.clear()
        return predictor.search(SENTENCES[:8], regex=regex, beam_size=beam_size, max_steps=12), len(
            masks
        )

    trusting, few = search()
    monkeypatch.setattr(
        Job,
        "__init__",
        lambda job, *args: start(job, *args) or setattr(job, "_trusts_model", False),
    )
    masked, many = search()
    assert trusting == masked and (few < many / 2) == is_wide
