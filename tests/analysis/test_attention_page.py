import pytest

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.analysis import attention_page as page_module
from allennlp_t5heads.analysis.attention_page import attention_page
from allennlp_t5heads.errors import InputError
from support.attention_maps import ARABIC, CHINESE, HINDI, random_maps
from support.browser import CHROMIUM, SHIFT, Browser

SOURCE = ["▁The", "▁law", "▁and", "▁its", "▁use", "</s>"]
TARGET = ["▁Das", "▁Ge", "setz", "</s>"]
LONG = ((ARABIC + CHINESE + HINDI) * 10)[:100]
QUERIES = "#queries button"
CHOSEN = "nav [aria-pressed=true]"
HELD = "#queries [aria-pressed=true]"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("no chromium on PATH")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and afterwards checks that it raised nothing and fetched nothing."""
    path = tmp_path / "page.html"

    def open_page(maps, fragment="", screen=None, **view):
        path.write_text(attention_page(maps, **view), encoding="utf-8")
        browser.emulate(**screen or {})
        browser.open(path, fragment)
        return browser

    yield open_page
    assert not browser.seen("Runtime.exceptionThrown")
    requests = browser.seen("Network.requestWillBeSent")
    assert {request["request"]["url"] for request in requests} == {path.as_uri()}


def assert_lists(page, weights, query, heads):
    """The table has each key once, strongest first, with its weight in every chosen head."""
    rows = page.each("tbody tr", "[...e.cells].map(cell => cell.textContent.split(' '))")
    keys = [int(row[0][-1]) for row in rows]
    assert sorted(keys) == list(range(weights.size(2)))
    strongest = []
    for key, (_, (value, _, head), *columns) in zip(keys, rows):
        expected = weights[heads, query, key]
        strongest.append(abs(float(value)))
        assert strongest[-1] == pytest.approx(expected.abs().max().item(), abs=1e-3)
        assert float(value) == pytest.approx(weights[int(head), query, key].item(), abs=1e-3)
        if len(heads) > 1:
            assert [float(text) for (text,) in columns] == pytest.approx(expected, abs=1e-3)
    assert strongest == sorted(strongest, reverse=True)


def rows_where_lines_start(page):
    tops = [box["top"] + box["height"] / 2 for box in page.boxes(QUERIES)]
    starts = page.each(
        "#lines line", "new DOMPoint(0, e.y1.baseVal.value).matrixTransform(e.getScreenCTM()).y"
    )
    return [row for row, top in enumerate(tops) if any(abs(y - top) < 1 for y in starts)]


def test_pointing_at_a_token_shows_its_weights_and_only_its_lines(show):
    maps = random_maps(SOURCE, TARGET)
    page = show(maps)
    assert rows_where_lines_start(page) == [0, 1, 2, 3]
    page.point(QUERIES, 2)
    assert page.texts("#pointed") == ["setz"]
    assert rows_where_lines_start(page) == [2]
    assert_lists(page, maps.cross.weights[1], 2, [0, 1, 2])


def test_lines_and_shades_agree_on_the_strongest_of_combined_heads(show):
    maps = random_maps(SOURCE, TARGET)
    page = show(maps, "#target=1")
    rgb = "getComputedStyle(e).{}.match(/\\d+/g).slice(0, 3)".format
    colours = page.each("#heads button", rgb("backgroundColor"))[1:]
    values, heads = maps.cross.weights[1, :, 1].max(0)
    assert len(set(heads.tolist())) == 3
    expected = [colours[head] for head in heads]
    for shaded in "#reading span", "#keys .token":
        assert page.each(shaded, rgb("backgroundColor")) == expected
    lines = page.each("#lines line", f"[e.y2.baseVal.value - 0.5, {rgb('stroke')}]")
    assert sorted(lines) == [[key, expected[key]] for key in range(6) if values[key] >= 0.01]


def test_the_overview_has_every_layer_and_picks_one_head(show):
    maps = random_maps(SOURCE, TARGET)
    page = show(maps)
    page.click("#sites button", 0)
    assert len(page.boxes("#maps canvas")) == 2 * 3
    page.click("#maps button", 2)
    page.point(QUERIES, 3)
    assert_lists(page, maps.encoder.weights[0], 3, [2])
    page.click("#heads button", 1, SHIFT)
    assert page.texts(CHOSEN) == ["encoder", "0", "0", "2"]
    assert page.each("#maps [aria-pressed=true]", "e.title[6] + e.title.at(-1)") == ["00", "02"]
    assert_lists(page, maps.encoder.weights[0], 3, [0, 2])


def test_heads_combine_by_touch(show):
    page = show(random_maps(SOURCE, TARGET), screen={"width": 390, "touch": True})
    for selector, index in ("#heads button", 1), ("#combine", 0), ("#heads button", 3):
        page.tap(selector, index)
    page.tap(QUERIES, 2)
    assert page.texts(f"{CHOSEN}, {HELD}") == ["cross", "1", "0", "2", "setz"]
    page.tap("#heads button", 1)
    assert page.texts(CHOSEN) == ["cross", "1", "2"]


def test_each_text_keeps_its_held_token_when_the_site_changes(show):
    maps = random_maps(SOURCE, TARGET)
    del maps.decoder.heads[1]  # a decoder with fewer layers, as ByT5's
    page = show(maps, site="encoder", layers=[1], heads=[1])
    page.click(QUERIES, 4)
    page.point(QUERIES, 1)
    assert_lists(page, maps.encoder.weights[1], 4, [1])
    page.click("#sites button", 1)
    assert page.texts("#keys bdi") == ["<start>", "Das", "Ge", "setz"]
    assert page.texts(HELD) == []
    page.click(QUERIES, 2)
    assert_lists(page, maps.decoder.weights[0], 2, [1])
    page.click("#sites button", 2)
    assert page.texts(HELD) == ["setz"]
    page.click("#sites button", 0)
    assert page.texts(HELD) == ["use"]
    assert_lists(page, maps.encoder.weights[1], 4, [1])


def test_the_url_holds_the_view(show):
    page = show(random_maps(SOURCE, TARGET), "#site=constructor&layer=x&heads=7,1&target=99")
    assert page.texts(f"{CHOSEN}, {HELD}") == ["cross", "1", "1"]
    for selector, index in ("#sites button", 0), ("#layers button", 0), (QUERIES, 3):
        page.click(selector, index)
    assert page.evaluate("location.hash") == "#site=encoder&layer=0&heads=1&source=3"
    page.reload()
    assert page.texts(f"{CHOSEN}, {HELD}") == ["encoder", "0", "1", "its"]


def test_the_keyboard_reaches_every_token(show):
    maps = random_maps(SOURCE, TARGET)
    page = show(maps)
    controls = len(page.texts("nav button, nav input"))
    for key in ["Tab"] * (controls + 1) + ["ArrowDown"] * 5 + ["ArrowUp"]:
        page.press(key)
    assert page.evaluate("document.activeElement.textContent") == "setz"
    assert rows_where_lines_start(page) == [2]
    assert_lists(page, maps.cross.weights[1], 2, [0, 1, 2])


def test_the_url_holds_a_token_reached_by_arrow_keys(show):
    page = show(random_maps(SOURCE, TARGET))
    for key in ["Tab"] * (len(page.texts("nav button, nav input")) + 1) + ["ArrowDown"] * 2:
        page.press(key)
    assert page.evaluate("location.hash").endswith("&target=2")
    page.reload()
    assert page.texts(HELD) == ["setz"]


def test_the_table_returns_to_its_top_only_when_its_subject_changes(show):
    page = show(random_maps(LONG, LONG))

    def top_after(action, *target):
        page.each("#weights", "e.scrollTop = 300")
        action(*target)
        return page.each("#weights", "e.scrollTop")[0]

    for target in (QUERIES, 3), ("#heads button", 1), ("#layers button", 0), ("#sites button", 1):
        assert top_after(page.click, *target) == 0
    page.point(QUERIES, 5)
    assert top_after(page.point, "#weights", 0) == 300


def test_keys_in_the_bar_leave_a_long_page_where_it_is(show):
    page = show(random_maps(LONG, LONG))
    page.evaluate("scrollTo(0, 900), document.querySelector('nav button').focus()")
    page.evaluate("kept = [], addEventListener('keydown', e => kept.push(e.defaultPrevented))")
    for key in "Tab", "Tab", "ArrowDown", "PageDown":
        page.press(key)
    assert page.evaluate("[scrollY, kept]") == [900, [False, False, True, True]]


def test_the_held_token_comes_into_view_after_a_change(show):
    page = show(random_maps(LONG, LONG), "#source=90&target=2")
    for target in ("#sites button", 0), ("#sites button", 2), ("#heads button", 1):
        page.evaluate("scrollTo(0, 900)")
        page.click(*target)
        bar, token = page.boxes(f"nav, {HELD}")
        assert bar["bottom"] <= token["top"] < token["bottom"] <= 800


def test_the_focus_ring_stands_apart_from_a_dark_button(show):
    page = show(random_maps(SOURCE, TARGET), site="encoder")
    page.press("Tab")
    ring = "(s => [s.outlineStyle, s.outlineOffset])(getComputedStyle(e))"
    assert page.each("[aria-pressed=true]:focus", ring) == [["solid", "2px"]]


@pytest.mark.parametrize("heads", [6, 8, 12])
def test_every_head_fits_a_window_of_1280(show, heads):
    page = show(random_maps(SOURCE * 9, TARGET * 9, layers=heads, heads=heads))
    page.each("#overview", "e.open = true")
    assert page.each("html, #weights, #overview", "e.scrollWidth - e.clientWidth") == [0, 0, 0]


def test_the_header_has_the_typed_text_and_explains_the_unknown_token(show, tiny_checkpoint):
    predictor = T5HeadsPredictor.load(tiny_checkpoint, prefix="Das: ")
    source, target = "今天，天气  <b>ist</b> <extra_id_0>", "{Haus}"
    page = show(predictor.attention(source, target))
    assert page.each("#source, #target", "e.innerText") == ["Das: " + source, target]
    unknown = [label for label in page.texts(f"{QUERIES}, #keys bdi") if "\ufffd" in label]
    assert unknown == [f"\ufffd({run})" for run in ("{", "}", "今天", "天气", *"<><>")]
    assert "here 今 天 气 < > { }" in page.each("#unknown", "e.hidden || e.innerText")[0]
    assert show(predictor.attention("Haus", "ist")).each("#unknown", "e.hidden") == [True]


def test_pruned_heads_keep_their_numbers_and_cannot_be_chosen(show):
    maps = random_maps(SOURCE, TARGET, heads=4, kept=[[1, 3], [0, 2, 3]])
    page = show(maps, heads=[2])
    assert_lists(page, maps.cross.weights[1], 0, [2])
    page.click("#layers button", 0)
    assert page.texts("#heads :disabled") == ["0", "2"]
    assert page.texts("thead th")[2:] == ["head 1", "head 3"]
    assert_lists(page, maps.cross.weights[0], 0, [1, 3])
    assert len(page.texts("#maps .pruned")) == 3


def test_a_small_map_keeps_one_strong_weight_among_256(show):
    maps = random_maps(["a"] * 256, ["b"] * 256, layers=1, heads=1)
    maps.cross.weights.zero_()[0, 0, 101, 202] = 1
    page = show(maps, "#target=0")
    pixels = "[...e.getContext('2d').getImageData(0, 0, e.width, e.height).data]"
    ((width, shown, data),) = page.each("#maps canvas", f"[e.width, e.clientWidth, {pixels}]")
    assert width <= shown
    lit = {divmod(pixel, width): alpha for pixel, alpha in enumerate(data[3::4]) if alpha}
    assert lit == {(101 * width // 256, 202 * width // 256): 255}


def test_32_heads_have_32_colours(show):
    page = show(random_maps(["a"], ["b"], layers=1, heads=32))
    assert len(set(page.each("#heads button", "getComputedStyle(e).backgroundColor")[1:])) == 32


def test_choices_show_in_forced_colours(show):
    page = show(random_maps(SOURCE, TARGET), "#target=1&heads=1", {"forced_colours": True})
    assert page.evaluate("matchMedia('(forced-colors: active)').matches")
    look = "getComputedStyle(e).backgroundColor + getComputedStyle(e).borderColor"
    for group in "#sites", "#layers", "#heads", "#queries", "#maps":
        (chosen,) = page.each(f"{group} [aria-pressed=true]", look)
        assert chosen not in page.each(f"{group} [aria-pressed=false]", look)


def test_markup_stays_text(show):
    pieces = ["</script>", "<script>window.ran=1</script>", "<!--", "<u>a</u>", "&amp;", "$data"]
    page = show(random_maps(pieces, pieces), model_name="<u>model</u>")
    assert page.texts(QUERIES) == page.texts("#keys bdi") == pieces
    assert page.texts("#source, #model") == ["<u>model</u>", "".join(pieces)]
    assert page.texts("u") == []
    assert page.evaluate("window.ran") is None


def test_weights_without_a_softmax_keep_their_sign_and_size(show):
    maps = random_maps(SOURCE, TARGET, encoder_softmax=False)
    page = show(maps, site="encoder", heads=[0])
    row = maps.encoder.weights[1, 0, 0]
    assert row.min() < -1 and row.max() > 1
    assert_lists(page, maps.encoder.weights[1], 0, [0])
    assert page.each("#reading span", "e.matches('.negative')") == (row < 0).tolist()
    assert page.each("#unnormalised", "e.hidden") == [False]


@pytest.mark.parametrize("width", [360, 880, 920, 1280])
def test_the_answer_stays_in_view_beside_any_of_100_tokens(show, width):
    maps = random_maps(LONG, LONG)
    page = show(maps, screen={"width": width})
    for query in 99, 50:
        page.click(QUERIES, query)
        token, answer, strongest = page.boxes(f"{HELD}, #answer, tbody tr:first-child")
        assert answer["width"] >= 340 and 0 <= answer["top"] < strongest["bottom"] <= 800
        assert token["right"] <= answer["left"] or token["bottom"] <= answer["top"]
    assert_lists(page, maps.cross.weights[1], 50, [0, 1, 2])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    words = page.boxes("#reading span")
    assert words[0]["left"] > words[1]["left"] > words[2]["left"]  # Arabic runs right to left


def test_a_page_too_large_to_open_is_refused(monkeypatch):
    monkeypatch.setattr(page_module, "MAX_WEIGHTS", 400)
    with pytest.raises(InputError, match="456 weights.*at most 400"):
        attention_page(random_maps(SOURCE, TARGET))
