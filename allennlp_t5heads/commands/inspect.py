"""Show a model's task, head geometry, size and memory needs, without reading its weights.

It also tells whether stock AllenNLP could load the model.
"""

import argparse
import json
from typing import Any, Dict, Iterator, Mapping, Tuple

from allennlp_t5heads.checkpoints import open_source
from allennlp_t5heads.checkpoints.footprint import PROCESSES
from allennlp_t5heads.checkpoints.inspection import inspect_source
from allennlp_t5heads.commands import options
from allennlp_t5heads.layers.precision import PRECISIONS
from allennlp_t5heads.t5_module import find_module_class
from allennlp_t5heads.task import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    meaning = "count sharded training for these numbers of processes (default: 2 4 8)"
    options.add_count(parser, "--processes", meaning, nargs="+", default=PROCESSES)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    with open_source(args.model, with_weights=False) as source:
        report = inspect_source(source, find_module_class(source.module_type), args.processes)
    options.print_report(args, report, _describe(report))


def _describe(report: Dict[str, Any]) -> str:
    keys, counts = report["geometry"], dict(report["parameters"])
    stock, total = report["stock_allennlp"], counts.pop("total")
    rows = [
        ("Model", f"{report['model']} (module {report['module_type']})"),
        *_task_rows(report["task"]),
        ("Layers", f"{keys['num_encoder_layers']} encoder, {keys['num_decoder_layers']} decoder"),
        ("Hidden size", keys["hidden_size"]),
        (
            "Heads",
            f"{keys['num_attention_heads']} of size {keys['attention_head_size']} (values "
            f"{keys['value_head_size']}), inner width {report['inner_width']}; they "
            f"{'divide' if report['heads_divide_width'] else 'do not divide'} the hidden size",
        ),
        *[
            (f"  {site} {layer}", f"keeps heads {', '.join(map(str, heads))}")
            for site, layers in (keys["kept_heads"] or {}).items()
            for layer, heads in enumerate(layers)
        ],
        (
            "Attention",
            f"{_variant(keys['encoder_attention'])} encoder, "
            f"{_variant(keys['decoder_attention'])} decoder, {keys['positions']} positions",
        ),
        (
            "Feed-forward",
            f"{keys['feedforward_size']}, "
            f"{'gated ' if keys['gated_feedforward'] else ''}{keys['activation']}",
        ),
        (
            "Vocabulary",
            f"{keys['vocab_size']:,} tokens; the output is "
            f"{'tied' if keys['tie_word_embeddings'] else 'not tied'} and "
            f"{'scaled' if keys['scale_output'] else 'not scaled'}"
            + ("" if keys["share_embeddings"] else "; the encoder has its own embeddings"),
        ),
        ("Parameters", f"{total:,}"),
        *[(f"  {kind}", f"{count:,} ({count / total:.0%})") for kind, count in counts.items()],
        *_memory_rows(report["memory_bytes"]),
        ("Stock AllenNLP", "can load it" if stock["loads"] else "cannot load it"),
        *[("  stops because", obstacle) for obstacle in stock["obstacles"]],
        *[("  silently wrong", mistake) for mistake in stock["silent_errors"]],
    ]
    return "\n".join(f"{label:<19} {value}".rstrip() for label, value in rows)


def _task_rows(task: Dict[str, Any]) -> Iterator[Tuple[str, str]]:
    usual = Task().to_json()
    own = {key: value for key, value in task.items() if value != usual[key] and key != "parts"}
    if Task().updated(task).frame():
        own["split"] = "sentences"  # also where only its prefix says so
    yield "Task", "" if own or task["parts"] else "none: a source is read as it is"
    yield from ((f"  {key}", json.dumps(own[key], ensure_ascii=False)) for key in own)
    for name, keys in task["parts"].items():
        yield f"  part {name}", json.dumps(keys, ensure_ascii=False)


def _memory_rows(memory: Dict[str, Any]) -> Iterator[Tuple[str, str]]:
    def row(sizes: Mapping[str, int], show: Any = options.size) -> str:
        return "".join(f"{show(sizes[name]) if name in sizes else '':>10}" for name in PRECISIONS)

    yield "Memory a process", "".join(f"{name:>10}" for name in PRECISIONS)
    yield "  to predict", row(memory["predict"])
    yield "    cache, a token", row(memory["cache"], lambda size: f"{size / 1e3:,.1f} kB")
    for job, label in ("train", "to train"), ("lora", "to train LoRA"):
        needs = memory[job].items()
        yield f"  {label}", row({name: own["alone"] for name, own in needs})
        yield "    replicated", row({name: own["replicated"] for name, own in needs})
        for count in memory[job]["float32"]["sharded"]:
            yield (
                f"    sharded by {count}",
                row({name: own["sharded"][count] for name, own in needs}),
            )
    yield (
        "  counted",
        "weights, gradients and AdamW's moments; LoRA of rank 8 on queries and values",
    )
    yield "  left out", "a batch's activations, and about 1 GB of imports"


def _variant(block: Dict[str, Any]) -> str:
    return block["type"] + (" (precomputed)" if block.get("precomputed") else "")
