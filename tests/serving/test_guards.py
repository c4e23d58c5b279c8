"""Limits and access, on a server that has no token."""

import pytest

TEXT = "The house is small."
BODIES = {
    "/predict": lambda text, options: {"source": text, **options},
    "/predict_batch": lambda text, options: [{"source": "a"}, {"source": text, **options}],
    "/v1/completions": lambda text, options: {"prompt": text, **options},
    "/generate": lambda text, options: {"inputs": text, "parameters": options},
}


def message_of(path, response):
    """It must be in the protocol's own form."""
    error = response.json()
    if path == "/v1/completions":
        return error["error"]["message"]
    assert set(error) == {"error", "error_type" if path == "/generate" else "message"}
    return error["error"]


@pytest.mark.parametrize(
    "text, options, status, named",
    [
        ("a" * (1 << 20), {}, 413, "1,048,576 bytes"),
        ("a b " * 5000, {}, None, "8,192 tokens"),
        ("translate English to German: " + "Go.\n" * 4097, {}, 413, "4,096 outputs"),
        ("\ud800", {}, None, "whole characters"),
        (TEXT, {"banned": ["\udc00"]}, None, "whole characters"),
        (TEXT, {"beam_size": 65}, None, "beam_size is 65"),
        (TEXT, {"max_steps": 4097}, None, "max_steps is 4097"),
        (TEXT, {"beam_size": 64, "max_steps": 513}, None, "32,768"),
        (TEXT, {"length_penalty": 1e300}, None, "length_penalty"),
        (TEXT, {"repetition_penalty": 1e-300}, None, "repetition_penalty"),
        (TEXT, {"temperature": 10**400}, None, "temperature"),
        (TEXT, {"banned": ["a"] * 257}, None, "banned is over"),
        (TEXT, {"choices": ["a" * 1001]}, None, "choices is over"),
        (TEXT, {"regex": "a" * 4097}, None, "regex has 4,097"),
        (TEXT, {"json_schema": "schema.json"}, None, "must be a JSON object"),
        (TEXT, {"json_schema": {"$ref": "schema.json"}}, None, "must point into the schema"),
        (TEXT, {"regex": "\u4e00"}, None, "add-tokens MODEL"),
        (TEXT, {"target_prefixes": ["a", "b"]}, None, "one text"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_request_past_a_limit_is_refused_in_its_protocols_form(
    server, text, options, status, named
):
    for path, body in BODIES.items():
        response = server.post(path, body(text, options))
        assert response.status_code == (status or (422 if path == "/generate" else 400))
        assert named in message_of(path, response)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 5000, b"1e999", b"null", b'[["a"]]'])
def test_a_body_that_is_no_request_is_refused(server, body):
    for path in BODIES:
        response = server.post(path, body)
        assert response.status_code in (400, 422) and message_of(path, response)


def test_a_body_of_unstated_length_has_the_limit_too(server):
    pieces = iter([b" " * 65536] * 17)
    headers = {"content-type": "application/json"}
    assert server.http.post("/predict", content=pieces, headers=headers).status_code == 413


def test_a_request_holds_few_different_bans(server):
    lines = [{"source": TEXT, "banned": [str(number)]} for number in range(17)]
    assert "Text 17: A request may hold 16" in server.post("/predict_batch", lines).json()["error"]


@pytest.mark.parametrize("name", ["model_name", "own_search", "sampler", "constraints", "scorer"])
def test_a_request_names_no_model_or_class(server, name):
    for path in ("/v1/completions", "/generate"):
        response = server.post(path, BODIES[path](TEXT, {name: "a.B"}))
        assert f"{name} is not an option" in message_of(path, response)


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"origin": "https://elsewhere.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({"origin": "http://rebound.test", "host": "rebound.test"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
        ({"origin": "https://models.test", "host": "Models.test"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_another_sites_page_cannot_call(server, headers, status):
    for path, body in BODIES.items():
        response = server.post(path, body(TEXT, {"max_steps": 1}), headers=headers)
        assert response.status_code == status
        assert not any(name.startswith("access-control") for name in response.headers)
    for path in ("/metrics", "/v1/models", "/openapi.json"):
        assert (server.http.get(path, headers=headers).status_code == 403) == (status == 403)


def test_other_paths_and_methods_get_the_protocols_errors(server):
    assert "/v1/completions" in server.post("/v1/chat/completions", {}).json()["error"]["message"]
    response = server.http.options("/generate")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_no_text_reaches_the_log(server):
    """The fixture reads the log. Elsewhere, each of these would be a warning that quotes it."""
    line = {"source": "Secret \u4e00", "max_steps": 1, "truncated": "mine"}
    assert server.post("/predict?secret", line).json()["truncated_2"] in (True, False)
