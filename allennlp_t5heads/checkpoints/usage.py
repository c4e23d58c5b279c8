"""What an export says about its use: the task for us, the search and a card for transformers."""

import logging
from pathlib import Path
from typing import Any, Dict, Iterator, Optional

from allennlp_t5heads.checkpoints.adapter import BASE_KEY, Adapter
from allennlp_t5heads.checkpoints.bundle import FORMAT_VERSION, MANIFEST_NAME
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.source import EXPORTED_MODEL_KEYS
from allennlp_t5heads.checkpoints.transformers_format import SEARCH_DEFAULTS
from allennlp_t5heads.files import PathLike, user_path, write_json
from allennlp_t5heads.task import BEAM_SIZE, MAX_STEPS, SAMPLING, TRANSFORMERS_NAMES, Task

logger = logging.getLogger(__name__)

# The keys of a `beam_search` block that generation_config.json gets, and their names there.
_SEARCH_KEYS = {ours: theirs for theirs, ours in TRANSFORMERS_NAMES.items() if ours != "n_best"}
_SEARCH_KEYS.update(zip(SAMPLING, SAMPLING))
_OUR_DEFAULTS = {"num_beams": BEAM_SIZE, "max_new_tokens": MAX_STEPS}

_CARD = """\
---
library_name: {library}
tags:
- text2text-generation
- allennlp_t5heads
---

# A T5-family model

Give it each text in exactly the form below. Run this in the folder that holds the model's folder,
with your own texts.

```python
{code}
```

{notes}`allennlp t5heads generate` and `T5HeadsPredictor.load` do all this by themselves, from
`{manifest}`.
"""
_CHOOSING = '''

def answer(text, labels, **limit):
    """The likeliest label."""
    inputs = tokenizer(text, return_tensors="pt", **limit)

    def log_probability(label):
        ids = tokenizer(label, return_tensors="pt").input_ids
        return -model(**inputs, labels=ids).loss.item() * ids.size(1)

    return max(labels, key=log_probability)'''
_WRITING = """

def generate(text, **limit):
    inputs = tokenizer(text, return_tensors="pt", **limit)
    output = model.generate(**inputs{options})[0, 1:]
    output = output[output != tokenizer.eos_token_id]
    return tokenizer.decode(output, skip_special_tokens={hides_gaps}).strip()"""


def generation_config(checkpoint: Checkpoint) -> Dict[str, Any]:
    """The checkpoint's own settings, under those of its `beam_search` block."""
    ids = checkpoint.geometry.token_ids
    keys = {**ids, **checkpoint.generation, **_search_keys(checkpoint)}
    # With this key, transformers would take its settings from config.json instead.
    keys.pop("_from_model_config", None)
    if "max_length" not in keys:
        keys.setdefault("max_new_tokens", MAX_STEPS)  # transformers would stop at 20
    return {**keys, "decoder_start_token_id": ids["decoder_start_token_id"]}


def write_usage(
    checkpoint: Checkpoint, folder: Path, path: PathLike, adapter: Optional[Adapter] = None
) -> None:
    """Write the manifest and the model card into `folder`, which is going to be `path`."""
    model, task = checkpoint.config.get("model", {}), checkpoint.task
    kept = {key: model[key] for key in EXPORTED_MODEL_KEYS if model.get(key)}
    manifest = {"format_version": FORMAT_VERSION, "task": task.to_json(), "model": kept}
    write_json(folder / MANIFEST_NAME, manifest)

    block, notes = _block(checkpoint), []
    known = (*_SEARCH_KEYS, "batch_size", "generation_config")
    lost = ", ".join(key for key in block if block[key] and key not in known)
    if lost:
        logger.warning("In transformers, the export searches without beam_search's %s.", lost)
        notes.append(f"Its own search also uses {lost}, which this example leaves out.")
    if any(part.template and part.source_max_tokens for part in map(task.part, _parts(task))):
        notes.append("In training, a source that was too long lost the end of its longest field.")
    if any(task.part(name).frame() for name in _parts(task)):
        notes.append("Give it one sentence at a time: it may drop some of a longer text.")
    if _options(checkpoint).get("num_beams", 1) > 1 and not task.target_labels:
        notes.append("With several beams, transformers finds another text for some sources.")
    if adapter:
        notes.append("If the base model is an AllenNLP archive, load its export in its place.")
    card = _CARD.format(
        library="peft" if adapter else "transformers",
        code="\n".join(_example(checkpoint, user_path(path).resolve(), adapter)),
        notes="".join(f"{note}\n" for note in notes),
        manifest=MANIFEST_NAME,
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _example(checkpoint: Checkpoint, path: Path, adapter: Optional[Adapter]) -> Iterator[str]:
    """The lines of a program that prints our answer. Each text of the user's is one literal."""
    task = checkpoint.task
    parts = {name: task.part(name) for name in _parts(task)}
    if adapter:
        yield "from peft import PeftModel"
    yield "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n"
    yield f"tokenizer = AutoTokenizer.from_pretrained({path.name!r})"
    if adapter:
        base = adapter.settings_in(path.parent)
        pinned = f", revision={base['revision']!r}" if base.get("revision") else ""
        yield f"base = AutoModelForSeq2SeqLM.from_pretrained({base[BASE_KEY]!r}{pinned})"
        yield f"model = PeftModel.from_pretrained(base, {path.name!r})"
    else:
        yield f"model = AutoModelForSeq2SeqLM.from_pretrained({path.name!r})"
    if any(part.target_labels for part in parts.values()):
        yield _CHOOSING
    if not all(part.target_labels for part in parts.values()):
        keeps = checkpoint.config.get("model", {}).get("keep_sentinels")
        keeps = keeps or any(part.writes_sentinels for part in parts.values())
        yield _WRITING.format(
            options="".join(f", {k}={v!r}" for k, v in _options(checkpoint).items()),
            hides_gaps=False if keeps else '"<extra_id_" not in text',
        )
    yield ""
    for name, part in parts.items():
        yield "" if name is None else f"\n# The part {name!r}"
        yield from _example_of(part)


def _example_of(task: Task) -> Iterator[str]:
    fields = task.template.fields if task.template else ["source"]
    first, *fixed = task.template.fixed if task.template else ["", ""]
    terms = [repr(task.source_prefix + first)]
    for field, text in zip(fields, fixed):
        terms += [f"record[{field!r}]", repr(text)]
    yield f"record = { ({field: f'Your {field} goes here.' for field in fields})!r}"
    yield "text = " + " + ".join(term for term in terms if term != "''")
    limit = (
        f", truncation=True, max_length={task.source_max_tokens}" if task.source_max_tokens else ""
    )
    if task.target_labels:
        yield f"labels = {task.target_labels!r}  # from the data's value to the text"
        yield f"print(answer(text, labels.values(){limit}))"
    else:
        yield f"print(generate(text{limit}))"


def _parts(task: Task) -> Any:
    return list(task.parts) or [None]


def _block(checkpoint: Checkpoint) -> Dict[str, Any]:
    return checkpoint.config.get("model", {}).get("beam_search") or {}


def _search_keys(checkpoint: Checkpoint) -> Dict[str, Any]:
    block = _block(checkpoint)
    keys = {name: block[key] for key, name in _SEARCH_KEYS.items() if block.get(key) is not None}
    samples = keys.keys() & SAMPLING
    return {"do_sample": True, "num_beams": 1, "top_k": 0, **keys} if samples else keys


def _options(checkpoint: Checkpoint) -> Dict[str, Any]:
    """What makes transformers search as we do, which is without the base model's settings."""
    inherited = {
        key: value for key, value in checkpoint.generation.items() if key in SEARCH_DEFAULTS
    }
    if not _block(checkpoint).get("generation_config"):
        inherited = {**{key: SEARCH_DEFAULTS[key] for key in inherited}, **_OUR_DEFAULTS}
        inherited.pop("max_length", None)
    return {**inherited, **_search_keys(checkpoint)}
