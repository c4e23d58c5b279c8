"""Programs, configs and command lines written for the first release (a9759da) keep working.

Every name and number here was taken from that release. Add to the lists, but never edit them.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import shlex
from functools import reduce
from pathlib import Path

import pytest
import torch
from allennlp.commands import Subcommand
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.data import Vocabulary
from allennlp.models import Model
from allennlp.models.archival import load_archive
from allennlp.modules.attention import Attention

import allennlp_t5heads
from allennlp_t5heads import (
    HeadAttention,
    T5HeadsModel,
    T5HeadsModule,
    T5HeadsPredictor,
    T5HeadsReader,
    TransformerModule,
    testing,
)
from allennlp_t5heads.analysis.diversity import head_diversity
from allennlp_t5heads.analysis.exposure import exposure_bias
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.tokenization import TextTokenizer
from support.runs import CONFIGS

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
ARCHIVE = str(FORMAT_1 / "model.tar.gz")
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text(encoding="utf-8"))
SOURCES, TARGETS = EXPECTED["sources"], EXPECTED["predictions"]
MORNING_IDS = [46, 79, 85, 64, 4, 1]  # "Guten Morgen."

# The arguments that could be given by position, in their order.
SIGNATURES = {
    ":HeadAttention": "hidden_size attention_head_size num_attention_heads value_head_size dropout "
    "bias is_decoder is_cross_attention max_positions layer_index initialize",
    ":HeadAttention.energies": "queries keys span",
    ":HeadAttention.forward": "query_states past_key_states past_value_states attention_mask "
    "source_states source_attention_mask head_mask position_bias output_attentions use_cache "
    "query_length",
    ":T5HeadsModel": "vocab model_name load_weights module beam_search metrics bleu_tokenizer "
    "keep_sentinels precision label_smoothing disagreement scheduled_sampling checkpoint_wrapper "
    "weights_path",
    ":T5HeadsModel.forward": "source_tokens target_tokens metadata",
    ":T5HeadsModule.forward": "input_ids attention_mask labels decoder_attention_mask",
    ":T5HeadsPredictor": "model dataset_reader frozen",
    ":T5HeadsPredictor.load": "name precision cuda_device prefix keep_sentinels",
    ":T5HeadsPredictor.generate": "texts beam_size max_steps batch_size",
    ":T5HeadsPredictor.score": "sources targets batch_size",
    ":T5HeadsPredictor.attention": "source target",
    ":T5HeadsReader": "model_name source_prefix source_max_tokens target_max_tokens source_field "
    "target_field source_suffix target_suffix encoding quoting max_instances serialization_dir",
    ":T5HeadsReader.encode_sources": "texts",
    ":T5HeadsReader.encode_targets": "texts",
    ":T5HeadsReader.text_to_instance": "source target",
    ":checkpointer.AtomicCheckpointer": "serialization_dir save_every_num_seconds "
    "save_every_num_batches keep_most_recent_by_count keep_from_best",
    ":multi_head.MultiHeadAttention": "vector_dim num_attention_heads attention_head_size "
    "matrix_dim normalize",
    ":optimizer.FastAdamW": "model_parameters parameter_groups lr betas eps weight_decay amsgrad",
    ":optimizer.LinearSchedule": "optimizer num_epochs num_steps_per_epoch warmup_steps",
    ":stock_model.StockT5Model": "vocab model_name beam_search checkpoint_wrapper weights_path",
    ".analysis.diversity:head_diversity": "module sources targets batch_size",
    ".analysis.exposure:exposure_bias": "module sources targets batch_size",
    ".tokenization:TextTokenizer.load": "folder",
    ".tokenization:TextTokenizer.encode": "texts",
    ".tokenization:TextTokenizer.decode": "id_lists keep_sentinels",
    ".tokenization:TextTokenizer.pieces": "ids",
    ".tokenization:TextTokenizer.unrepresentable": "text",
}
GEOMETRY = dict(
    vocab_size=32128,
    hidden_size=512,
    num_attention_heads=8,
    attention_head_size=64,
    value_head_size=None,
    feedforward_size=2048,
    num_encoder_layers=6,
    num_decoder_layers=6,
    encoder_attention={"type": "dot_product"},
    decoder_attention={"type": "dot_product"},
    activation="relu",
    gated_feedforward=False,
    bias=False,
    norm="rms",
    norm_position="pre",
    norm_epsilon=1e-6,
    attention_norm_epsilon=None,
    positions="relative",
    relative_attention_num_buckets=32,
    relative_attention_max_distance=128,
    max_positions=128,
    tie_word_embeddings=True,
    scale_output=True,
    scale_embeddings=False,
    scale_energies=False,
    dropout=0.1,
    attention_dropout=None,
    activation_dropout=None,
    pad_token_id=0,
    eos_token_id=1,
    decoder_start_token_id=0,
)
SMALL = dict(hidden_size=8, attention_head_size=2, feedforward_size=8, num_encoder_layers=1)
RUNNING = "--prefix p --cuda-device -1"
MEASURING = f"m d {RUNNING} --max-pairs 1 --batch-size 1 --plot p.png --json --force"
COMMAND_LINES = [
    f"attention m {RUNNING} --source s --target t --output o.png --site encoder --layers 0 1 "
    "--heads 0 1 --force",
    "average run a --last 2 --force --json",
    "average run a --from-best 2",
    "configs folder --force",
    "export a folder --force --json",
    f"exposure {MEASURING}",
    f"generate m - {RUNNING} --output o --encoding cp1252 --beam-size 2 --max-steps 2 "
    "--batch-size 2 --precision int8 --keep-sentinels --force",
    f"heads {MEASURING}",
    "import m a --prefix p --force --json",
    "inspect m --json",
    "precompute a b --force --json",
    "train-tokenizer folder --data a b --encoding cp1252 --size 9 --force --json",
    "trim m folder --data a b --encoding cp1252 --prefix p --characters scripts --force --json",
]
SEARCH_BLOCKS = [
    {"beam_size": 2, "max_steps": 20, "min_steps": 2, "per_node_beam_size": 1},
    {"final_sequence_scorer": {"type": "gnmt", "alpha": 0.6}},
    {"final_sequence_scorer": {"type": "sequence-log-prob"}},
    {"final_sequence_scorer": {"type": "length-normalized-sequence-log-prob", "length_penalty": 2}},
    {"constraints": [{"type": "repeated-ngram-blocking", "ngram_size": 3}]},
    {"beam_size": 1, "sampler": {"type": "top-p", "p": 0.5, "temperature": 0.1}},
    {"beam_size": 1, "sampler": {"type": "top-k", "k": 2, "temperature": 0.1}},
    {"beam_size": 1, "sampler": {"type": "multinomial", "temperature": 0.1}},
    {"beam_size": 1, "sampler": {"type": "gumbel", "temperature": 0.1}},
]


@pytest.fixture(scope="module")
def predictor():
    return T5HeadsPredictor.load(ARCHIVE, "float32", -1, None, False)


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_and_order(name):
    module, attributes = name.split(":")
    start = importlib.import_module(f"allennlp_t5heads{module}")
    found = reduce(getattr, attributes.split("."), start)
    signature = inspect.signature(found.__init__ if inspect.isclass(found) else found)
    released = ["self"] * ("self" in signature.parameters) + SIGNATURES[name].split()
    assert list(signature.bind(*released).arguments)[: len(released)] == released
    signature.bind(**dict.fromkeys(released))


def test_the_package_offers_its_released_modules():
    for name in "compat commands errors geometry multi_head stock_model".split():
        assert inspect.ismodule(getattr(allennlp_t5heads, name))
    assert issubclass(InputError, ConfigurationError)
    keys = dict(type="multi_head", vector_dim=4, num_attention_heads=3, attention_head_size=2)
    weights = Attention.from_params(Params(keys))(torch.ones(1, 4), torch.ones(1, 5, 4))
    assert weights.tolist() == [pytest.approx([0.2] * 5)]


def test_geometry_keeps_its_fields_order_and_defaults():
    fields = list(dataclasses.asdict(Geometry()).items())
    assert fields[: len(GEOMETRY)] == list(GEOMETRY.items())
    assert Geometry(*GEOMETRY.values()) == Geometry.from_dict(GEOMETRY) == Geometry()
    assert Geometry().replace(value_head_size=3).to_dict()["value_head_size"] == 3


def test_the_predictor_gives_the_released_results(predictor):
    assert predictor.generate(SOURCES) == TARGETS
    assert predictor.generate(SOURCES, 1, 3, 2) == ["Vielen", "Guten Mor", "Das Ha", "Wo ist"]
    assert predictor.score(SOURCES, TARGETS, 2) == pytest.approx(EXPECTED["scores"], abs=1e-4)
    output = predictor.predict_json({"source": "Good morning."})
    assert output["predicted_text"] == "Guten Morgen."
    assert output["predictions"] == MORNING_IDS
    assert output["predicted_log_probs"] == pytest.approx(-0.0026042, abs=1e-5)
    assert output["truncated"] is False


def test_the_analyses_give_the_released_results(predictor):
    maps = predictor.attention("Good morning.")
    assert (maps.source, maps.target) == ("de: Good morning.", "Guten Morgen.")
    assert maps.cross.queries == ["▁G", "uten", "▁Mor", "gen", ".", "</s>"]
    assert maps.encoder.weights.shape == (1, 3, 11, 11)
    assert maps.decoder.weights.shape == (2, 3, 6, 6)
    assert maps.cross.weights[1, 2, 0, maps.cross.keys.index("or")] == pytest.approx(0.29, abs=1e-3)

    sources = predictor.reader.encode_sources(SOURCES)
    targets = predictor.reader.encode_targets(TARGETS[::-1])
    diversity = head_diversity(predictor.model.t5, sources, targets, 3)
    expected = {"subspace": 0.69711, "position": 0.78755, "output": 0.69684}
    assert (diversity.pairs, diversity.overall) == (4, pytest.approx(expected, abs=1e-4))
    assert diversity.sites["encoder"] == pytest.approx(diversity.layers["encoder"][0])
    exposure = exposure_bias(predictor.model.t5, sources, targets, 3)
    assert dataclasses.asdict(exposure.overall) == pytest.approx(
        dict(
            tokens=33,
            teacher_forced_accuracy=2 / 3,
            free_running_accuracy=0,
            accuracy_gap=2 / 3,
            teacher_forced_nll=2.04216,
            free_running_nll=12.20196,
            nll_gap=10.1598,
        ),
        abs=1e-3,
    )
    assert (exposure.pairs, exposure.by_position[0].nll_gap) == (4, pytest.approx(0, abs=1e-5))


def test_the_tokenizer_and_reader_give_the_released_ids(run_allennlp, tmp_path):
    assert run_allennlp("t5heads", "export", ARCHIVE, tmp_path / "folder").returncode == 0
    tokenizer = TextTokenizer.load(tmp_path / "folder")
    assert tokenizer.encode(["Guten Morgen."]) == [MORNING_IDS]
    assert tokenizer.decode([MORNING_IDS], False) == ["Guten Morgen."]
    assert tokenizer.pieces(MORNING_IDS[:2]) == ["▁G", "uten"]
    assert tokenizer.unrepresentable("Guten 早") == "早"
    reader = T5HeadsReader(ARCHIVE, None, 3, None)
    assert reader.encode_sources(["Good morning."]) == [[48, 18, 1]]  # "de" of the prefix
    assert reader.encode_targets(["Guten Morgen."]) == [MORNING_IDS]


def test_the_modules_keep_the_stock_interface_and_the_weights_names(predictor):
    module = T5HeadsModule.from_pretrained_module(ARCHIVE, load_weights=True, dropout=0.0).eval()
    source = torch.tensor(predictor.reader.encode_sources(["Good morning."]))
    output = module(source, source >= 0, torch.tensor([MORNING_IDS]))
    assert output.loss.item() == pytest.approx(0.01563 / 6, abs=1e-4)
    assert output.predictions[0, 0, :6].tolist() == MORNING_IDS
    assert {
        "t5.token_embeddings.weight",
        "t5.encoder.blocks.0.layer.0.self_attention.relative_attention_bias.weight",
        "t5.encoder.blocks.0.layer.1.ff_proj.wi_1.weight",
        "t5.decoder.blocks.1.layer.1.enc_dec_attention.query.weight",
        "t5.decoder.blocks.1.layer.2.layer_norm.weight",
        "t5.decoder.final_layer_norm.weight",
        "t5.lm_head.weight",
    } <= set(predictor.model.state_dict())
    assert TransformerModule(vocab_size=9, **SMALL).geometry.norm_position == "post"


@pytest.mark.parametrize("block", SEARCH_BLOCKS, ids=json.dumps)
def test_released_search_blocks_still_translate(block):
    archive = load_archive(ARCHIVE, overrides={"model.beam_search": block})
    torch.manual_seed(0)
    assert T5HeadsPredictor.from_archive(archive).generate(SOURCES) == TARGETS


@pytest.mark.parametrize(
    "attention",
    [
        *"dot_product aposnet linear gated_linear gaussian fnet".split(),
        {"type": "shaw", "clip_distance": 8},
        {"type": "rposnet", "clip_distance": 8},
    ],
    ids=str,
)
def test_released_attention_blocks_still_build(attention):
    module = T5HeadsModule(vocab_size=9, encoder_attention=attention, **SMALL)
    name = attention if isinstance(attention, str) else attention["type"]
    assert type(module.encoder.blocks[0].self_attention) is HeadAttention.by_name(name)


@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "inverse_sigmoid", "k": 9},
        {"type": "exponential", "k": 0.9},
        {"type": "linear", "k": 1, "c": 0.1},
    ],
    ids=lambda schedule: schedule["type"],
)
def test_every_released_model_key_is_accepted(schedule):
    keys = {
        "type": "t5heads",
        "model_name": ARCHIVE,
        "load_weights": False,
        "weights_path": None,
        "module": {**GEOMETRY, **SMALL, "type": "transformer", "vocab_size": 90},
        "beam_search": {"beam_size": 2},
        "metrics": ["bleu", "chrf", "rouge"],
        "bleu_tokenizer": "char",
        "keep_sentinels": True,
        "precision": "bfloat16",
        "label_smoothing": 0.1,
        "disagreement": {"terms": ["subspace", "position"], "sites": ["cross"], "weight": 0.5},
        "scheduled_sampling": {**schedule, "floor": 0.5, "top_k": None},
        "checkpoint_wrapper": {"type": "torch"},
        "regularizer": {"regexes": [["^t5.lm_head", {"type": "l2", "alpha": 1}]]},
    }
    model = Model.from_params(Params(keys), vocab=Vocabulary())
    assert isinstance(model, T5HeadsModel) and isinstance(model.t5, TransformerModule)


def test_the_config_function_keeps_its_arguments_in_order(tmp_path):
    config = tmp_path / "mine.jsonnet"
    config.write_text(
        f"(import {json.dumps(str(CONFIGS / 't5heads.libsonnet'))})"
        "('m', 'p: ', 7, 0.5, -1, 11, 12, 13, 14, 15, 2, ['rouge'], {hidden_size: 8}, 'a', 'b')"
    )
    released = {
        "model.model_name": "m",
        "dataset_reader.source_prefix": "p: ",
        "trainer.num_epochs": 7,
        "trainer.optimizer.lr": 0.5,
        "trainer.cuda_device": -1,
        "dataset_reader.source_max_tokens": 11,
        "dataset_reader.target_max_tokens": 12,
        "data_loader.batch_sampler.batch_size": 14,
        "validation_data_loader.batch_size": 15,
        "model.beam_search.beam_size": 2,
        "model.metrics": ["rouge"],
        "model.module.hidden_size": 8,
        "train_data_path": "a",
        "validation_data_path": "b",
    }
    keys = Params.from_file(config).as_flat_dict()
    assert {key: keys[key] for key in released} == released
    assert {path.stem for path in CONFIGS.glob("*.jsonnet")} >= set(
        "byt5_small distributed finetune flan_t5_small from_scratch head_ablation mt5_small "
        "multi30k multi30k_small scitldr transformer_base transformer_big".split()
    )


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_every_released_flag_is_accepted(line):
    parser = argparse.ArgumentParser()
    Subcommand.by_name("t5heads")().add_subparser(parser.add_subparsers())
    args = parser.parse_args(["t5heads", *shlex.split(line), "--include-package", "mine"])
    assert args.include_package == ["mine"]


def test_the_stock_commands_open_the_archive(run_allennlp, tmp_path):
    data, output = tmp_path / "pairs.tsv", tmp_path / "output.json"
    data.write_text("".join(f"{s}\t{t}\n" for s, t in zip(SOURCES, TARGETS)), encoding="utf-8")
    one_batch = json.dumps({"data_loader.batches_per_epoch": 1})
    run_allennlp("evaluate", ARCHIVE, data, "--output-file", output, "-o", one_batch)
    assert json.loads(output.read_text())["chrf"] == pytest.approx(100)
    output = tmp_path / "output.jsonl"
    run_allennlp("predict", ARCHIVE, data, "--use-dataset-reader", "--output-file", output)
    lines = output.read_text(encoding="utf-8").splitlines()
    assert [json.loads(line)["predicted_text"] for line in lines] == TARGETS


@HeadAttention.register("released_variant", exist_ok=True)
class ReleasedVariant(HeadAttention):
    """A user's attention that sets every documented attribute and reads all of `span`."""

    query_input = key_input = "tokens"
    softmax = drops_weights = True
    gated = adds_input_positions = has_position_table = False
    position_vectors = "sinusoidal"

    def __init__(self, steepest: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        slopes = steepest / 2.0 ** torch.arange(self.num_attention_heads)
        self.slopes = torch.nn.Parameter(slopes.view(1, -1, 1, 1))

    def energies(self, queries, keys, span):
        assert queries.shape[1::2] == (self.num_attention_heads, self.attention_head_size)
        assert (span.offsets == span.key_positions - span.query_positions).all()
        return queries @ keys.transpose(2, 3) - self.slopes * span.offsets.abs() * span.allowed


class TestReleasedVariant(testing.AttentionProperties):
    attention = {"type": "released_variant", "steepest": 2.0}
    encoder_only = False
