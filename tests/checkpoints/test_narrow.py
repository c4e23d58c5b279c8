"""Archives that store their matrices in int8 or bfloat16."""

import json
import tarfile

import pytest
import torch
from allennlp.data import Vocabulary
from allennlp.models.archival import load_archive

from allennlp_t5heads import T5HeadsModel, T5HeadsPredictor, read_checkpoint, write_archive
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import Tokens
from support.texts import PAIRS

SOURCES, TARGETS = map(list, zip(*PAIRS[:4]))
QUERY = "t5.encoder.blocks.0.layer.0.self_attention.query.weight"


@pytest.fixture(scope="module")
def archives(tiny_checkpoint, run_allennlp, tmp_path_factory):
    """Sizes are multiples of 128, as in published models."""
    folder = tmp_path_factory.mktemp("narrow")
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "attention_head_size": 64}
    torch.manual_seed(0)
    model = T5HeadsModel(
        Vocabulary(), str(tiny_checkpoint), False, {**sizes, "feedforward_size": 256}
    )
    paths = {name: folder / f"{name}.tar.gz" for name in ("float32", "bfloat16", "int8")}
    write_archive(read_checkpoint(tiny_checkpoint).with_module(model.t5), paths["float32"])
    for name in ("bfloat16", "int8"):
        result = run_allennlp(
            "t5heads", "import", paths["float32"], paths[name], "--precision", name
        )
        assert result.returncode == 0, result.stderr
    return paths


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.6), ("int8", 0.4)])
def test_it_is_small_and_goes_straight_into_the_engine(archives, precision, share, caplog):
    assert archives[precision].stat().st_size < share * archives["float32"].stat().st_size
    stored = T5HeadsPredictor.load(archives[precision])
    rounded = T5HeadsPredictor.load(archives["float32"], precision)
    assert stored.kernels == rounded.kernels != "torch" and not caplog.text.count("rounded")
    assert (
        stored.model.precision
        == load_archive(archives[precision]).model.t5.held_precision
        == precision
    )
    blocks = (each.model.t5.decoder.blocks.state_dict() for each in (stored, rounded))
    torch.testing.assert_close(*blocks, rtol=0, atol=0)
    expected = T5HeadsPredictor.load(archives["float32"]).score(SOURCES, TARGETS)
    assert stored.score(SOURCES, TARGETS) == pytest.approx(expected, rel=0.01)
    with pytest.raises(InputError, match=f"stores its weights in {precision}.*float32"):
        T5HeadsPredictor.load(archives[precision], "float32")
    batch = Tokens.padded([[5, 1]], "cpu")
    with pytest.raises(InputError, match="cannot train.*model_name"):
        stored.model.t5.train()(*batch, labels=batch.ids)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize(
    ("command", "needs_float32"),
    [
        ("t5heads export {model} {new}", True),
        ("t5heads resize {model} {new} --data {pairs} --head-size 128", True),
        ("train {config} -s {new}", True),
        ("t5heads heads {model} {pairs}", False),
        ("t5heads attention {model} --source Good --target Gut --output {new}.html", False),
        ("t5heads exposure {model} {pairs}", False),
        ("t5heads inspect {model}", False),
        ("evaluate {model} {pairs} -o {short}", False),
    ],
)
def test_verbs_open_it_and_say_what_was_lost(
    archives, precision, command, needs_float32, run_allennlp, tiny_config, pairs_file, tmp_path
):
    words = {"model": archives[precision], "new": tmp_path / "new", "pairs": pairs_file}
    words["config"] = tiny_config(tmp_path, model_name=archives[precision], metrics=[])
    words["short"] = json.dumps({"model.beam_search.max_steps": 3})
    result = run_allennlp(*(word.format(**words) for word in command.split()))
    assert result.returncode == 0, result.stderr
    assert (f"in {precision}, so this works on rounded" in result.stderr) == needs_float32


DAMAGE = {
    "short": lambda state: state.update({f"{QUERY}.integers": state[f"{QUERY}.integers"][:64]}),
    "no scales": lambda state: state.pop(f"{QUERY}.scales"),
    "no integers": lambda state: state.pop(f"{QUERY}.integers"),
    "not a number": lambda state: state[f"{QUERY}.scales"].fill_(torch.nan),
    "another type": lambda state: state.update({f"{QUERY}.integers": torch.ones(128, 128)}),
    "another shape": lambda state: state[f"{QUERY}.shape"].sub_(1),
    "huge": lambda state: state[f"{QUERY}.shape"].fill_(1 << 40),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_matrix_is_named(archives, name, tmp_path):
    with tarfile.open(archives["int8"]) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    state = torch.load(tmp_path / "weights.th")
    DAMAGE[name](state)
    torch.save(state, tmp_path / "weights.th")
    with pytest.raises(InputError, match=QUERY[3:]):
        T5HeadsPredictor.load(tmp_path)


def test_what_is_made_from_it_in_float32_predicts_in_float32(archives, run_allennlp, tmp_path):
    run_allennlp("t5heads", "import", archives["int8"], tmp_path / "wide.tar.gz")
    assert T5HeadsPredictor.load(tmp_path / "wide.tar.gz").model.precision == "float32"
