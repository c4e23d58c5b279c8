"""Many requests at once, some of them bad, abandoned or endless."""

import random
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import schemathesis
from schemathesis.checks import not_a_server_error

from support.servers import events
from support.texts import SENTENCES

ENDLESS = {"source": "The house is small.", "beam_size": 1, "min_steps": 3500, "max_steps": 3500}
OPTIONS = [
    {},
    {"beam_size": 1},
    {"beam_size": 9, "n_best": 3},
    {"top_p": 0.9, "seed": 1, "n_best": 2},
    {"top_k": 5, "seed": 2},
    {"banned": ["e"], "no_repeat_ngram_size": 2},
    {"choices": ["Haus", "Hund", "Katze"]},
    {"regex": "[a-d]{2,5}"},
    {"target_prefixes": "Das ", "repetition_penalty": 1.3},
]
BAD = [{"beam_size": 0}, {"regex": "("}, {"regex": "a", "banned": ["a"]}, {"source": {"a": 1}}]


def some_source(rng):
    count = rng.choice([1, 1, 1, 3, 60])
    instruction = rng.choice(["", "translate English to German: "])
    return instruction + " ".join(rng.choices(SENTENCES, k=count))


def test_each_good_request_gets_the_answer_that_it_gets_alone(server, predictor):
    def send(seed):
        rng = random.Random(seed)
        kind = rng.choice(["line", "line", "completion", "stream", "bad", "abandoned"])
        source, options = some_source(rng), {"max_steps": 10, **rng.choice(OPTIONS)}
        if kind == "abandoned":
            with server.begin("/generate_stream", {"inputs": source}) as connection:
                connection.recv(1)
            server.begin("/predict_batch", [ENDLESS] * 3).close()
            return None
        if kind == "bad":
            assert server.post("/predict", {"source": source, **rng.choice(BAD)}).status_code == 400
            return None
        if kind == "line":
            line = server.post("/predict", {"source": source, **options}).json()
            found = line.get("n_best") or [{"text": line["predicted_text"]}]
        elif kind == "completion":
            found = server.post("/v1/completions", {"prompt": source, **options}).json()["choices"]
        else:
            options.update(beam_size=1, n_best=1)
            response = server.post("/generate_stream", {"inputs": source, "parameters": options})
            found = [{"text": "".join(event["token"]["text"] for event in events(response))}]
        return source, options, [each["text"] for each in found]

    with ThreadPoolExecutor(12) as pool:
        answered = list(filter(None, pool.map(send, range(120))))
    assert len(answered) > 60
    for source, options, texts in answered:
        assert texts == [output.text for output in predictor.search([source], **options)[0]]
    server.wait_for(requests_in_progress=0, queue_size=0, batch_size=0)
    assert server.metric('step_batch_size_bucket{le="4.0"}') < server.metric(
        "step_batch_size_count"
    )


def test_a_short_request_passes_an_endless_one_which_ends_when_its_client_leaves(server):
    cancelled = 'requests_total{path="/predict_batch",status="499"}'
    before = server.metric(cancelled)
    with server.begin("/predict_batch", [ENDLESS] * 1000):
        server.wait_for(batch_size=32, queue_size=968)
        assert server.post("/predict", {"source": "Thanks!", "max_steps": 3}).status_code == 200
        assert server.metric("queue_size") == 968
    server.wait_for(requests_in_progress=0, queue_size=0, batch_size=0)
    assert server.metric(cancelled) == before + 1


def test_schemathesis_finds_no_server_error(server):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = schemathesis.GenerationMode if operation.method == "post" else []
        for mode in modes or [schemathesis.GenerationMode.POSITIVE]:

            @hypothesis.given(operation.as_strategy(generation_mode=mode))
            @hypothesis.settings(
                max_examples=15,
                derandomize=True,
                deadline=None,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            def call(case):
                response = case.call_and_validate(base_url=server.url, checks=[not_a_server_error])
                statuses.add(response.status_code)

            call()
    assert statuses >= {200, 400, 422}
