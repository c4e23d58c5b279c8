"""The command from its start to its end, with a token and a model that has a task."""

import json
import signal
import socket
import sys
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from allennlp_t5heads import read_checkpoint, write_archive
from support.commands import run_python
from support.servers import serving

CLASSIC = sys.version_info < (3, 11)
current = pytest.mark.skipif(CLASSIC, reason="FastAPI does not run on the classic stack")

PARTS = {
    "german": {"source_prefix": "translate English to German: "},
    "review": {"source_template": "{seed}: {text}", "target_labels": {"0": "Haus", "1": "Hund"}},
}
LINES = [
    {"part": "german", "source": "Good morning. The water is cold.\n\n- Thank you!", "id": 1.50},
    {"part": "review", "seed": "sunflower", "text": "The house is small."},
    {"part": "german", "source": "The house is small.", "target_prefix": "Das"},
    {"part": "german", "source": "The house is small.", "choices": ["ja", "nein"]},
    {"part": "german", "source": " ", "predicted_text": "kept"},
]


@current
def test_a_task_is_served_as_predict_answers_it_until_sigterm(tiny_archive, run_allennlp, tmp_path):
    checkpoint, archive = read_checkpoint(tiny_archive), tmp_path / "model.tar.gz"
    write_archive(checkpoint.replace(task=checkpoint.task.updated({"parts": PARTS})), archive)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in LINES))
    run_allennlp("predict", archive, tmp_path / "in.jsonl", "--output-file", tmp_path / "out.jsonl")
    expected = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert "label_probabilities" in expected[1]

    with serving(archive, "--max-requests", 2, token="sesame") as server, ExitStack() as stack:
        assert server.post("/predict_batch", LINES).json() == expected
        assert [server.post("/predict", line).json() for line in LINES] == expected
        assert server.post("/predict_batch", []).json() == []

        for wrong in ("", "Bearer sesam", "Basic sesame", b"Bearer \xe4"):
            headers = {"authorization": wrong}
            assert server.post("/predict", LINES[0], headers=headers).status_code == 401
            assert server.http.get("/metrics", headers=headers).status_code == 401
            assert server.http.get("/health", headers=headers).json() == {"status": "ready"}
        assert server.http.get("/v1/models", headers={"host": "any.test"}).status_code == 200

        accepted = [stack.enter_context(server.begin("/predict", LINES[n], 1)) for n in range(2)]
        server.wait_for(requests_in_progress=2)
        full = server.post("/generate", {"inputs": "a"})
        assert (full.status_code, full.json()["error_type"]) == (429, "overloaded")
        assert full.headers["retry-after"] == "1"

        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(Exception, match="refused|reset|disconnected"):
            server.wait_for(requests_in_progress=-1)
        for connection, line in zip(accepted, expected):
            connection.sendall(b"}")
            with HTTPResponse(connection) as response:
                response.begin()
                assert json.load(response) == line
        assert server.end() == 0


@current
def test_a_bad_address_is_refused_before_the_model_is_read(run_allennlp):
    result = run_allennlp("t5heads", "serve", "absent", "--host", "0.0.0.0")
    assert result.returncode == 1 and "T5HEADS_API_KEY, or add --no-token" in result.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_allennlp("t5heads", "serve", "absent", "--port", taken.getsockname()[1])
    assert result.returncode == 1 and "Change --host or --port" in result.stderr


@pytest.mark.skipif(not CLASSIC, reason="Only the classic stack refuses it")
def test_the_classic_stack_refuses(run_allennlp):
    result = run_allennlp("t5heads", "serve", "absent")
    assert result.returncode == 1 and "Python 3.11" in result.stderr


def test_finding_the_plugin_imports_no_server():
    program = (
        "import sys; from allennlp.common.util import import_module_and_submodules as walk; "
        "walk('allennlp_t5heads'); print(*sys.modules)"
    )
    modules = set(run_python("-c", program).stdout.split())
    assert "allennlp_t5heads.commands.serve" in modules
    assert not modules & {"fastapi", "uvicorn", "prometheus_client"}
