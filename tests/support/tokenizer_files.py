"""Small real tokenizers, in the files that each family is published with."""

import io
import json
import random
import string
import unicodedata
from functools import lru_cache

import sentencepiece
import tokenizers
import transformers

from allennlp_t5heads.tokenization.spec import template
from support.texts import SENTENCES

SENTINEL_COUNT = 4
_ALPHABET = " ".join(string.ascii_letters + string.digits + "äöüÄÖÜß.,:;!?'\"-()/&%")
_T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
_TRAINER_OPTIONS = {
    "t5": _T5_IDS,
    "mt5": {
        **_T5_IDS,
        "byte_fallback": True,
        "user_defined_symbols": [f"▁<extra_id_{n}>" for n in reversed(range(SENTINEL_COUNT))],
    },
    "bpe": {
        **_T5_IDS,
        "model_type": "bpe",
        "user_defined_symbols": ["<tag>"],
        "control_symbols": ["<ctl>"],
    },
    "verbatim": {
        **_T5_IDS,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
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
    """Writes "t5" or "umt5" (both files), "byt5", "codet5", or another kind's spiece.model."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "codet5":
        return _write_codet5(folder)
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


def _write_codet5(folder):
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(SENTENCES * 2, 380, special_tokens=special, show_progress=False)
    backend.save_model(str(folder))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizer"}')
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
        "truncation": None,
        "added_tokens": [
            {"id": index, "content": piece, "special": True, **flags}
            for index, (piece, _) in enumerate(vocabulary)
            if index < 4 or piece.startswith("<extra_id_")
        ],
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        "pre_tokenizer": metaspace,
        "post_processor": template([], "</s>", {"</s>": 1}),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, metaspace]},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocabulary, "byte_fallback": True},
    }


def arbitrary_texts(seed, count=300):
    """Seeded mixtures of words, odd spacing, marks, scripts, emoji and any code point."""
    rng = random.Random(seed)
    words = " ".join(SENTENCES).split()
    samples = (
        "Größe tiếng Việt ﾊﾟﾝﾀﾞ 한국어 ज़रूरी مُدَّة น้ำ 🦙 👩‍👩‍👧 👍🏽 ～ ① ﬁ ™ ² … {x} <0x41>".split()
    )
    samples += [unicodedata.normalize("NFD", sample) for sample in samples]
    spaces = [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\u200b"]

    def any_character():
        code = rng.randrange(rng.choice([0x80, 0x800, 0x3400, 0xD800, 0x20000]))
        return chr(code) if not 0xD800 <= code < 0xE000 else ""

    def part():
        pool = rng.choice([words, samples, spaces, spaces, None, None])
        return rng.choice(pool) if pool else any_character()

    return ["".join(part() for _ in range(rng.randrange(10))) for _ in range(count)]
