import pytest

from allennlp_t5heads import HeadAttention, testing

BUILT_IN = [
    name
    for name in HeadAttention.list_available()
    if HeadAttention.by_name(name).__module__.startswith("allennlp_t5heads")
]
CLIPPED = ("shaw", "rposnet")


def test_all_variants_are_registered():
    expected = "dot_product shaw aposnet rposnet linear gated_linear gaussian fnet"
    assert sorted(BUILT_IN) == sorted(expected.split())


class TestEveryVariant(testing.AttentionProperties):
    @pytest.fixture(autouse=True, params=BUILT_IN)
    def variant(self, request):
        name = request.param
        self.attention = {"type": name, **({"clip_distance": 2} if name in CLIPPED else {})}
        self.encoder_only = name == "fnet"
