"""Small real tokenizers, in the files that each family is published with."""

import io
import json
import string
from functools import lru_cache

import sentencepiece
import transformers

from allennlp_t5heads.tokenization.spec import closing_with
from support.texts import SENTENCES

SENTINEL_COUNT = 4
_ALPHABET = " ".join(string.ascii_letters + string.digits + "äöüÄÖÜß.,:;!?'\"-()/&%")
_T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
_TRAINER_OPTIONS = {
    "t5": _T5_IDS,
    "mt5": {
        **_T5_IDS,
        "user_defined_symbols": [f"▁<extra_id_{n}>" for n in reversed(range(SENTINEL_COUNT))],
    },
    "umt5": {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "byte_fallback": True},
    "madlad": {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1},
}


@lru_cache(maxsize=None)
def sentencepiece_model(kind):
    """The bytes of a spiece.model that covers English and German letters."""
    options = _TRAINER_OPTIONS[kind]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SENTENCES, *SENTENCES, _ALPHABET]),
        model_writer=model,
        vocab_size=200 + 256 * options.get("byte_fallback", False),
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def write_tokenizer(folder, kind):
    """Writes "t5" or "umt5" (both files), "mt5" or "madlad" (spiece.model alone), or "byt5"."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "tokenizer_class": "ByT5Tokenizer" if kind == "byt5" else "T5Tokenizer",
        "pad_token": "<s>" if kind == "madlad" else "<pad>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "extra_ids": {"byt5": 125, "mt5": 0, "madlad": 0}.get(kind, SENTINEL_COUNT),
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if kind != "byt5":
        (folder / "spiece.model").write_bytes(sentencepiece_model(kind))
    if kind == "t5":
        transformers.T5TokenizerFast.from_pretrained(str(folder)).save_pretrained(str(folder))
    if kind == "umt5":
        (folder / "tokenizer.json").write_text(json.dumps(_umt5_description()))
    return folder


def _umt5_description():
    """A tokenizer.json in the form of recent releases, which tokenizers 0.12 cannot parse."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model("umt5"))
    vocabulary = [(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(len(pieces))]
    vocabulary += [(f"<extra_id_{n}>", 0.0) for n in reversed(range(SENTINEL_COUNT))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": piece, "special": True, **flags}
            for index, (piece, _) in enumerate(vocabulary)
            if index < 4 or piece.startswith("<extra_id_")
        ],
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        "pre_tokenizer": metaspace,
        "post_processor": closing_with("</s>", 1),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, metaspace]},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocabulary, "byte_fallback": True},
    }
