"""AllenNLP's own tokenizer, indexer, reader and predictor, on the real Flan-T5 vocabulary."""

import http.server
import threading
from pathlib import Path

import pytest
import transformers
from allennlp.common import Params
from allennlp.data import Vocabulary
from allennlp.data.token_indexers import PretrainedTransformerIndexer
from allennlp.data.tokenizers import PretrainedTransformerTokenizer
from allennlp.models import Model
from allennlp_models.generation import Seq2SeqDatasetReader, Seq2SeqPredictor

FLAN = "google/flan-t5-small"
THE, HOUSE, END = 37, 629, 1


@pytest.fixture(scope="module")
def tokenizer():
    return PretrainedTransformerTokenizer(FLAN)


def test_tokens_have_ids_and_offsets(tokenizer):
    tokens = tokenizer.tokenize("The house")
    assert [token.text_id for token in tokens] == [THE, HOUSE, END]
    assert [token.idx_end for token in tokens] == [3, 9, None]


def test_a_limit_keeps_the_end_token():
    tokens = PretrainedTransformerTokenizer(FLAN, max_length=2).tokenize("The house")
    assert [token.text_id for token in tokens] == [THE, END]


def test_a_pair_of_texts(tokenizer):
    tokens, first, second = tokenizer.intra_word_tokenize_sentence_pair(["The"], ["house"])
    assert [token.text_id for token in tokens] == [THE, END, HOUSE, END]
    assert (first, second) == ([(0, 0)], [(2, 2)])


@pytest.fixture
def reader(tokenizer):
    return Seq2SeqDatasetReader(
        source_tokenizer=tokenizer,
        source_token_indexers={"tokens": PretrainedTransformerIndexer(FLAN)},
        **{
            f"{side}_add_{end}_token": False
            for side in ("source", "target")
            for end in ("start", "end")
        },
    )


def test_the_seq2seq_reader_and_the_indexer(reader):
    instance = reader.text_to_instance("The house", "house")
    reader.apply_token_indexers(instance)
    instance.index_fields(Vocabulary())
    tensors = instance.as_tensor_dict()
    assert tensors["source_tokens"]["tokens"]["token_ids"].tolist() == [THE, HOUSE, END]
    assert tensors["target_tokens"]["tokens"]["token_ids"].tolist() == [HOUSE, END]


@pytest.mark.skipif(transformers.__version__ < "5", reason="4.20 cannot read its safetensors")
def test_the_seq2seq_predictor_translates_as_transformers_does(reader, tokenizer):
    keys = {"type": "t5", "model_name": FLAN, "beam_search": {"beam_size": 1, "max_steps": 20}}
    model = Model.from_params(Params(keys), vocab=Vocabulary())
    source = "translate English to German: The house is small."
    prediction = Seq2SeqPredictor(model, reader).predict(source)
    reference = transformers.T5ForConditionalGeneration.from_pretrained(FLAN)
    ids = reference.generate(**tokenizer.tokenizer(source, return_tensors="pt"), max_length=20)
    expected = tokenizer.tokenizer.decode(ids[0], skip_special_tokens=True)
    assert prediction["predicted_text"] == expected
    assert expected.startswith("Das Haus")


class RedirectingHub(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does for a small file: with a redirect to a path that has no host."""

    def do_HEAD(self):
        self.send_response(307)
        self.send_header("Location", "/api/resolve-cache/config.json")
        self.send_header("X-Linked-Etag", '"1"')
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path.encode())


@pytest.mark.skipif(transformers.__version__ >= "5", reason="huggingface_hub downloads for it")
def test_old_transformers_follows_a_relative_redirect(tmp_path, monkeypatch):
    hub = transformers.utils.hub
    with http.server.HTTPServer(("127.0.0.1", 0), RedirectingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hub, "HUGGINGFACE_CO_RESOLVE_ENDPOINT", address)
        try:
            path = hub.get_from_cache(f"{address}/t5/resolve/main/config.json", cache_dir=tmp_path)
        finally:
            server.shutdown()
    assert Path(path).read_text() == "/api/resolve-cache/config.json"
