"""Time what scores, sampling, bans, choices and grammars add to plain greedy search.

Every output has about the same length, so that a job is not quick for writing less.
"""

import argparse
import logging
from pathlib import Path
from typing import Any, Callable, Dict

import torch
from harness import (
    FLAN,
    clock,
    cuda_device,
    describe_machine,
    markdown_table,
    news_sample,
    parse_arguments,
)

from allennlp_t5heads import T5HeadsPredictor

STEPS = 32
BANNED = ["und", "der", "die", "Regierung", "in der Stadt"]
# Neither can be complete within STEPS. An array needs no braces, which Flan-T5 lacks.
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 200}, "minItems": STEPS}
PATTERN = rf"(\w+[,.]? ){{{STEPS}}}"


def jobs(data: Path) -> Dict[str, Callable[[], Any]]:
    predictor = T5HeadsPredictor.load(FLAN, None, cuda_device(), "translate English to German: ")
    texts, tokenizer = news_sample(data, "en")[:64], predictor.model.tokenizer
    german = tokenizer.encode(news_sample(data, "de"))
    choices = tokenizer.decode([ids[: STEPS - 1] for ids in german if len(ids) >= STEPS])[:4]
    fixed = {"beam_size": 1, "min_steps": STEPS, "max_steps": STEPS}
    return {
        "generate": lambda: predictor.generate(texts, **fixed),
        "with scores": lambda: predictor.search(texts, **fixed),
        "banned": lambda: predictor.generate(texts, banned=BANNED, **fixed),
        "no_repeat_ngram_size": lambda: predictor.generate(texts, no_repeat_ngram_size=3, **fixed),
        "4 choices": lambda: predictor.generate(texts, beam_size=1, choices=choices),
        "json_schema": lambda: predictor.generate(texts, json_schema=SCHEMA, **fixed),
        "regex": lambda: predictor.generate(texts, regex=PATTERN, **fixed),
        "temperature": lambda: predictor.generate(texts, temperature=1.0, seed=1, **fixed),
        "top_k": lambda: predictor.generate(texts, top_k=50, seed=1, **fixed),
        "top_p": lambda: predictor.generate(texts, top_p=0.9, seed=1, **fixed),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wmt/")
    parser.add_argument("--rounds", type=int, default=3)
    args = parse_arguments(parser)
    torch.set_num_threads(args.threads)
    logging.disable(logging.WARNING)  # of outputs that reach the limit
    runs = jobs(args.data)
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(args.rounds):
        for name, run in runs.items():
            start = clock()
            run()
            best[name] = min(best[name], clock() - start)
    print(describe_machine("torch"), f"; {args.threads} threads\n")
    rows = [
        {"Job": name, "Seconds": f"{seconds:.2f}", "Time": f"{seconds / best['generate']:.2f}×"}
        for name, seconds in best.items()
    ]
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
