import pytest

from allennlp_t5heads import T5HeadsPredictor


@pytest.fixture(scope="module")
def predictor(tiny_checkpoint):
    """Shared, so a test that changes the model takes `own_predictor`."""
    return T5HeadsPredictor.load(tiny_checkpoint)


@pytest.fixture
def own_predictor(tiny_checkpoint):
    return T5HeadsPredictor.load(tiny_checkpoint)
