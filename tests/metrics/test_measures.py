import math
import multiprocessing
import random
import string
from statistics import fmean

import pytest
import sacrebleu
import torch.distributed
from rouge_score import rouge_scorer, tokenizers
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.metrics import Example, RunningMean, Scorer
from allennlp_t5heads.metrics.words import RougeTokenizer

PREDICTIONS = ["The cat sat on a mat.", "It's 3.5 km, isn’t it?", ""]
REFERENCES = [
    ["The cat sat on the old mat today.", "A cat sat on a mat."],
    ["It's about 3.5 km to the next town, isn’t it?"],
    ["Nothing was said."],
]


def scored(scorer, examples):
    for example in examples:
        scorer.add([example])
    return {k: v for k, v in scorer.get_metric(reset=True).items() if "perplexity" not in k}


def score(names, predictions=PREDICTIONS, references=REFERENCES, **settings):
    examples = [Example("", texts, text) for text, texts in zip(predictions, references)]
    return scored(Scorer(names, **settings), examples)


def test_bleu_and_chrf_are_sacrebleus_with_varying_references():
    streams = [[texts[0] for texts in REFERENCES], [REFERENCES[0][1], None, None]]
    scorer = Scorer(["bleu", "chrf"])
    assert scored(scorer, map(Example, "abc", REFERENCES, PREDICTIONS)) == {
        "bleu": sacrebleu.corpus_bleu(PREDICTIONS, streams).score,
        "chrf": sacrebleu.corpus_chrf(PREDICTIONS, streams).score,
    }
    assert scorer.signatures["bleu"].startswith("nrefs:var|case:mixed|eff:no|tok:13a|")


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
        ("“yes”", ["yes"], 0, 0),  # In Latin script only ASCII punctuation goes.
        ("A", ["A"], 100, 100),
        ("北京市", ["北京市中心"], 0, 75),  # precision 1, recall 3/5
        ("明天早上。", ["明天早上"], 100, 100),
        ("1820。", ["1820"], 100, 100),
        ("1820年", ["1820 年"], 100, 100),
        ("维生素", ["维生素 A"], 0, 600 / 7),  # "A" is no article here.
        ("नई दिल्ली।", ["दिल्ली"], 0, 200 / 3),
        ("الكتاب،", ["كتاب"], 100, 100),
        ("น้ำดี", ["ดี"], 0, 50),
    ],
)
def test_squad_scores(prediction, answers, exact_match, f1):
    expected = {"exact_match": exact_match, "f1": f1}
    assert score(["squad"], [prediction], [answers]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "prediction, answer, f1",
    [("no answer", "no answer", 100), ("no", "no answer", 0), ("no answer", "no", 0)],
)
def test_no_answer_gets_no_partial_credit(prediction, answer, f1):
    example = Example("", [answer], prediction, about={"no_answer": "no answer"})
    assert scored(Scorer(["squad"]), [example]) == {"exact_match": f1, "f1": f1}


def test_correlations_are_scipys_with_ties_and_any_spelling():
    draw = random.Random(0)
    truths = [draw.randrange(21) / 4 for _ in range(60)]
    given = [round(truth + draw.gauss(0, 2)) for truth in truths]
    texts = [f" {number:.1f}" for number in given], [[f"{truth:.3f}"] for truth in truths]
    assert score(["pearson", "spearman"], *texts) == pytest.approx(
        {"pearson": 100 * pearsonr(given, truths)[0], "spearman": 100 * spearmanr(given, truths)[0]}
    )


@pytest.mark.parametrize("junk", ["five", "", "nan", "inf", "1e999"])
def test_an_output_that_is_no_number_counts_as_the_mean(junk, caplog):
    found = score(["pearson"], ["0", "1", junk], [["0"], ["0", "2"], ["5"]])
    assert found["pearson"] == pytest.approx(100 * pearsonr([0, 1, 2], [0, 1, 5])[0])
    assert "1 of 3 outputs are not numbers" in caplog.text


def test_a_constant_output_has_no_correlation():
    found = score(["pearson", "spearman"], ["0.1"] * 3, [["1"], ["2"], ["3"]])
    assert found == {"pearson": 0, "spearman": 0}


def test_correlations_need_numbers_in_the_targets():
    numbers = [Example("", [text], text, part="sts") for text in "12"]
    text = Example("", ["n/a"], "1", part="de", about={"path": "dev.tsv", "line": 7})
    expected = pytest.approx({"pearson": 100, "sts_pearson": 100})
    assert scored(Scorer(["pearson"]), [*numbers, text]) == expected
    with pytest.raises(InputError, match="dev.tsv, line 7: `pearson` needs numbers.*n/a"):
        scored(Scorer(["pearson"]), [*numbers, text._replace(part="sts")])
    with pytest.raises(InputError, match="`spearman` needs numbers.*n/a"):
        scored(Scorer(["spearman"]), [text])


def test_valid_json_is_the_standards():
    good = [' {"a": [1, null]} ', "[]", '"text"']
    bad = ["{'a': 1}", '{"a": 1} and', '{"a": NaN}', "", "[" * 10**5]
    assert score(["valid_json"], good, [["{}"]] * 3) == {"valid_json": 100}
    assert score(["valid_json"], bad, [["{}"]] * 5) == {"valid_json": 0}


def test_named_parts_are_scored_alone_and_pooled():
    scorer = Scorer(["accuracy"])
    scorer.add(
        [
            Example("", ["a"], "a", -1, 1, "de"),
            Example("", ["x"], "b", -7, 3, "de"),
            Example("", ["y", "c"], "c", -3, 1, "fr"),
            Example("", ["d"], "d", -1, 7),
        ]
    )
    perplexities = {"perplexity": math.e, "de_perplexity": math.e**2, "fr_perplexity": math.e**3}
    assert scorer.get_metric(True) == pytest.approx(
        {"accuracy": 75, "de_accuracy": 50, "fr_accuracy": 100, **perplexities}
    )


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
    "reference, tokenizer",
    [
        ("我今天在Google北京工作了很久。", "zh"),
        ("私は今日東京で働いています。", "char"),
        ("วันนี้ฉันทำงานที่กรุงเทพ", "char"),
        ("나는 오늘 서울 에서 일 을 했다", "13a"),
        ("The city is called 北京 by those who live there.", "13a"),
    ],
)
def test_bleus_tokenizer_follows_the_script(reference, tokenizer):
    expected = sacrebleu.corpus_bleu([reference[:-2]], [[reference]], tokenize=tokenizer).score
    scorer = Scorer(["bleu"])
    assert scored(scorer, [Example("", [reference], reference[:-2])])["bleu"] == expected > 50
    assert f"|tok:{tokenizer}|" in scorer.signatures["bleu"]


def test_each_part_has_its_own_bleu_tokenizer_unless_one_is_chosen():
    examples = [
        Example("", ["我今天在北京学习"], "我今天在北京工作", part="zh"),
        Example("", ["Ich bin heute in Bonn"], "Ich bin heute in Ulm", part="de"),
    ]
    scorer = Scorer(["bleu"])
    assert scored(scorer, examples) == pytest.approx(
        {
            "zh_bleu": 100 * (6 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25,
            "de_bleu": 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25,
            "bleu": 100 * (10 / 13 * 8 / 11 * 6 / 9 * 4 / 7) ** 0.25,
        }
    )
    assert "|tok:13a+zh|" in scorer.signatures["bleu"]
    assert scored(Scorer(["bleu"], "13a"), examples)["zh_bleu"] == 0


def test_mistakes_are_refused_before_any_example(monkeypatch):
    with pytest.raises(InputError, match="meteor.*rouge"):
        Scorer(["meteor"])
    with pytest.raises(InputError, match="chinese.*zh"):
        Scorer(["bleu"], "chinese").check()
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(InputError, match=r"pip install sacrebleu\[ja\]"):
        Scorer(["bleu"], "ja-mecab").check()


def test_a_corpus_is_scored_only_on_reset_and_then_forgotten():
    scorer = Scorer(["chrf"])
    scorer.add([Example("", ["same"], "same"), Example("", [], "unscored")])
    assert scorer.get_metric(False) == {}
    assert scorer.get_metric(True) == {"perplexity": 1, "chrf": 100}
    assert scorer.get_metric(True) == {}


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
