"""A fault of the program's own, which only a server in this process can be given."""

import pytest
from fastapi.testclient import TestClient

from allennlp_t5heads.serving import limits
from allennlp_t5heads.serving.access import Access
from allennlp_t5heads.serving.app import application
from allennlp_t5heads.serving.service import Service
from support.servers import events

SECRET = "The house is small."


@pytest.mark.parametrize("failing", ["runner.encode", "runner.step", "certain_text", "plan"])
def test_a_fault_fails_its_request_and_logs_no_text(predictor, monkeypatch, caplog, failing):
    def fail(*arguments):
        raise RuntimeError(SECRET)

    service = Service(predictor, "tiny", Access(None, ["testserver"]), 1, 1000)
    scheduler, body = service.batcher.scheduler, {"inputs": SECRET, "parameters": {"max_steps": 5}}
    with TestClient(application(service, lambda: None)) as client:
        with monkeypatch.context() as patch:
            owner, _, name = failing.rpartition(".")
            patch.setattr(scheduler.runner if owner else scheduler, name, fail)
            response = client.post("/generate_stream", json=body)
        assert (response.status_code, response.json()["error_type"]) == (500, "generation")
        assert "RuntimeError" in caplog.text and SECRET not in caplog.text + response.text
        answer = events(client.post("/generate_stream", json=body))[-1]["generated_text"]
    assert [answer] == predictor.generate([SECRET], 1, 5)
    assert not scheduler
    assert (service.bytes.free, service.outputs.free) == (
        limits.QUEUED_BYTES,
        limits.QUEUED_OUTPUTS,
    )
