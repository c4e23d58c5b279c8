"""The tokenizer of any T5-family checkpoint, with the same ids and text on both stacks."""

import hashlib
import shlex
import unicodedata
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple, Union

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.codecs import codec_for
from allennlp_t5heads.tokenization.files import TOKENIZER_FILES, read_spec, write_spec
from allennlp_t5heads.tokenization.spec import BYTE_SENTINELS, SENTINEL, SPACE, TokenizerSpec

UNKNOWN = "\ufffd"  # how a text shows the unknown token
ESCAPES = {"\n": r"\n", "\t": r"\t"}  # how `add-tokens` takes these on a command line


class Change(NamedTuple):
    """What becomes of a text that a model could not write as it stands."""

    text: str  # as it comes back from its ids
    cure: str  # the characters to give `add-tokens`, if any would help; a space stands for runs


class TextTokenizer:
    """Turns texts into ids and back. It never changes, and needs no file once it is loaded."""

    def __init__(self, spec: TokenizerSpec):
        self.spec = spec
        self._codec = codec_for(spec)
        self.fingerprint = hashlib.sha256("\0".join(spec.tokens).encode()).hexdigest()[:16]
        self.pad_id = spec.ids[spec.pad_token]
        self.eos_id = spec.ids[spec.eos_token]
        self.unk_id = None if spec.unk_token is None else spec.ids[spec.unk_token]
        *self.start_ids, last = self._codec.encode([""])[0]
        if last != self.eos_id:
            raise InputError(f"The template in tokenizer.json must end with {spec.eos_token}.")

        found = [(int(m[1]), i) for i, m in enumerate(map(SENTINEL.fullmatch, spec.tokens)) if m]
        first_ids = dict(reversed(found))
        # Those that the model was pretrained with, in their order.
        self.sentinels = [first_ids[number] for number in sorted(first_ids)]
        if spec.model is None:
            self.sentinels = [spec.ids[name] for name in BYTE_SENTINELS]
        self.sentinel_ids = frozenset([*self.sentinels, *(index for _, index in found)])
        starts = [spec.ids[t.content] for t in spec.added if t.content == "<s>" and t.special]
        self._markers = {self.pad_id, self.eos_id, *self.start_ids, *starts}
        self._shown = [UNKNOWN if name == spec.unk_token else name for name in spec.tokens]

        # Some files drop the space before an added token. One longer than a character is taken
        # for a word, such as <sep>, and gets that space back.
        names = [token.content for token in spec.added if len(token.content) > 1]
        self._spaced = {n for n in names if self.encode([f"a{n}"]) == self.encode([f"a {n}"])}
        self._space = next((name for name in (SPACE, "Ġ", "<0x20>") if name in spec.ids), "")

    @classmethod
    def load(cls, folder: Union[str, Path]) -> "TextTokenizer":
        """The tokenizer in a checkpoint's folder. Readers and the model share one copy."""
        folder = Path(folder).absolute()
        paths = [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
        return _load(folder, tuple(hashlib.sha256(path.read_bytes()).digest() for path in paths))

    def save(self, folder: Union[str, Path]) -> None:
        """Writes files that this class and transformers load, on either stack."""
        write_spec(self.spec, Path(folder))

    def encode(self, texts: Sequence[str]) -> List[List[int]]:
        """The ids of each whole text, after `start_ids` and closed by the end token."""
        return self._codec.encode(list(map(self.without_end, texts)))

    def told_apart(self, texts: Sequence[str]) -> Dict[Tuple[int, ...], str]:
        """Labels or choices by their ids, which must differ."""
        found: Dict[Tuple[int, ...], str] = {}
        for text, ids in zip(texts, map(tuple, self.encode(texts))):
            if found.setdefault(ids, text) != text:
                raise InputError(
                    f"The model cannot tell {found[ids]!r} from {text!r}, as both have the same "
                    "tokens. Reword one, or add the tokens that it lacks (add-tokens)."
                )
        return found

    def without_end(self, text: str) -> str:
        """The text without an end token typed at its end, as data made for older tools has."""
        end = self.spec.eos_token
        while end in text and text.rstrip().endswith(end):
            text = text.rstrip()[: -len(end)].rstrip()
        return text

    def decode(self, id_lists: Iterable[Iterable[int]], keep_sentinels: bool = False) -> List[str]:
        """The text of each row, without padding, start, end and sentinel tokens."""
        hidden = self._markers if keep_sentinels else self._markers | self.sentinel_ids
        texts, size = [], len(self)
        for ids in id_lists:
            tokens: List[str] = []
            for name in (
                self._shown[i] for i in map(int, ids) if 0 <= i < size and i not in hidden
            ):
                tokens += [self._space, name] if tokens and name in self._spaced else [name]
            texts.append(self._codec.decode(tokens))
        return texts

    def token_bytes(self) -> List[bytes]:
        """For each id, the UTF-8 bytes that it adds in the middle of a decoded text."""
        hidden = self._markers | self.sentinel_ids
        return [
            b"" if index in hidden else b" " * (name in self._spaced) + self._codec.spell(name)
            for index, name in enumerate(self._shown)
        ]

    def pieces(self, ids: Iterable[int]) -> List[str]:
        """A label for each token, in which ▁ stands for a space."""
        return [
            self._label(self.spec.tokens[i]) if 0 <= i < len(self) else f"<{i}>"
            for i in map(int, ids)
        ]

    def _label(self, token: str) -> str:
        """The token's text if it can be shown, or else its name, such as <0xC3>."""
        text = self._codec.spell(token).decode(errors="surrogateescape")
        return text.replace(" ", SPACE) if text and text.isprintable() else token

    def unrepresentable(self, text: str) -> str:
        """The characters of this text that become the unknown token, each once."""
        (ids,) = self.encode([text])
        if self.unk_id not in ids:
            return ""
        for token in {self.spec.tokens[index].lstrip(SPACE) for index in ids}:
            if len(token) > 1:  # the brackets of <sep> need no token of their own
                text = text.replace(token, "")
        characters = list(dict.fromkeys(text))
        rows = self.encode(characters)
        return "".join(character for character, row in zip(characters, rows) if self.unk_id in row)

    def changes(self, texts: Sequence[str]) -> List[Optional[Change]]:
        """For each text, None if it comes back from its ids, or else how it changes.

        White space at its ends does not count, nor how a letter and its accents are composed.
        """
        decoded = self.decode(self.encode(texts), keep_sentinels=True)
        return [self._change(self.without_end(text), back) for text, back in zip(texts, decoded)]

    def _change(self, text: str, back: str) -> Optional[Change]:
        text, back = (unicodedata.normalize("NFC", each.strip()) for each in (text, back))
        if text == back:
            return None
        for index in {*self._markers, self.unk_id} - {None}:  # typed in mid-text, past any cure
            text = text.replace(self.spec.tokens[index], "\0")  # type: ignore[index]
        lost = (Counter(text) - Counter(back)).keys() - {" ", "\0", SPACE}
        return Change(back, " " * (text.count("  ") > back.count("  ")) + "".join(sorted(lost)))

    def __len__(self) -> int:
        return len(self.spec.tokens)

    def __reduce__(self) -> Tuple[type, Tuple[TokenizerSpec]]:
        return type(self), (replace(self.spec),)  # a copy leaves the cached tables behind

    def __deepcopy__(self, memo: Any) -> "TextTokenizer":
        return self


def add_tokens_remedy(model_name: str, characters: str, paths: Sequence[str] = ()) -> str:
    """Advice for characters that are lost: those in the files at `paths`, or else just these."""
    typed = [ESCAPES.get(character, character) for character in characters]
    what = ["--data", *paths] if paths else ["--tokens", *typed]
    command = shlex.join(["allennlp", "t5heads", "add-tokens", model_name, "extended", *what])
    return f"To give them tokens, run `{command}` and train from that folder."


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
