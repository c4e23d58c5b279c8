"""The tokenizer of any T5-family checkpoint, with the same ids and text on both stacks."""

import hashlib
import shlex
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterable, List, Sequence, Tuple, Union

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.codecs import ByteCodec, SubwordCodec
from allennlp_t5heads.tokenization.files import TOKENIZER_FILES, read_spec
from allennlp_t5heads.tokenization.spec import BYTE_PIECES, SENTINEL, TokenizerSpec

# What loses its spaces when a checkpoint sets `clean_up_tokenization_spaces`, as t5-small does.
_SPACED_FORMS = [f" {form}" for form in (*".?!,", "' ", "n't", "'m", "'s", "'ve", "'re")]


def add_tokens_remedy(model_name: str, characters: str, paths: Sequence[str] = ()) -> str:
    """Advice for unknown characters: those in the files at `paths`, or else just these."""
    what = ["--data", *paths] if paths else ["--tokens", *characters]
    command = shlex.join(["allennlp", "t5heads", "add-tokens", model_name, "extended", *what])
    return f"To give them tokens, run `{command}` and train from that folder."


class TextTokenizer:
    """Turns texts into ids and back. It never changes, and needs no file once it is loaded."""

    def __init__(self, spec: TokenizerSpec):
        self.spec = spec
        tokens = spec.tokens()
        self._size = len(tokens)
        self._codec: Union[ByteCodec, SubwordCodec] = (
            ByteCodec(spec, tokens)
            if spec.pipeline is None
            else SubwordCodec(spec.pipeline, spec.added, tokens)
        )
        ids = {token.content: token.id for token in spec.added}
        self.pad_id = ids[spec.pad_token]
        self.eos_id = ids[spec.eos_token]
        self.unk_id = None if spec.unk_token is None else ids[spec.unk_token]
        numbered = {int(m[1]): i for i, m in enumerate(map(SENTINEL.fullmatch, tokens)) if m}
        self.sentinels = [numbered[number] for number in sorted(numbered)]
        self.sentinel_ids = frozenset(self.sentinels)
        self.start_ids = self.encode([""])[0][:-1]
        self._hidden_ids = self.sentinel_ids | {token.id for token in spec.added if token.special}
        self.fingerprint = hashlib.sha256("\0".join(tokens).encode()).hexdigest()[:16]

    @classmethod
    def load(cls, folder: Union[str, Path]) -> "TextTokenizer":
        """The tokenizer in a checkpoint's folder. Readers and the model share one copy."""
        folder = Path(folder).absolute()
        paths = [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
        return _load(folder, tuple(hashlib.sha256(path.read_bytes()).digest() for path in paths))

    def save(self, folder: Union[str, Path]) -> None:
        """Writes files that this class and transformers load, on either stack."""
        self.spec.save(Path(folder))

    def encode(self, texts: Sequence[str]) -> List[List[int]]:
        """The ids of each whole text, closed by the end token."""
        return self._codec.encode(texts)

    def decode(self, id_lists: Iterable[Iterable[int]], keep_sentinels: bool = False) -> List[str]:
        """The text of each row, without special tokens or ids that only the model has."""
        hidden = self._hidden_ids - self.sentinel_ids if keep_sentinels else self._hidden_ids
        texts = [
            self._codec.decode(
                [i for i in map(int, ids) if 0 <= i < self._size and i not in hidden]
            )
            for ids in id_lists
        ]
        if self.spec.clean_up_spaces:
            for form in _SPACED_FORMS:
                texts = [text.replace(form, form.strip()) for text in texts]
        return texts

    def pieces(self, ids: Iterable[int]) -> List[str]:
        """A label for each token, in which ▁ stands for a space."""
        return [self._codec.label(i) if 0 <= i < self._size else f"<{i}>" for i in map(int, ids)]

    def unrepresentable(self, text: str) -> str:
        """The characters of this text that become the unknown token, each once."""
        if self.unk_id not in self.encode([text])[0]:
            return ""
        characters = list(dict.fromkeys(text))
        rows = self.encode(characters)
        return "".join(character for character, row in zip(characters, rows) if self.unk_id in row)

    def token_bytes(self) -> List[bytes]:
        """For each id, the UTF-8 bytes that it adds in the middle of a decoded text."""
        rows = [
            bytes.fromhex(token[3:5]) if token in BYTE_PIECES else token.replace("▁", " ").encode()
            for token in self.spec.tokens()
        ]
        return [b"" if index in self._hidden_ids else row for index, row in enumerate(rows)]

    def dropped_whitespace(self, text: str) -> str:
        """Which of newline and tab this text holds and would not get back from its ids."""
        held = [character for character in "\n\t" if character in text]
        (again,) = self.decode(self.encode([text])) if held else [""]
        return "".join(c for c in held if again.count(c) < text.count(c))

    def __len__(self) -> int:
        return self._size

    def __reduce__(self) -> Tuple[type, Tuple[TokenizerSpec]]:
        return type(self), (self.spec,)

    def __deepcopy__(self, memo: Any) -> "TextTokenizer":
        return self


@lru_cache(maxsize=2)
def _load(folder: Path, file_digests: Tuple[bytes, ...]) -> TextTokenizer:
    try:
        return TextTokenizer(read_spec(folder))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise InputError(
            f"The tokenizer files in {folder} cannot be used ({type(error).__name__}: {error}). "
            "Copy them again from the base checkpoint."
        ) from error
