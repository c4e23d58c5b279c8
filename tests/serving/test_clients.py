"""The protocols' own clients against a real server."""

import json
import re

import openai
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from support.checkpoints import reference_model
from support.texts import SENTENCES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on completions

TEXT = SENTENCES[4]
DOCUMENT = "translate English to German: The water is cold. She opens it.\n\n  Good morning.\n"


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def complete(client):
    def complete(prompt=TEXT, max_tokens=12, own=None, **keys):
        create = client.completions.create
        return create(model="any", prompt=prompt, max_tokens=max_tokens, extra_body=own, **keys)

    return complete


@pytest.fixture(scope="module")
def hub(server):
    with InferenceClient(server.url, token="none") as client:
        yield client


def test_the_model_is_named_without_its_path(client, tiny_checkpoint):
    assert [model.id for model in client.models.list()] == [tiny_checkpoint.name]


def test_completions_are_the_predictors(complete, predictor):
    found = predictor.search(SENTENCES[:6], max_steps=12, n_best=2)
    outputs = [output for own in found for output in own]
    answer = complete(SENTENCES[:6], n=2, temperature=0, top_p=0.5, frequency_penalty=0)
    assert [(each.index, each.text, each.finish_reason) for each in answer.choices] == [
        (index, each.text, "length" if each.truncated else "stop")
        for index, each in enumerate(outputs)
    ]
    assert {each.truncated for each in outputs} == {True, False}
    assert answer.usage.completion_tokens == sum(len(each.tokens) for each in outputs)
    assert answer.usage.prompt_tokens == sum(
        map(len, predictor.reader.encode_sources(SENTENCES[:6]))
    )


def test_a_seed_gives_the_predictors_samples(complete, predictor):
    (outputs,) = predictor.search([TEXT], max_steps=12, n_best=6, temperature=0.8, seed=3)
    answer = complete(n=6, temperature=0.8, seed=3)
    assert [each.text for each in answer.choices] == [each.text for each in outputs]
    assert len(complete(n=6).choices) == 6  # more than the model's beams


@pytest.mark.parametrize("prompt", [TEXT, DOCUMENT, " "])
@pytest.mark.parametrize("keys", [{}, {"temperature": 1.0, "seed": 1}])
def test_a_stream_is_the_answer_in_pieces(complete, predictor, prompt, keys):
    (output,) = predictor.search([prompt], beam_size=1, max_steps=12, **keys)[0]
    usage = {"include_usage": True}
    *chunks, last = complete(prompt, stream=True, stream_options=usage, logprobs=0, **keys)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == output.text
    assert [bool(piece.finish_reason) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert [p for piece in pieces for p in piece.logprobs.token_logprobs] == output.token_log_probs
    assert last.usage.completion_tokens == len(output.tokens)


@pytest.mark.parametrize("own", [{"beam_size": 1}, {"beam_size": 3}, {"top_k": 9, "seed": 0}])
def test_logprobs_are_transformers(complete, predictor, tiny_checkpoint, own):
    (output,) = predictor.search([TEXT], max_steps=12, **own)[0]
    ids = [
        torch.tensor(each) for each in (predictor.reader.encode_sources([TEXT]), [output.tokens])
    ]
    expected = reference_model(tiny_checkpoint)(ids[0], labels=ids[1]).logits[0].log_softmax(1)
    found = complete(logprobs=3, own=own).choices[0].logprobs
    assert found.token_logprobs == output.token_log_probs
    assert "".join(found.tokens) == output.text
    assert [output.text[:offset] for offset in found.text_offset] == [
        "".join(found.tokens[:count]) for count in range(len(output.tokens))
    ]
    best = expected[:, : len(predictor.model.tokenizer)].topk(3).values.tolist()
    for likeliest, values in zip(found.top_logprobs, best):
        assert list(likeliest.values())[:3] == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_an_output_ends_at_a_stop_sequence(complete, hub, predictor, server, beam_size):
    own = {"beam_size": beam_size, "min_steps": 40}
    (text,) = predictor.generate([TEXT], max_steps=40, **own)
    stop, before = text[9:14], server.metric("generated_tokens_total")
    (choice,) = complete(max_tokens=40, stop=["never", stop], own=own).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    if beam_size == 1:
        assert server.metric("generated_tokens_total") - before < 20  # The search stopped too.
        chunks = complete(max_tokens=40, stop=stop, own=own, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    body = {"inputs": TEXT, "parameters": {"max_new_tokens": 40, "stop": [stop], **own}}
    assert server.post("/generate", body).json() == {"generated_text": choice.text + stop}


@pytest.mark.parametrize(
    "keys, named",
    [
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"echo": True}, "echo"),
        ({"best_of": 3}, "best_of"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"prompt": [1, 2]}, "prompt"),
        ({"own": {"beam_sise": 2}}, "Did you mean beam_size"),
        ({"own": {"max_steps": 2}}, "max_steps is given twice"),
        ({"own": {"beam_size": 2}, "stream": True}, "beam_size"),
        ({"n": 2, "stream": True}, r"\(or n\) must be 1"),
    ],
)
def test_what_cannot_be_honoured_is_named(complete, keys, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        complete(**keys)
    assert caught.value.type == "invalid_request_error"


def test_each_task_of_the_hubs_client_gets_the_answer(hub, predictor):
    (text,) = predictor.generate([TEXT], max_steps=12)
    search = {"generate_parameters": {"max_new_tokens": 12}}
    assert hub.text_generation(TEXT, max_new_tokens=12) == text
    assert hub.text_generation(TEXT, max_new_tokens=12, return_full_text=True) == TEXT + text
    assert hub.translation(TEXT, **search).translation_text == text
    assert hub.summarization(TEXT, **search).summary_text == text
    sampled = hub.text_generation(TEXT, max_new_tokens=12, do_sample=True, seed=5)
    assert [sampled] == predictor.generate([TEXT], max_steps=12, temperature=1, seed=5)


@pytest.mark.parametrize("prompt", [TEXT, DOCUMENT])
def test_the_hubs_client_gets_tokens_and_details(hub, predictor, prompt):
    keys = {"max_new_tokens": 12, "details": True, "top_n_tokens": 2}
    (output,) = predictor.search([prompt], max_steps=12)[0]
    details = hub.text_generation(prompt, **keys).details
    assert [token.id for token in details.tokens] == output.tokens
    assert details.finish_reason == ("length" if output.truncated else "eos_token")

    (output,) = predictor.search([prompt], max_steps=12, beam_size=1)[0]
    events = list(hub.text_generation(prompt, stream=True, **keys))
    assert [event.token.id for event in events] == output.tokens
    assert [event.top_tokens[0].id for event in events] == output.tokens
    assert [event.generated_text for event in events] == [None] * (len(events) - 1) + [output.text]
    assert "".join(event.token.text for event in events if not event.token.special) == output.text
    assert events[-1].details.generated_tokens == len(output.tokens)
    assert "".join(hub.text_generation(prompt, stream=True, max_new_tokens=12)) == output.text


def test_the_hubs_client_hears_its_own_errors(hub):
    with pytest.raises(ValidationError, match="watermark"):
        hub.text_generation(TEXT, watermark=True)
    with pytest.raises(ValidationError, match="max_steps is 5000"):
        hub.text_generation(TEXT, max_new_tokens=5000, stream=True)


def test_grammars_work_in_each_protocol(complete, hub, server, predictor):
    (text,) = predictor.generate([TEXT], max_steps=40, regex="(a|b){3}")
    assert re.fullmatch("(a|b){3}", text)
    assert complete(max_tokens=40, own={"regex": "(a|b){3}"}).choices[0].text == text
    grammar = {"type": "regex", "value": "(a|b){3}"}
    assert hub.text_generation(TEXT, max_new_tokens=40, grammar=grammar) == text
    number = {"type": "integer", "minimum": 9, "maximum": 9}
    grammar = {"type": "json", "value": number}
    assert json.loads("".join(hub.text_generation(TEXT, grammar=grammar, stream=True))) == 9
    line = server.post("/predict", {"source": TEXT, "json_schema": number}).json()
    assert json.loads(line["predicted_text"]) == 9
