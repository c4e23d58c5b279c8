import logging
import multiprocessing
import random
import string
from statistics import fmean

import pytest
import sacrebleu
import torch.distributed
from rouge_score import rouge_scorer, tokenizers
from sklearn.metrics import accuracy_score, f1_score

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.metrics import RougeTokenizer, RunningMean, TextMetrics

PREDICTIONS = ["The cat sat on a mat.", "It's 3.5 km, isn’t it?", ""]
REFERENCES = [
    ["The cat sat on the old mat today.", "A cat sat on a mat."],
    ["It's about 3.5 km to the next town, isn’t it?"],
    ["Nothing was said."],
]


def score(names, predictions=PREDICTIONS, references=REFERENCES, **kwargs):
    metrics = TextMetrics(names, **kwargs)
    for prediction, texts in zip(predictions, references):
        metrics([prediction], [texts])
    return metrics.get_metric(reset=True)


@pytest.mark.classic
def test_bleu_and_chrf_are_sacrebleus_with_varying_references(caplog):
    caplog.set_level(logging.INFO, "allennlp_t5heads.metrics")
    streams = [[texts[0] for texts in REFERENCES], [REFERENCES[0][1], None, None]]
    assert score(["bleu", "chrf"]) == {
        "bleu": sacrebleu.corpus_bleu(PREDICTIONS, streams).score,
        "chrf": sacrebleu.corpus_chrf(PREDICTIONS, streams).score,
    }
    assert "BLEU|nrefs:var|case:mixed|eff:no|tok:13a" in caplog.text
    assert "chrF2|nrefs:var" in caplog.text


@pytest.mark.parametrize("stemming", [False, True])
def test_rouge_is_rouge_scores_on_english_and_takes_the_best_reference(stemming):
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], stemming)
    expected = {
        name: 100
        * fmean(
            max(scorer.score(text, prediction)[name].fmeasure for text in texts)
            for prediction, texts in zip(PREDICTIONS, REFERENCES)
        )
        for name in scorer.rouge_types
    }
    assert score(["rouge"], rouge_stemming=stemming) == pytest.approx(expected)


@pytest.mark.parametrize("between", [" ", "\n"])
def test_rouge_lsum_compares_sentences_and_stemming_joins_word_forms(between):
    prediction, reference = ["Dogs barked.", "Cats sleep."], ["Cat sleeps.", "Dog barking."]
    texts = [between.join(prediction)], [[between.join(reference)]]
    stemmed = score(["rouge"], *texts, rouge_stemming=True)
    assert (stemmed["rougeL"], stemmed["rougeLsum"]) == (50, 100)
    assert score(["rouge"], *texts)["rougeLsum"] == 0


def test_accuracy_and_macro_f1_are_scikit_learns():
    draw = random.Random(0)
    predictions, truths = draw.choices("abcx", k=200), draw.choices("abcd", [9, 3, 1, 1], k=200)
    assert score(["accuracy", "macro_f1"], predictions, [[t] for t in truths]) == pytest.approx(
        {
            "accuracy": 100 * accuracy_score(truths, predictions),
            "macro_f1": 100 * f1_score(truths, predictions, average="macro"),
        }
    )


@pytest.mark.parametrize(
    "prediction, answers, exact_match, f1",
    [
        ("The  Eiffel-Tower!", ["Paris", "eiffeltower"], 100, 100),
        ("red red house", ["a red barn", "blue"], 0, 40),  # precision 1/3, recall 1/2
        ("theatre", ["atre"], 0, 0),
        ("“yes”", ["yes"], 0, 0),  # only ASCII punctuation goes
        ("the", ["a"], 100, 0),  # version 1.1 gives two empty answers no F1
    ],
)
def test_squad_scores(prediction, answers, exact_match, f1):
    assert score(["squad"], [prediction], [answers]) == {"exact_match": exact_match, "f1": f1}


def test_named_parts_are_scored_alone_and_pooled():
    metrics = TextMetrics(["accuracy"])
    metrics(["a", "b", "c", "d"], [["a"], ["x"], ["y", "c"], ["d"]], ["de", "de", "fr", None])
    assert metrics.get_metric(True) == {"accuracy": 75, "de_accuracy": 50, "fr_accuracy": 100}


def test_rouge_tokens_are_the_packages_without_foreign_letters():
    text = "".join(random.Random(0).choices(string.printable + "“”’–…²½€❤\ufe0f", k=5000))
    assert RougeTokenizer().tokenize(text) == tokenizers.DefaultTokenizer().tokenize(text)


@pytest.mark.parametrize(
    "text, tokens",
    [
        ("Größe, Cafe\u0301!", ["größe", "café"]),
        ("Привет, мир", ["привет", "мир"]),
        ("नमस्ते दुनिया।", ["नमस्ते", "दुनिया"]),
        ("مرحبا، بك", ["مرحبا", "بك"]),
        ("用T5翻译。", ["用", "t5", "翻", "译"]),
        ("猫がいる", ["猫", "が", "い", "る"]),
        ("น้ำดี", ["น้", "ำ", "ดี"]),
        ("한국어 문장", ["한국어", "문장"]),
    ],
)
def test_rouge_tokens_in_other_scripts(text, tokens):
    assert RougeTokenizer().tokenize(text) == tokens


def test_rouge_on_chinese():
    # Three of four characters, and one of three bigrams, are shared.
    expected = {"rouge1": 75, "rouge2": 100 / 3, "rougeL": 75, "rougeLsum": 75}
    assert score(["rouge"], ["我爱北京"], [["我在北京"]]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "reference, hint",
    [("我在北京。", '"zh"'), ("私は東京にいます。", '"ja-mecab"'), ("น้ำดี", '"char"')],
)
def test_13a_on_unspaced_references_gets_a_hint(caplog, reference, hint):
    score(["bleu"], ["a"], [[reference]])
    assert f"`bleu_tokenizer` to {hint}" in caplog.text


def test_the_chosen_tokenizer_is_used_without_a_hint(caplog):
    predictions, references = ["我今天在北京工作"], ["我今天在北京学习"]
    expected = sacrebleu.corpus_bleu(predictions, [references], tokenize="zh").score
    assert score(["bleu"], predictions, [references], bleu_tokenizer="zh")["bleu"] == expected > 50
    assert "bleu_tokenizer" not in caplog.text


def test_mistakes_are_refused_on_construction(monkeypatch):
    with pytest.raises(InputError, match="meteor.*rouge"):
        TextMetrics(["meteor"])
    with pytest.raises(InputError, match="chinese.*zh"):
        TextMetrics(["bleu"], "chinese")
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(InputError, match=r"pip install sacrebleu\[ja\]"):
        TextMetrics(["bleu"], "ja-mecab")


def test_a_corpus_is_scored_only_on_reset_and_then_forgotten():
    metrics = TextMetrics(["chrf"])
    metrics(["same", "unscored"], [["same"], []])
    assert metrics.get_metric(False) == {}
    assert metrics.get_metric(True) == {"chrf": 100}
    assert metrics.get_metric(True) == {}


def test_a_running_mean_weighs_by_count():
    mean = RunningMean()
    mean.add(torch.tensor(9.0), 1)
    mean.add(3.0, 3)
    assert [mean.get(False), mean.get(True), mean.get(True)] == [3, 3, None]


def score_on_rank(rank, meeting_file, results):
    torch.distributed.init_process_group("gloo", f"file://{meeting_file}", world_size=3, rank=rank)
    share = slice(2 * rank, 2 * rank + 2)  # the last rank has nothing
    mean = RunningMean()
    mean.add(*[(9, 1), (3, 3), (0, 0)][rank])
    scores = score(["bleu", "chrf", "rouge"], PREDICTIONS[share], REFERENCES[share])
    results.put((scores, mean.get(reset=True)))


def test_every_rank_gets_the_scores_of_the_whole_corpus(tmp_path):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [
        context.Process(target=score_on_rank, args=(rank, tmp_path / "meet", results), daemon=True)
        for rank in range(3)
    ]
    for process in ranks:
        process.start()
    expected = (score(["bleu", "chrf", "rouge"]), 3)
    assert [results.get(timeout=60) for _ in ranks] == [expected] * 3
    for process in ranks:
        process.join()
