from allennlp_t5heads.analysis.confusions import Confusions, confusion_figure, confusions_by_part
from allennlp_t5heads.metrics import Example

ABOUT = {"labels": {"cat_1": "c", "$dog$": "d", "eel": "e", "unseen": "u"}}
PAIRS = ["cc", "cc", "cd", "dd", "ec", "ec"]  # true, then predicted
EXAMPLES = [Example("", [true], given, about=ABOUT) for true, given in PAIRS]


def test_the_tables_name_labels_as_the_data_does():
    assert [line.split() for line in Confusions(EXAMPLES).table().splitlines()] == [
        ["label", "precision", "recall", "F1", "examples"],
        ["$dog$", "50.0", "100.0", "66.7", "1"],
        ["cat_1", "50.0", "66.7", "57.1", "3"],
        ["eel", "-", "0.0", "0.0", "2"],
        [],
        ["true", "label", "taken", "for", "examples"],
        ["eel", "cat_1", "2"],
        ["cat_1", "$dog$", "1"],
    ]


def test_each_part_with_labels_has_a_matrix_of_true_rows_and_predicted_columns():
    examples = [example._replace(part=part) for part in "ab" for example in EXAMPLES]
    figure = confusion_figure(confusions_by_part([*examples, Example("", ["x"], part="text")]))
    assert [axes.get_title() for axes in figure.axes] == ["a", "b"]
    axes = figure.axes[0]
    cells = {tuple(map(int, text.get_position()))[::-1]: text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "2", (0, 1): "1", (1, 1): "1", (2, 0): "2"}
    names = {text.get_text(): text.get_parse_math() for text in axes.get_yticklabels()}
    assert names == {"cat_1": False, "$dog$": False, "eel": False}


def test_of_very_many_labels_the_most_confused_are_drawn():
    about = {"labels": {str(number): str(number) for number in range(300)}}
    examples = [Example("", [label], label, about=about) for label in about["labels"]]
    drawn = Confusions([*examples, Example("", ["250"], "299", about=about)]).drawn_labels()
    assert len(drawn) == 100 and drawn[-2:] == ["250", "299"]
