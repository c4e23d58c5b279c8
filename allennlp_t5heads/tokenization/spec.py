"""A tokenizer as plain values, whichever files it came from, and the files that it is saved as."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Dict, List, Optional

from allennlp_t5heads.compat.tokenizers import portable

Json = Dict[str, Any]

SPACE = "▁"  # how SentencePiece writes a space
SENTINEL = re.compile(SPACE + r"?<extra_id_(\d+)>")
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
METASPACE = {"type": "Metaspace", "replacement": SPACE, "add_prefix_space": True}


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole in the text, before the rest is split."""

    id: int
    content: str
    special: bool = True
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class TokenizerSpec:
    """Everything that decides a tokenizer's ids and text."""

    # The stages of a tokenizer.json, from normalizer to decoder. None for ByT5, which has none.
    pipeline: Optional[Json]
    added: List[AddedToken]
    # The class with which transformers gives the same ids as we do.
    tokenizer_class: str = "PreTrainedTokenizerFast"
    pad_token: str = "<pad>"
    eos_token: str = "</s>"
    unk_token: Optional[str] = "<unk>"
    clean_up_spaces: bool = False
    model_max_length: Optional[int] = None
    # Carried along because the slow tokenizers of transformers 4 read nothing else.
    sentencepiece_model: Optional[bytes] = None

    def tokens(self) -> List[str]:
        """Every token, at the index of its id."""
        tokens = model_tokens(self.pipeline)
        return tokens + [token.content for token in self.added if token.id >= len(tokens)]

    def save(self, folder: Path) -> None:
        """Writes files that transformers 4 and 5 both read."""
        folder.mkdir(parents=True, exist_ok=True)
        _write_json(folder / "tokenizer_config.json", self._settings(), indent=2)
        if self.pipeline is not None:
            added = [asdict(token) for token in self.added]
            description = {"version": "1.0", "added_tokens": added, **portable(self.pipeline)}
            _write_json(folder / "tokenizer.json", description)
        if self.sentencepiece_model is not None:
            (folder / "spiece.model").write_bytes(self.sentencepiece_model)

    def _settings(self) -> Json:
        named = (self.pad_token, self.eos_token, self.unk_token)
        others = [t.content for t in self.added if t.special and t.content not in named]
        settings = {
            "tokenizer_class": self.tokenizer_class,
            "pad_token": self.pad_token,
            "eos_token": self.eos_token,
            "unk_token": self.unk_token,
            "extra_ids": sum(name.startswith("<extra_id_") for name in others),
            "additional_special_tokens": others,
            "added_tokens_decoder": {
                token.id: {key: value for key, value in asdict(token).items() if key != "id"}
                for token in self.added
            },
            "clean_up_tokenization_spaces": self.clean_up_spaces,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": self.model_max_length,
        }
        return {key: value for key, value in settings.items() if value is not None}


def model_tokens(pipeline: Optional[Json]) -> List[str]:
    """The tokens that come before any added ones, at the index of their ids."""
    if pipeline is None:
        return ["<pad>", "</s>", "<unk>", *BYTE_PIECES]
    vocabulary = pipeline["model"]["vocab"]
    if isinstance(vocabulary, list):
        return [piece for piece, _ in vocabulary]
    return sorted(vocabulary, key=vocabulary.__getitem__)


def closing_with(token: str, token_id: int) -> Json:
    """The post-processor that ends every text with this token."""
    end = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, end],
        "pair": [first, end, second, end],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def _write_json(path: Path, value: Any, indent: Optional[int] = None) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, indent=indent), encoding="utf-8")
