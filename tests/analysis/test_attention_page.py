import pytest

from allennlp_t5heads.analysis import attention_page as page_module
from allennlp_t5heads.analysis.attention_page import attention_page
from allennlp_t5heads.errors import InputError
from support.attention_maps import ARABIC, CHINESE, HINDI, random_maps
from support.browser import CHROMIUM, SHIFT, Browser

SOURCE = ["▁The", "▁law", "▁and", "▁its", "▁use", "</s>"]
TARGET = ["▁Das", "▁Ge", "setz", "</s>"]
QUERIES = "#queries button"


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

    def open_page(maps, **view):
        path.write_text(attention_page(maps, **view), encoding="utf-8")
        browser.open(path)
        return browser

    yield open_page
    assert not browser.seen("Runtime.exceptionThrown")
    requests = browser.seen("Network.requestWillBeSent")
    assert [request["request"]["url"] for request in requests] == [path.as_uri()]


def assert_lists(page, weights, query, heads):
    """The table holds the strongest of one layer's weights for this query and these heads."""
    links = [
        (w, key, head) for head in heads for key, w in enumerate(weights[head, query].tolist())
    ]
    expected = sorted(links, key=lambda link: -abs(link[0]))[:3]
    values, places = (page.texts(f"#strongest td:nth-child({n})")[:3] for n in (1, 3))
    assert places == [f"position {key}, head {head}" for _, key, head in expected]
    assert list(map(float, values)) == pytest.approx([link[0] for link in expected], abs=1e-3)


def rows_where_lines_start(page):
    return page.evaluate(
        """[...document.querySelectorAll("#queries button")].flatMap((token, row) => {
          const pen = document.getElementById("lines").getContext("2d");
          const middle = (row + 0.5) * token.offsetHeight;
          return pen.getImageData(0, middle - 1, 1, 2).data.some(Boolean) ? [row] : [];
        })"""
    )


def test_pointing_at_a_token_shows_its_weights_and_only_its_lines(show):
    maps = random_maps(SOURCE, TARGET)
    page = show(maps)
    assert rows_where_lines_start(page) == [0, 1, 2, 3]
    page.point(QUERIES, 2)
    assert page.texts("#pointed") == ["setz"]
    assert rows_where_lines_start(page) == [2]
    assert_lists(page, maps.cross.weights[1], 2, [0, 1, 2])


def test_the_reader_picks_site_layer_and_heads(show):
    maps = random_maps(SOURCE, TARGET)
    page = show(maps)
    page.click("#sites button", 0)
    page.click("#layers button", 0)
    page.click("#maps button", 2)
    page.point(QUERIES, 3)
    assert page.texts("#pointed") == ["its"]
    assert_lists(page, maps.encoder.weights[0], 3, [2])
    page.click("#heads button", 1, SHIFT)
    assert page.texts("nav [aria-pressed=true]") == ["encoder", "0", "0", "2"]
    assert_lists(page, maps.encoder.weights[0], 3, [0, 2])


def test_a_held_token_survives_the_pointer_and_a_shorter_site(show):
    maps = random_maps(SOURCE, TARGET)
    maps.decoder.weights.resize_(1, 3, 4, 4)  # a decoder with fewer layers, as ByT5's
    page = show(maps, site="encoder", layers=[1], heads=[1])
    page.click(QUERIES, 4)
    page.point(QUERIES, 1)
    assert_lists(page, maps.encoder.weights[1], 4, [1])
    page.click("#sites button", 1)
    assert page.texts("#keys .token") == ["<start>", "Das", "Ge", "setz"]
    assert_lists(page, maps.decoder.weights[0], 3, [1])


def test_the_keyboard_reaches_every_token(show):
    maps = random_maps(SOURCE, TARGET)
    page = show(maps)
    for key in ["Tab"] * (len(page.texts("nav button")) + 1) + ["ArrowDown"] * 5 + ["ArrowUp"]:
        page.press(key)
    assert page.evaluate("document.activeElement.textContent") == "setz"
    assert rows_where_lines_start(page) == [2]
    assert_lists(page, maps.cross.weights[1], 2, [0, 1, 2])


def test_markup_stays_text(show):
    pieces = ["</script>", "<script>window.ran=1</script>", "<!--", "<u>a</u>", "&amp;", "$data"]
    page = show(random_maps(pieces, pieces), model_name="<u>model</u>")
    assert page.texts(QUERIES) == page.texts("#keys .token") == pieces
    assert page.texts("#source, #model") == ["<u>model</u>", "".join(pieces)]
    assert page.texts("u") == []
    assert page.evaluate("window.ran") is None


def test_weights_without_a_softmax_keep_their_sign_and_size(show):
    maps = random_maps(SOURCE, TARGET, encoder_softmax=False)
    page = show(maps, site="encoder", heads=[0])
    row = maps.encoder.weights[1, 0, 0]
    assert row.min() < -1 and row.max() > 1
    assert_lists(page, maps.encoder.weights[1], 0, [0])
    assert page.each("#reading span", "e.className == 'negative'") == (row < 0).tolist()
    assert page.each("#unnormalised", "e.hidden") == [False]


def test_a_hundred_tokens_in_three_scripts_stay_apart_and_in_view(show):
    source = ((ARABIC + CHINESE + HINDI) * 10)[:100]
    maps = random_maps(source, source)
    page = show(maps)
    page.point(QUERIES, 99)
    assert_lists(page, maps.cross.weights[1], 99, [0, 1, 2])
    tops = page.each("#keys .token", "e.getBoundingClientRect().top")
    assert min(below - above for above, below in zip(tops, tops[1:])) >= 20
    boxes = page.each("#reading span", "e.getBoundingClientRect().toJSON()")
    assert all(0 < box["top"] < 780 and box["right"] < 1280 for box in boxes)
    assert boxes[0]["left"] > boxes[1]["left"] > boxes[2]["left"]  # Arabic runs right to left


def test_a_page_too_large_to_open_is_refused(monkeypatch):
    monkeypatch.setattr(page_module, "MAX_WEIGHTS", 400)
    with pytest.raises(InputError, match="456 weights.*at most 400"):
        attention_page(random_maps(SOURCE, TARGET))
