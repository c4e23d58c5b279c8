import pytest

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.engine.native import Engine


@pytest.fixture(scope="module")
def predictor(tiny_checkpoint):
    """Shared, so a test that changes the model takes `own_predictor`."""
    return T5HeadsPredictor.load(tiny_checkpoint)


@pytest.fixture
def own_predictor(tiny_checkpoint):
    return T5HeadsPredictor.load(tiny_checkpoint)


@pytest.fixture(params=["engine", "torch"])
def each_runner(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setenv("ALLENNLP_T5HEADS_KERNELS", "torch")


@pytest.fixture
def steps(monkeypatch):
    """The rows of each step that the engine takes."""
    taken, step = [], Engine.step

    def recorded(engine, caches, rows):
        taken.append([row for own in rows for row in own])
        return step(engine, caches, rows)

    monkeypatch.setattr(Engine, "step", recorded)
    return taken
