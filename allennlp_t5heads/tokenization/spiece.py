"""Turns a spiece.model into stages for the `tokenizers` library, which encodes in batches."""

import base64
from pathlib import Path
from typing import List, Optional, Tuple

from allennlp_t5heads.compat.tokenizers import sentencepiece_schema
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.spec import METASPACE, SENTINEL, Json


def read_sentencepiece(path: Path, settings: Json, config: Json) -> Tuple[Json, List[Json]]:
    """The stages of an equivalent tokenizer.json, and its added tokens."""
    from google.protobuf.message import DecodeError

    schema = sentencepiece_schema()
    try:
        proto = schema.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = schema.ModelProto()
    if not proto.pieces or proto.trainer_spec.model_type != schema.TrainerSpec.UNIGRAM:
        raise damaged(path, "a unigram SentencePiece model, as the T5 family uses")

    kinds = schema.ModelProto.SentencePiece
    vocabulary, listed = [], []
    for index, piece in enumerate(proto.pieces):
        vocabulary.append((piece.piece, piece.score))
        if piece.type in (kinds.CONTROL, kinds.USER_DEFINED):
            special = piece.type == kinds.CONTROL
            listed.append({"id": index, "content": piece.piece, "special": special})

    # T5 appends 100 sentinels unless told otherwise, but mT5's are pieces and have no room.
    has_room = config.get("vocab_size", float("inf")) >= len(vocabulary) + 100
    has_own = any(SENTINEL.fullmatch(piece) for piece, _ in vocabulary)
    count = settings.get("extra_ids", 100 if has_room and not has_own else 0)
    known = dict(vocabulary)
    for name in (f"<extra_id_{number}>" for number in reversed(range(count))):
        if name not in known:
            listed.append({"id": len(vocabulary), "content": name, "special": True})
            vocabulary.append((name, 0.0))

    charsmap = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()
    model = {
        "type": "Unigram",
        "unk_id": proto.trainer_spec.unk_id,
        "vocab": vocabulary,
        "byte_fallback": proto.trainer_spec.byte_fallback,
    }
    pipeline = t5_pipeline(model, {"type": "Precompiled", "precompiled_charsmap": charsmap})
    if model["byte_fallback"] and config.get("model_type") == "umt5":
        pipeline["decoder"] = {
            "type": "Sequence",
            "decoders": [{"type": "ByteFallback"}, METASPACE],
        }
    return pipeline, listed


def t5_pipeline(model: Json, normalizer: Optional[Json]) -> Json:
    """The stages with which transformers 5 runs T5's pieces."""
    steps = (normalizer or {}).get("normalizers", [normalizer or {}])
    return {
        "normalizer": next((step for step in steps if step.get("precompiled_charsmap")), None),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE],
        },
        "model": model,
        "post_processor": None,
        "decoder": METASPACE,
    }


def damaged(path: Path, expected: str) -> InputError:
    return InputError(
        f"{path} is not {expected}. It may be cut short or a Git LFS pointer: fetch it again."
    )
