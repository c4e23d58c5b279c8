"""`shrink`, with the clock and the shortlist that its runs use. No test waits for real time."""

import itertools
import json
import time
from types import SimpleNamespace

import pytest
import torch

from allennlp_t5heads import T5HeadsPredictor, read_checkpoint, write_archive
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.data.lessons import Lesson, read_lessons
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.linear import Linear
from allennlp_t5heads.shrinking import stages, teaching, timing
from allennlp_t5heads.surgery.thinning import Sizes
from allennlp_t5heads.training import clock
from allennlp_t5heads.training.loss import cross_entropy
from support.commands import allennlp_command, run_allennlp, start_allennlp
from support.texts import PAIRS

SOURCES = [f"{one} {other}" for (one, _), (other, _) in itertools.combinations(PAIRS[:9], 2)]
SIZES = ["--decoder-layers", 1, "--feedforward-size", 24]
SECONDS = "trainer.callbacks.1.seconds"
UNNORMALISED = {"final_sequence_scorer": {"type": "sequence-log-prob"}}


@pytest.fixture
def sources(tmp_path):
    path = tmp_path / "sources.txt"
    path.write_text("\n".join(SOURCES + SOURCES[:3]), encoding="utf-8")
    return path


@pytest.fixture
def ticks(monkeypatch):
    """The run's clock goes on by a second each time that it is read."""
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=itertools.count().__next__))


def command(model, folder, data, seconds, *flags):
    overrides = json.dumps({SECONDS: seconds, "trainer.callbacks.2.curves": False})
    return [
        "t5heads",
        "shrink",
        model,
        folder,
        "--data",
        data,
        "--minutes",
        9,
        "-o",
        overrides,
        *flags,
    ]


def succeeds(*arguments):
    result = run_allennlp(*arguments)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def test_a_killed_run_recovers_without_its_teacher(
    tiny_archive, sources, tmp_path, ticks, monkeypatch
):
    folder = tmp_path / "run"
    arguments = command(tiny_archive, folder, sources, 40, *SIZES, "--prefix", "The ")
    overrides = arguments.index("-o") + 1
    saves = {"trainer.checkpointer.save_every_num_seconds": 0.001}
    arguments[overrides] = json.dumps({**json.loads(arguments[overrides]), **saves})
    with start_allennlp(*arguments) as process:
        try:
            while not any(folder.glob("model_state_*.th")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
        finally:
            process.kill()
    assert not (folder / "model.tar.gz").exists()
    assert (
        "began with 9.0 as its minutes"
        in run_allennlp(*arguments, "--recover", "--minutes", 8).stderr
    )

    monkeypatch.setattr(teaching, "lessons_for", None)
    result = succeeds(*arguments, "--recover")
    assert "Recovering from" in (folder / "out.log").read_text(encoding="utf-8")
    for words in (
        "parameters, millions",
        "in batches",
        "one at a time",
        "95% interval",
        "same answer",
    ):
        assert words in result.stdout
    assert "against the first model's own answers" in result.stdout

    old, new = read_checkpoint(tiny_archive), read_checkpoint(folder / "model.tar.gz")
    start = read_checkpoint(folder / "teaching" / "resized.tar.gz")
    assert Sizes.of(new.geometry) == (2, 1, 24)
    assert new.task == old.with_prefix("The ").task
    same = {name for name in new.weights if new.weights[name].equal(start.weights[name])}
    assert same == {"token_embeddings.weight", "lm_head.weight"}

    taught = list(read_lessons(folder / "teaching" / "train.lessons"))
    lines = (folder / "teaching" / "held_out.jsonl").read_text().splitlines()
    assert len(taught) == 30
    assert not {json.loads(line)["whole source"] for line in lines} & {t.source for t in taught}
    teacher = T5HeadsPredictor.load(tiny_archive, prefix="The ")
    answers = teacher.search([lesson.source for lesson in taught], beam_size=1)
    assert [lesson.target_ids for lesson in taught] == [best.tokens for (best,) in answers]


def test_an_interrupted_teacher_goes_on_where_it_was(tiny_archive, sources, tmp_path, monkeypatch):
    asked, ask = [], teaching.lessons_for

    def failing_once(teacher, pairs, precision):
        asked.append(len(pairs))
        if len(asked) == 3:
            raise InputError("Interrupted.")
        return ask(teacher, pairs, precision)

    monkeypatch.setattr(teaching, "lessons_for", failing_once)
    monkeypatch.setitem(stages._COUNTS, "between saves", (0, 20, 20))
    monkeypatch.setattr(stages, "train_run", lambda *args, **flags: exit(0))
    arguments = command(tiny_archive, tmp_path / "run", sources, 1, *SIZES)
    assert "only 36 different source(s)" in run_allennlp(*arguments).stderr
    answers, lessons = (tmp_path / "run/teaching" / f"{n}.lessons" for n in ("answers", "train"))
    answers.write_bytes(answers.read_bytes() + b"[[5, 1")
    sources.write_text("\n".join([*SOURCES, "A new one."]), encoding="utf-8")
    assert "The data has changed" in run_allennlp(*arguments, "--recover").stderr
    sources.write_text("\n".join(SOURCES + SOURCES[:3]), encoding="utf-8")
    succeeds(*arguments, "--recover")
    assert asked == [3, 20, 10, 10]
    assert len({lesson.source for lesson in read_lessons(lessons)}) == 30


def test_labels_are_taught_from_the_data_by_the_clock(tiny_archive, tmp_path, ticks, monkeypatch):
    task = {"source_template": "Is {text} small?", "target_labels": {"0": "The cat", "1": "house"}}
    old = read_checkpoint(tiny_archive)
    old = old.replace(task=old.task.updated(task))
    write_archive(old, tmp_path / "old.tar.gz")
    rows = [{"text": text, "kind": int("house" in text)} for text in SOURCES]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    measure = timing.SizeTimer.speedup
    by_layers = lambda timer, sizes: measure(timer, sizes) and 4 / sum(sizes[:2])  # noqa: E731
    monkeypatch.setattr(timing.SizeTimer, "speedup", by_layers)
    rates, step = [], torch.optim.AdamW.step

    def noting_step(self):
        rates.append(self.param_groups[0]["lr"])
        return step(self)

    monkeypatch.setattr("allennlp_t5heads.training.optimizer.FastAdamW.step", noting_step)
    flags = ["--speedup", 1.3, "--json", "--reader", '{"target_field": "kind"}']
    folder = tmp_path / "run"
    result = succeeds(
        *command(tmp_path / "old.tar.gz", folder, tmp_path / "rows.jsonl", 30, *flags)
    )
    report = json.loads(result.stdout)
    assert [report[name] for name in Sizes._fields] == [2, 1, 24]
    assert not report["targets_are_outputs"]
    assert read_checkpoint(folder / "model.tar.gz").task == old.task
    for lesson in read_lessons(folder / "teaching" / "train.lessons"):
        assert lesson.target == ("house" if "house" in lesson.source else "The cat")

    state = load_tensors(folder / "training_state_e4_b0.th")["callbacks"][1]
    assert sum(state["steps"]) == len(rates) and report["passes"] > 1
    assert rates[0] < rates[1] and rates[1:] == sorted(rates[1:], reverse=True)
    assert rates[-1] == pytest.approx(state["peaks"][0] * (1 - 29 / 30) / 0.96)
    assert json.loads((folder / "metrics.json").read_text())["best_epoch"] == 3


def test_parts_keep_their_tasks_and_train_finishes_the_run(
    tiny_archive, sources, tmp_path, ticks, monkeypatch
):
    old = read_checkpoint(tiny_archive)
    parts = {"cat": {"source_prefix": "cat "}, "dog": {"source_prefix": "dog "}}
    old = old.replace(task=old.task.updated({"parts": parts}))
    write_archive(old, tmp_path / "old.tar.gz")
    folder, data = tmp_path / "run", json.dumps(dict.fromkeys(parts, str(sources)))
    arguments = command(tmp_path / "old.tar.gz", folder, data, 8, *SIZES, "--json")
    with monkeypatch.context() as patch:
        patch.setattr(stages, "train_run", lambda *args, **flags: exit(0))
        succeeds(*arguments)
    succeeds("train", folder / "config.json", "-s", folder, "--recover")
    report = json.loads(succeeds(*arguments, "--recover").stdout)
    assert {"cat_bleu", "dog_bleu"} <= set(report["scores"]) and report["passes"] > 0
    assert read_checkpoint(folder / "model.tar.gz").task == old.task
    for lesson in read_lessons(folder / "teaching" / "train.lessons"):
        assert [lesson.source_ids] == old.tokenizer.encode([f"{lesson.part} {lesson.source}"])


def test_a_trimmed_student_learns_the_same_tokens_under_new_numbers(
    tiny_archive, sources, tmp_path, ticks
):
    folder = tmp_path / "run"
    result = succeeds(*command(tiny_archive, folder, sources, 8, *SIZES, "--trim", "--json"))
    old, new = read_checkpoint(tiny_archive), read_checkpoint(folder / "model.tar.gz")
    before, after = json.loads(result.stdout)["vocab_sizes"]
    assert old.geometry.vocab_size == before > after == len(new.tokenizer)
    answers, checks, taught = (
        list(read_lessons(folder / "teaching" / f"{name}.lessons"))
        for name in ("answers", "validation", "train")
    )
    assert answers != checks + taught
    for answer, lesson in zip(answers, checks + taught):
        assert [lesson.source_ids] == new.tokenizer.encode([lesson.source])
        assert new.tokenizer.pieces(lesson.target_ids) == old.tokenizer.pieces(answer.target_ids)
    # The original reads with its own tokenizer, or it would not agree with its own answers.
    assert json.loads(result.stdout)["scores"]["chrf"]["first"] == pytest.approx(100)


@pytest.mark.parametrize("alone, is_trimmed", [(1, True), (2, False)])
def test_a_vocabulary_is_trimmed_unasked_only_if_new_tokens_are_rare(alone, is_trimmed):
    lessons = [Lesson([5], [6 + max(alone - number, 0)], "", "") for number in range(20)]
    assert teaching.show_every_token(lessons) == is_trimmed


@pytest.mark.parametrize("speedup, is_trimmed", [(2, False), (3, True), (4, None)])
def test_a_speed_that_only_trimming_reaches(
    speedup, is_trimmed, tiny_archive, sources, tmp_path, monkeypatch
):
    whole = read_checkpoint(tiny_archive).geometry.vocab_size
    by_tokens = lambda timer, sizes: 2 + (timer._start.geometry.vocab_size < whole)  # noqa: E731
    monkeypatch.setattr(timing.SizeTimer, "speedup", by_tokens)
    monkeypatch.setattr(teaching, "show_every_token", lambda lessons: False)
    monkeypatch.setattr(stages, "train_run", lambda *args, **flags: exit(0))
    earlier = tmp_path / "run" / "model.tar.gz"
    earlier.parent.mkdir()
    earlier.touch()
    flags = "--speedup", speedup, "--force"
    result = run_allennlp(*command(tiny_archive, tmp_path / "run", sources, 1, *flags))
    assert earlier.exists() == (is_trimmed is None)
    if is_trimmed is None:
        assert result.returncode and "only 3.0 times as fast" in result.stderr
    else:
        student = read_checkpoint(tmp_path / "run/teaching/resized.tar.gz")
        assert (student.geometry.vocab_size < whole) == is_trimmed


def test_a_teacher_short_of_time_answers_in_int8(tiny_archive, sources, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "texts_a_second", lambda *_, **__: {"batch": [0.1], "one": [1e3]})
    monkeypatch.setattr(stages, "train_run", lambda *args, **flags: exit(0))
    precisions, scheduler = [], teaching.Scheduler
    noting = lambda *args: precisions.append(args[2]) or scheduler(*args)  # noqa: E731
    monkeypatch.setattr(teaching, "Scheduler", noting)
    succeeds(*command(tiny_archive, tmp_path / "run", sources, 1, *SIZES))
    assert precisions == ["float32", "int8", "int8"]  # Validation has the exact answers.


def test_a_wrong_override_is_mended_without_asking_again(
    tiny_archive, sources, tmp_path, ticks, monkeypatch
):
    arguments = command(tiny_archive, tmp_path / "run", sources, 8, *SIZES)
    assert "grad_nrom" in run_allennlp(*arguments, "-o", '{"trainer.grad_nrom": 2}').stderr
    monkeypatch.setattr(teaching, "lessons_for", None)
    succeeds(*arguments, "--recover")
    succeeds(*arguments, "--recover")
    late = run_allennlp(*arguments, "-o", '{"trainer.grad_norm": 2}', "--recover")
    assert "began with" in late.stderr


def test_a_sampling_model_with_ruled_rows_agrees_with_itself(tiny_archive, tmp_path, ticks):
    old = read_checkpoint(tiny_archive)
    block = {"beam_size": 1, "temperature": 2.0, "n_best": 2, "max_steps": 8}
    old = old.replace(config={**old.config, "model": {**old.config["model"], "beam_search": block}})
    write_archive(old, tmp_path / "old.tar.gz")
    rows = [json.dumps({"source": text, "target_prefix": "Wasser"}) for text in SOURCES]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    files = tmp_path / "old.tar.gz", tmp_path / "run", tmp_path / "rows.jsonl"
    report = json.loads(succeeds(*command(*files, 8, *SIZES, "--json")).stdout)
    assert report["scores"]["chrf"]["first"] == pytest.approx(100)
    assert T5HeadsPredictor.load(tmp_path / "run/model.tar.gz").model.options.temperature == 2


@pytest.mark.parametrize(
    "block, beam_size, expected",
    [
        ({"type": "t5"}, None, {"beam_size": 3, "max_steps": 50, "min_steps": 0, **UNNORMALISED}),
        ({"beam_search": {"top_k": 5, "max_steps": 9}}, 2, {"beam_size": 2, "max_steps": 9}),
    ],
)
def test_the_student_has_the_originals_search(block, beam_size, expected):
    teacher = SimpleNamespace(model=SimpleNamespace(options=SearchOptions(3, 50)))
    student = SimpleNamespace(config={"model": block})
    assert teaching.search_block(student, teacher, beam_size) == expected


def test_a_source_that_comes_again_keeps_all_of_its_targets(tiny_archive, tmp_path):
    rows = [{"source": text, "target": target} for text in SOURCES for target in ("", "a", "b")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    reader = T5HeadsPredictor.load(tiny_archive).reader
    pairs = sum(teaching.read_sources(reader, str(tmp_path / "rows.jsonl")), [])
    assert [sorted(pair.references) for pair in pairs] == [["a", "b"]] * len(SOURCES)


def test_several_processes(tiny_archive, sources, tmp_path):
    arguments = command(tiny_archive, tmp_path / "run", sources, 0.1, *SIZES, "--json")
    result = allennlp_command(*arguments, "--devices", -1, -1)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout)["passes"] > 0
    assert (tmp_path / "run" / "random_state_w1_e4_b0.th").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "Give either --speedup, or sizes"),
        (["--speedup", 2, *SIZES], "Give either --speedup, or sizes"),
        (["--speedup", 1], "must be above 1"),
        (["--encoder-layers", 5], "the model has 2"),
        (SIZES, "Too little data to teach with: 16 different"),
        ([*SIZES, "--recover"], "holds no run of `shrink`"),
        (["--head-size", 5000], "can have a size of at most"),
        ([*SIZES, "-o", '{"trainr.grad_norm": 2}'], "a key that the run's config lacks"),
        ([*SIZES, "-o", '{"trainer.no_grad": "encoder"}'], "must be a list"),
        (["--decoder-layers", 1, "--no-refit"], "--no-refit is about neurons"),
        ([*SIZES, "--devices", -1, "--cuda-device", 0], "both say where to train"),
    ],
)
def test_refusals_write_nothing(flags, message, tiny_archive, pairs_file, tmp_path):
    result = run_allennlp(*command(tiny_archive, tmp_path / "run", pairs_file, 1, *flags))
    assert result.returncode != 0 and message in result.stderr
    assert not (tmp_path / "run").exists()


def test_overrides_are_tried_without_reading_the_weights(
    tiny_archive, pairs_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(teaching, "_scale", torch.Tensor.item)  # fails on any real weight
    arguments = command(tiny_archive, tmp_path / "run", pairs_file, 1, *SIZES)
    rate = '{"trainer.optimizer.parameter_groups.3.1.lr": 0.1}'
    assert "Too little data" in run_allennlp(*arguments, "-o", rate).stderr  # the next refusal


def test_a_used_folder_is_refused_before_the_teacher_is_asked(tiny_archive, sources, monkeypatch):
    monkeypatch.setattr(teaching, "lessons_for", None)
    result = run_allennlp(*command(tiny_archive, sources.parent, sources, 1, *SIZES))
    assert "is not empty" in result.stderr and sources.exists()


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_until_it_has_begun_the_folder_is_not_its_own(
    tiny_archive, sources, tmp_path, monkeypatch, flags
):
    def interrupted(*arguments):
        (tmp_path / "run/notes.txt").write_text("mine")
        return original(*arguments) if not flags else stop()

    def stop(*arguments):
        raise KeyboardInterrupt

    original = stages.Shrinking._plan
    monkeypatch.setattr(stages.Shrinking, "_plan", interrupted)
    monkeypatch.setattr(stages.Shrinking, "_ask", stop)
    result = run_allennlp(*command(tiny_archive, tmp_path / "run", sources, 1, *SIZES, *flags))
    assert result.returncode == 130 and (tmp_path / "run/notes.txt").exists()
    assert ("To go on" in result.stderr) == (not flags)


def test_force_spares_the_data(tiny_archive, sources):
    result = run_allennlp(*command(tiny_archive, sources.parent, sources, 1, *SIZES, "--force"))
    assert result.returncode != 0 and sources.exists()


def test_the_ladder_takes_the_encoder_sooner_for_labels():
    texts, labels = (timing.ladder(Sizes(6, 6, 2048), flag) for flag in (False, True))
    assert (6, 2, 1024) in texts and (3, 1, 1024) in labels
    assert texts[-1] == labels[-1] == (1, 1, 512)


@pytest.mark.parametrize(
    "passes, validation_loss, remedy", [(0.6, 2, "minutes"), (5, 2, "sources"), (5, 1.1, "size")]
)
def test_the_remedy(passes, validation_loss, remedy):
    assert stages.best_remedy(passes, 1.0, validation_loss) == remedy


def test_a_shortlist_leaves_other_tokens_out_of_the_loss():
    torch.manual_seed(0)
    layer, hidden = Linear(4, 20, bias=False), torch.randn(3, 4, requires_grad=True)
    loss, _ = cross_entropy(hidden, layer, torch.tensor([9, 2, 9]), shortlist=torch.tensor([5, 2]))
    logits = layer(hidden)[:, [2, 5, 9]]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([2, 0, 2]), reduction="sum")
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, hidden) for each in (loss, expected)))
