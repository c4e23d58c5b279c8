"""Time training steps by us and by transformers, on the same batches, with peak memory.

Each runs in its own process, with dropout 0.1 and fused AdamW. A step includes tokenizing. The
first step is a warm-up, and gives the loss without dropout, which shows that both do the same sum.
On a GPU both take their steps with TF32, as our trainer does.
"""

import argparse
import json
import logging
import random
import subprocess
import sys
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from harness import (
    FLAN,
    Contender,
    clock,
    cuda_device,
    describe_machine,
    device,
    has_bfloat16,
    in_own_process,
    lines,
    markdown_table,
    on_gpu,
    parse_arguments,
    peak_megabytes,
    random_mt5,
)

Batch = List[Tuple[str, str]]
BATCH_SIZE = 32


class Trainer:
    """Subclasses set `model` and `optimizer`, and give a batch's loss."""

    model: Any
    optimizer: Any

    def loss(self, batch: Batch) -> Any:
        raise NotImplementedError

    def loss_without_dropout(self, batch: Batch) -> float:
        import torch

        self.model.eval()
        with torch.no_grad():
            return self.loss(batch).item()

    def step(self, batch: Batch) -> float:
        import torch

        torch.backends.cuda.matmul.allow_tf32 = on_gpu()
        start = clock()
        self.model.train()
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        self.optimizer.step()
        return clock() - start

    def memory(self) -> float:
        return peak_megabytes()


class Ours(Trainer):
    def __init__(self, name: str, limits: Tuple[int, int], keys: Dict[str, Any]) -> None:
        from allennlp.common import Params
        from allennlp.data import Vocabulary
        from allennlp.models import Model

        from allennlp_t5heads import T5HeadsReader
        from allennlp_t5heads.training.optimizer import FastAdamW

        logging.disable(logging.WARNING)  # SciTLDR's texts are cut on purpose
        block = Params({"type": "t5heads", "model_name": name, "metrics": [], **keys})
        self.model = Model.from_params(block, vocab=Vocabulary.empty()).to(device())
        self.reader = T5HeadsReader(name, "", *limits)
        self.optimizer = FastAdamW(list(self.model.named_parameters()), lr=1e-4)

    def loss(self, batch: Batch) -> Any:
        from allennlp.data import allennlp_collate
        from allennlp.nn.util import move_to_device

        instances = [self.reader.text_to_instance(*pair) for pair in batch]
        for instance in instances:
            instance.index_fields(self.model.vocab)
        return self.model(**move_to_device(allennlp_collate(instances), cuda_device()))["loss"]

    def work(self, batch: Batch) -> Tuple[int, float]:
        """The real tokens, and the arithmetic that their weight products need, both ways."""
        sources, targets = zip(*batch)
        source_tokens = sum(map(len, self.reader.encode_sources(sources)))
        target_tokens = sum(map(len, self.reader.encode_targets(targets)))
        operations = 0
        for name, weight in self.model.t5.named_parameters():
            if weight.dim() == 2 and "token_embeddings" not in name:
                reads_source = ("encoder.", "enc_dec_attention.key", "enc_dec_attention.value")
                on_source = any(part in name for part in reads_source)
                operations += 6 * weight.numel() * (source_tokens if on_source else target_tokens)
        return source_tokens + target_tokens, operations


class Transformers(Trainer):
    def __init__(self, name: str, limits: Tuple[int, int], keys: Dict[str, Any]) -> None:
        import torch
        from transformers import AutoTokenizer, T5ForConditionalGeneration

        self.limits = limits
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = T5ForConditionalGeneration.from_pretrained(name).to(device())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def loss(self, batch: Batch) -> Any:
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        source, target = (
            self.tokenizer(list(texts), max_length=limit, **options).to(device())
            for texts, limit in zip(zip(*batch), self.limits)
        )
        labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)
        return self.model(**source, labels=labels, use_cache=False).loss


class Entry(NamedTuple):
    label: str
    trainer: type
    model: str
    keys: Optional[Dict[str, Any]] = None


def product_rate() -> float:
    """The best float32 operations a second that the device reaches on a large product."""
    import torch

    from allennlp_t5heads.compat.kernels import product

    torch.backends.cuda.matmul.allow_tf32 = on_gpu()
    width = 4096 if on_gpu() else 512
    rows, weight = (torch.randn(count * width, width, device=device()) for count in (2, 4))
    seconds = []
    for kernel in [product, torch.nn.functional.linear] * 20:
        start = clock()
        for _ in range(3):
            kernel(rows, weight)
        seconds.append((clock() - start) / 3)
    return 2 * rows.numel() * len(weight) / min(seconds)


def multi30k_batches(data: Path, count: int, grouped: bool) -> List[Batch]:
    sides = [lines(data / "multi30k" / f"train.{side}", 29_000) for side in ("en", "de")]
    pairs = list(zip(*sides))
    random.Random(0).shuffle(pairs)
    if grouped:
        pairs.sort(key=lambda pair: (len(pair[0].split()), len(pair[1])))
    batches = [pairs[start : start + BATCH_SIZE] for start in range(0, len(pairs), BATCH_SIZE)]
    return random.Random(0).sample(batches, count)


def scitldr_batches(data: Path, count: int, size: int) -> List[Batch]:
    papers = [json.loads(line) for line in lines(data / "scitldr" / "train.jsonl", 1992)]
    pairs = [(" ".join(paper["source"]), paper["target"][0]) for paper in papers]
    pairs = [pair for pair in pairs if len(pair[0].split()) > 170 and len(pair[1].split()) > 14]
    return [random.Random(seed).sample(pairs, size) for seed in range(count)]


def trimmed(model: str, args: argparse.Namespace) -> str:
    folder = args.work / "mt5-small-trimmed"
    if not folder.exists():
        texts = [str(args.data / "multi30k" / f"train.{side}") for side in ("en", "de")]
        verb = [sys.executable, "-m", "allennlp_t5heads", "t5heads", "trim", model, str(folder)]
        subprocess.run([*verb, "--data", *texts], check=True, stdout=sys.stderr)
    return str(folder)


def race(
    entries: List[Entry], batches: List[Batch], limits: Tuple[int, int] = (512, 512)
) -> List[Dict[str, Any]]:
    """Run these at once, taking turns at each batch."""
    contenders = [Contender(e.trainer, e.model, limits, e.keys or {}) for e in entries]
    losses = [contender.call("loss_without_dropout", batches[0]) for contender in contenders]
    seconds = [[contender.call("step", batch) for contender in contenders] for batch in batches]
    results = []
    for index, (entry, contender) in enumerate(zip(entries, contenders)):
        result = {"label": entry.label, "loss": losses[index], "memory": contender.call("memory")}
        result["seconds"] = sum(step[index] for step in seconds[1:]) / len(batches[1:])
        if entry.trainer is Ours:
            work = [contender.call("work", batch) for batch in batches[1:]]
            result["tokens"], result["operations"] = (sum(w) / len(work) for w in zip(*work))
        contender.close()
        print(result, file=sys.stderr, flush=True)
        results.append(result)
    return results


def run_workload(name: str, args: argparse.Namespace) -> List[Dict[str, Any]]:
    """The results of transformers, then ours."""
    entries = [Entry("transformers", Transformers, FLAN), Entry("t5heads", Ours, FLAN)]
    if name in ("short", "long"):  # The same number of tokens, in sentences ten times as long.
        size, limits = (40, (24, 2)) if name == "short" else (4, (240, 20))
        return race(entries, scitldr_batches(args.data, 1 + args.steps // 2, size), limits)
    batches = multi30k_batches(args.data, 1 + args.steps, grouped=name == "grouped")
    if name == "unsorted":
        entries.append(Entry("t5heads, output term", Ours, FLAN, {"disagreement": {}}))
        if has_bfloat16():
            entries.append(Entry("t5heads, bfloat16", Ours, FLAN, {"precision": "bfloat16"}))
    if name != "mt5":
        return race(entries, batches)
    model = random_mt5(args.work)
    entries = [entry._replace(model=model) for entry in entries]
    entries.append(Entry("t5heads, trimmed", Ours, trimmed(model, args)))
    # One at a time, as together they would not fit in memory.
    return [race([entry], batches[: 1 + args.steps // 2])[0] for entry in entries]


def main() -> None:
    names = ["unsorted", "grouped", "mt5", "short", "long"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds multi30k/ and scitldr/")
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="for model files")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=12, help="timed; large workloads run half")
    args = parse_arguments(parser)
    args.work.mkdir(parents=True, exist_ok=True)
    rate = in_own_process(product_rate)
    print(describe_machine("torch", "transformers"), end="; ")
    print(f"{args.threads} threads; {rate / 1e9:.0f} GFLOP/s in float32\n")

    rows = []
    for name in args.only:
        results = run_workload(name, args)
        theirs, ours = results[:2]
        for result in results:
            seconds, work = result["seconds"], {**ours, **result}
            rows.append(
                {
                    "Workload": name,
                    "System": result["label"],
                    "Step seconds": f"{seconds:.3g}",
                    "Tokens/s": f"{work['tokens'] / seconds:.0f}",
                    "× transformers": f"{theirs['seconds'] / seconds:.2f}",
                    "Peak MB": f"{result['memory']:.0f}",
                    "Memory share": f"{result['memory'] / theirs['memory']:.2f}",
                    "Of product rate": f"{work['operations'] / seconds / rate:.0%}",
                    "Loss": f"{result['loss']:.4f}",
                }
            )
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
