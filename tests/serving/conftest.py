import pytest

from allennlp_t5heads import T5HeadsPredictor
from support.servers import serving


@pytest.fixture(scope="session")
def server(tiny_checkpoint):
    """Without a token. Whatever its tests send, it logs no more than that it has started."""
    with serving(tiny_checkpoint, "--allow-host", "models.test") as server:
        started = server.log
        yield server
    assert server.log == started


@pytest.fixture(scope="session")
def predictor(tiny_checkpoint):
    return T5HeadsPredictor.load(tiny_checkpoint)
