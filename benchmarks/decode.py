"""Time decoding by us, transformers and CTranslate2, with memory and quality beside it.

Each runs in its own process, and they take turns. All get the same texts, sorted by length, the
same threads, batch limit and rounds. A time is the best round, from text to text, after warm-up.
"""

import argparse
import json
import logging
import os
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
    in_own_process,
    lines,
    markdown_table,
    news_sample,
    on_gpu,
    parse_arguments,
    peak_megabytes,
    random_mt5,
)
from limits import Calls, machine_rates

MAX_SOURCE_TOKENS = 512
HELD_TO_AVX2 = {
    "ALLENNLP_T5HEADS_KERNELS": "avx2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


class Workload(NamedTuple):
    model: str
    sources: List[str]
    references: Optional[List[List[str]]]
    beam_size: int = 1
    batch_size: int = 32
    max_steps: int = 128
    min_steps: int = 0
    variables: Dict[str, str] = {}


class System:
    def __init__(self, workload: Workload, precision: str, work: Path) -> None:
        self.workload = workload
        os.environ.update(workload.variables)
        self.import_libraries()
        self.after_imports = peak_megabytes()
        self.load(precision, work)

    def import_libraries(self) -> None:
        raise NotImplementedError

    def load(self, precision: str, work: Path) -> None:
        raise NotImplementedError

    def generate(self, texts: List[str]) -> List[str]:
        raise NotImplementedError

    def timed(self, count: Optional[int]) -> Tuple[float, List[str]]:
        start = clock()
        outputs = self.generate(self.workload.sources[:count])
        return clock() - start, outputs

    def memory(self) -> Tuple[float, float]:
        return peak_megabytes(), peak_megabytes() - self.after_imports


class Ours(System):
    def import_libraries(self) -> None:
        from allennlp_t5heads import T5HeadsPredictor

        logging.disable(logging.WARNING)  # of outputs that reach the limit
        self.predictor_class = T5HeadsPredictor

    def load(self, precision: str, work: Path) -> None:
        self.predictor = self.predictor_class.load(
            self.workload.model,
            precision,
            cuda_device=cuda_device(),
            source_max_tokens=MAX_SOURCE_TOKENS,
            split="none",
        )
        self.calls = Calls(self.predictor)

    def generate(self, texts: List[str]) -> List[str]:
        job, self.calls.sources, self.calls.steps = self.workload, [], []
        limits = job.beam_size, job.max_steps, job.batch_size
        texts = self.predictor.generate(texts, *limits, min_steps=job.min_steps)
        return [text.replace("\ufffd", "") for text in texts]  # The others hide the unknown token.

    def least_seconds(self, *rates: float) -> float:
        return self.calls.least_seconds(*rates)


class Peer(System):
    def import_libraries(self) -> None:
        from transformers import AutoTokenizer, T5ForConditionalGeneration

        self.tokenizer_class, self.model_class = AutoTokenizer, T5ForConditionalGeneration

    def load(self, precision: str, work: Path) -> None:
        self.tokenizer = self.tokenizer_class.from_pretrained(self.workload.model)

    def run_batch(self, sources: List[List[int]]) -> List[List[int]]:
        raise NotImplementedError

    def generate(self, texts: List[str]) -> List[str]:
        ids = self.tokenizer(texts, truncation=True, max_length=MAX_SOURCE_TOKENS).input_ids
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
        outputs: Dict[int, List[int]] = {}
        for start in range(0, len(order), self.workload.batch_size):
            rows = order[start : start + self.workload.batch_size]
            outputs.update(zip(rows, self.run_batch([ids[row] for row in rows])))
        in_order = [outputs[row] for row in range(len(ids))]
        return self.tokenizer.batch_decode(in_order, skip_special_tokens=True)


class Transformers(Peer):
    def load(self, precision: str, work: Path) -> None:
        super().load(precision, work)
        self.model = self.model_class.from_pretrained(self.workload.model, dtype=precision)
        self.model.to(device())

    def run_batch(self, sources: List[List[int]]) -> List[List[int]]:
        return self.model.generate(
            **self.tokenizer.pad({"input_ids": sources}, return_tensors="pt").to(device()),
            num_beams=self.workload.beam_size,
            max_new_tokens=self.workload.max_steps,
            min_new_tokens=self.workload.min_steps or None,
        ).tolist()


class CTranslate2(Peer):
    def import_libraries(self) -> None:
        import ctranslate2
        from transformers import AutoTokenizer

        self.tokenizer_class, self.translator_class = AutoTokenizer, ctranslate2.Translator

    def load(self, precision: str, work: Path) -> None:
        super().load(precision, work)
        folder = _converted_folder(self.workload.model, work)
        threads = int(os.environ["OMP_NUM_THREADS"])
        place = {"device": "cuda", "device_index": cuda_device()} if on_gpu() else {}
        self.model = self.translator_class(
            str(folder), compute_type=precision, intra_threads=threads, **place
        )

    def run_batch(self, sources: List[List[int]]) -> List[List[int]]:
        results = self.model.translate_batch(
            [self.tokenizer.convert_ids_to_tokens(ids) for ids in sources],
            beam_size=self.workload.beam_size,
            max_decoding_length=self.workload.max_steps,
            min_decoding_length=self.workload.min_steps,
        )
        return [self.tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]


def _converted_folder(model: str, work: Path) -> Path:
    return work / f"{Path(model).name}-ctranslate2"


def _convert(model: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model).convert(str(folder))


def build_workload(name: str, data: Path, work: Path) -> Workload:
    if name == "long":
        papers = [json.loads(line) for line in lines(data / "scitldr" / "dev.jsonl", 64)]
        sources = ["summarize: " + " ".join(paper["source"]) for paper in papers]
        targets = [paper["target"] for paper in papers]
        return Workload(FLAN, sources, targets, max_steps=64)
    english, german = (news_sample(data, side) for side in ("en", "de"))
    if name == "mt5":
        return Workload(random_mt5(work), english[:64], None, max_steps=32, min_steps=32)
    sources = ["translate English to German: " + line for line in english]
    references = [[line] for line in german]
    if name.startswith("single"):
        model = FLAN if name == "single" else "google-t5/t5-small"
        return Workload(model, sources[:16], references[:16], batch_size=1)
    if name == "base":
        return Workload("google/flan-t5-base", sources[:48], references[:48], max_steps=96)
    if name == "avx2":
        return Workload(FLAN, sources, references, variables=HELD_TO_AVX2)
    return Workload(FLAN, sources, references, beam_size=4 if name == "beam" else 1)


def measure(
    name: str, args: argparse.Namespace, rates: Tuple[float, float]
) -> List[Dict[str, Any]]:
    workload = build_workload(name, args.data, args.work)
    converted = _converted_folder(workload.model, args.work)
    if "CTranslate2" in args.peers and not converted.exists():
        in_own_process(_convert, workload.model, converted)
    entries = []
    for precision in args.precisions:
        # On a CPU, neither peer has a bfloat16 that is of use.
        has_peers = on_gpu() or precision != "bfloat16"
        if "transformers" in args.peers and name in args.transformers and precision != "int8":
            entries += [("transformers", Transformers, precision)] * has_peers
        if "CTranslate2" in args.peers:
            entries += [("CTranslate2", CTranslate2, precision)] * has_peers
        entries.append(("t5heads", Ours, precision))
    contenders = {
        (label, precision): Contender(system, workload, precision, args.work)
        for label, system, precision in entries
    }
    for contender in contenders.values():
        for _ in range(2):
            contender.call("timed", 1)
    times: Dict[Tuple[str, str], List[float]] = {key: [] for key in contenders}
    texts = {}
    for _ in range(args.rounds):
        for key, contender in contenders.items():
            seconds, texts[key] = contender.call("timed", None)
            times[key].append(seconds)
            print(name, *key, f"{seconds:.1f} s", file=sys.stderr, flush=True)

    rows = []
    for (label, precision), contender in contenders.items():
        peak, added = contender.call("memory")
        least = (
            contender.call("least_seconds", *rates) if label == "t5heads" and not on_gpu() else None
        )
        contender.close()
        best, outputs = min(times[label, precision]), texts[label, precision]
        # float32 is compared with the first system's, and the others with the same system's.
        standard = texts.get((entries[0][0] if precision == "float32" else label, "float32"), [])
        rival = times.get(("CTranslate2", precision))
        rows.append(
            {
                "Workload": name,
                "System": f"{label} {precision}",
                "Seconds": f"{best:.2f}",
                "× CTranslate2": f"{min(rival) / best:.2f}" if rival else "",
                "Of the limit": f"{least / best:.0%}" if least else "",
                "Peak MB": f"{peak:.0f}",
                "Above imports": f"{added:.0f}",
                "chrF": _chrf(outputs, workload.references),
                "Same text": f"{sum(map(str.__eq__, outputs, standard))}/{len(outputs)}",
            }
        )
    return rows


def _chrf(outputs: List[str], references: Optional[List[List[str]]]) -> str:
    from itertools import zip_longest

    from sacrebleu import corpus_chrf

    return (
        f"{corpus_chrf(outputs, list(zip_longest(*references))).score:.2f}" if references else "–"
    )


def main() -> None:
    names = ["greedy", "beam", "single", "long", "mt5", "base", "single-t5", "avx2"]
    peers, precisions = ["transformers", "CTranslate2"], ["float32", "bfloat16", "int8"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wmt/ and scitldr/")
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="for model files")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--transformers",
        nargs="*",
        choices=names,
        default=names[:2],
        help="the workloads that it runs too",
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--precisions", nargs="+", choices=precisions)
    args = parse_arguments(parser)
    args.precisions = args.precisions or precisions[: 2 if on_gpu() else 3]  # int8 is the engine's
    args.work.mkdir(parents=True, exist_ok=True)
    rates = in_own_process(machine_rates)
    print(describe_machine("torch", *map(str.lower, args.peers)), f"; {args.threads} threads")
    print(f"Limits: {2 * rates[0] / 1e9:.0f} GFLOP/s, and {rates[1] / 1e9:.0f} GB/s\n")
    print(markdown_table([row for name in args.only for row in measure(name, args, rates)]))


if __name__ == "__main__":
    main()
