import warnings

import numpy
import pytest
from matplotlib import font_manager, image

from allennlp_t5heads.analysis import fonts
from allennlp_t5heads.analysis.attention_maps import View
from allennlp_t5heads.analysis.attention_picture import attention_figure, save_attention_picture
from allennlp_t5heads.errors import InputError
from support.attention_maps import ARABIC, CHINESE, HINDI, random_maps

SOURCE = ["▁The", "▁law", "</s>"]
TARGET = ["▁Das", "▁Ge", "setz", "</s>"]


def texts(labels):
    return [label.get_text() for label in labels]


def test_each_panel_holds_the_head_that_its_title_names():
    maps = random_maps(SOURCE, TARGET)
    panels = attention_figure(maps, View("cross", [1, 0], [2, 0])).axes[:-1]
    for axes, (layer, head) in zip(panels, [(1, 2), (1, 0), (0, 2), (0, 0)]):
        assert axes.get_title("left") == f"layer {layer}, head {head}"
        assert numpy.array_equal(axes.images[0].get_array(), maps.cross.weights[layer, head])
    assert texts(panels[2].get_yticklabels()) == ["Das", "Ge", "setz", "</s>"]
    assert texts(panels[2].get_xticklabels()) == ["The", "law", "</s>"]


def test_a_pruned_head_keeps_its_column_and_is_marked():
    maps = random_maps(SOURCE, TARGET, kept=[[0, 2], [2]])
    panels = attention_figure(maps, maps.view("cross", [0, 1], None)).axes[:-1]
    assert [axes.get_title("left")[-1] for axes in panels] == ["0", "2", "0", "2"]
    assert [texts(axes.texts) for axes in panels] == [[], [], ["pruned"], []]
    with pytest.raises(InputError, match="no head 0. Choose from 2."):
        maps.view("cross", [1], [0])


def test_negative_weights_get_a_scale_centred_on_zero():
    maps = random_maps(SOURCE, TARGET, encoder_softmax=False)
    largest = float(maps.encoder.weights[0, 1].abs().max())
    drawn = attention_figure(maps, View("encoder", [0], [1])).axes[0].images[0]
    assert drawn.get_clim() == (-largest, largest)


def test_dollars_are_not_mathematics(tmp_path):
    maps = random_maps([r"$\nosuchcommand$", "$$"], ["$a^$"], heads=1)
    save_attention_picture(maps, tmp_path / "picture.png")
    assert image.imread(tmp_path / "picture.png").std() > 0


def test_a_hundred_labels_neither_overlap_nor_leave_the_picture():
    source = [f"▁Wägung{n}" for n in range(100)]
    figure = attention_figure(random_maps(source, source), View("cross", [0], [0]))
    for labels in figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels():
        boxes = [label.get_window_extent(figure.canvas.get_renderer()) for label in labels]
        assert len(boxes) == 100
        assert not any(box.overlaps(following) for box, following in zip(boxes, boxes[1:]))
        assert all(figure.bbox.contains(*box.min) for box in boxes)


def test_installed_fonts_draw_chinese_arabic_and_hindi(caplog):
    figure = attention_figure(random_maps(CHINESE + ARABIC, HINDI), View("cross", [0], [0]))
    if "No installed font" in caplog.text:
        pytest.skip("no fonts for these scripts, such as fonts-noto-core and fonts-noto-cjk")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        figure.canvas.draw()
    assert ("neither joins" in caplog.text) != fonts.shapes_text()


def test_missing_fonts_are_named_once(monkeypatch, caplog, recwarn, tmp_path):
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [])
    save_attention_picture(random_maps(CHINESE, TARGET, heads=1), tmp_path / "picture.png")
    assert caplog.text.count("No installed font has 今 天 好 很 气") == 1
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


@pytest.mark.parametrize(
    "choice, message",
    [
        ({"layers": [2]}, "no layer 2. Choose from 0, 1"),
        ({"heads": [-1]}, "no head -1. Choose from 0, 1, 2"),
        ({"site": "self"}, "Choose from encoder, decoder, cross"),
        ({"layers": [0, 1]}, "too large. Choose fewer"),
    ],
)
def test_a_choice_that_cannot_be_drawn_is_refused(tmp_path, choice, message):
    with pytest.raises(InputError, match=message):
        save_attention_picture(random_maps(["a"] * 256, ["b"] * 256), tmp_path / "p.png", **choice)
