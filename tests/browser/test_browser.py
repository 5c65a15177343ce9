"""The viewer in headless Chromium. `make test-browser` runs this, and leaves screenshots in out/screenshots."""

import os
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.commands import start
from tests.support.curation import made_up
from tests.support.files import CHATML_FLAGS, ROOT, SAMPLE, put
from tests.support.servers import serving
from tests.support.viewer import ARABIC, MARKUP, curated_dataset, typed_dataset, viewing
from tests.support.without_beam import pack

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PAGES = {
    "overview": ("/", {}),
    "documents": ("/documents", {"sort": "tokens"}),
    "right-to-left": ("/record", {"file": "in.jsonl", "line": 12}),
    "tokens": ("/document", {"number": 1, "borders": 1}),
    "markup": ("/record", {"file": "in.jsonl", "line": 11}),
    "drops": ("/drops", {}),
    "duplicate": ("/record", {"file": "in.jsonl", "line": 3}),
    "quote": ("/record", {"file": "in.jsonl", "line": 6}),
    "rule": ("/record", {"file": "in.jsonl", "line": 7}),
    "threshold": ("/threshold", {"column": "score"}),
}
# The least contrast, by WCAG's formula, of any text with the nearest background behind it.
LEAST_CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, place) => sum + value * [0.2126, 0.7152, 0.0722][place], 0.05);
  const behind = (node) => getComputedStyle(node).backgroundColor.startsWith("rgba")
    ? behind(node.parentElement) : getComputedStyle(node).backgroundColor;
  const ratios = [...document.querySelectorAll("body :not(svg *)")]
    .filter((node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim()))
    .map((node) => light(getComputedStyle(node).color) / light(behind(node)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which(os.environ.get("CHROMIUM") or "chromium")
    assert program, "Install Chromium, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    with viewing(curated_dataset(tmp_path_factory.mktemp("curated"))) as visit:
        yield visit


@pytest.fixture
def page(browser):
    """A page that must log no error, break no rule of the content policy, and ask no other server."""
    context = browser.new_context(viewport={"width": 1280, "height": 900})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, faults, servers = context.new_page(), [], set()
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: servers.add(request.url.split("/")[2]))
    expect.set_options(timeout=30_000)
    yield page
    context.close()
    assert [fault for fault in faults if "status of 400" not in fault] == []
    assert len(servers) == 1


def go(page, visit, path="/", **query):
    page.goto(f"http://127.0.0.1:{visit.viewer.port}{path}?{urlencode(query | {'token': visit.token})}")


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def items(page):
    return page.locator("[data-item]").all_inner_texts()


def photograph(page, name):
    page.screenshot(path=ROOT / "out/screenshots" / f"{name}.png", full_page=True)


def overflows(page):
    return page.evaluate("""[document.documentElement, ...document.querySelectorAll(".card")]
        .some((node) => node.scrollWidth > node.clientWidth + 1)""")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 1280), ("light", 360)])
def test_each_page_fits_its_window_is_legible_and_runs_no_stored_markup(page, curated, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 900})
    for name, (path, query) in PAGES.items():
        go(page, curated, path, **query)
        photograph(page, f"{name}-{scheme}-{width}")
        assert not overflows(page), name
        assert page.evaluate(LEAST_CONTRAST) >= 4.5, name
        assert page.evaluate("window.struck") is None
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")
    go(page, curated, "/record", file="in.jsonl", line=11)
    expect(page.locator(".passage")).to_contain_text(MARKUP)


def test_columns_of_every_type_fit_a_narrow_window(page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 900})
    with viewing(typed_dataset(tmp_path)) as visit:
        for path in ("/", "/documents", "/document", "/threshold"):
            go(page, visit, path)
            photograph(page, f"typed-{path[1:] or 'overview'}")
            assert not overflows(page), path


def test_the_policy_stops_a_script_even_if_one_reached_the_page(browser, curated):
    with serving(lambda request, body: (200, {}, b"")) as other, browser.new_page() as page:
        go(page, curated)
        markup = f'<img src="{other.url}/x" onerror="window.struck = 1">'
        with page.expect_console_message(lambda message: "inline event handler" in message.text):
            page.evaluate("(markup) => document.body.insertAdjacentHTML('beforeend', markup)", markup)
        assert (page.evaluate("window.struck"), other.requests) == (None, [])


def test_a_stored_url_is_a_link_that_only_a_click_fetches_and_that_gives_no_token_away(page, tmp_path):
    with serving(lambda request, body: (200, {}, b"a page")) as other:
        source = put(tmp_path / "in.jsonl", [{"text": "words", "url": f"{other.url}/page"}])
        assert pack(source, tmp_path / "data", "--keep-field", "url").ok
        with viewing(tmp_path / "data") as visit:
            for path in ("/", "/documents", "/document"):
                go(page, visit, path)
            assert other.requests == []
            with page.context.expect_page() as opened:
                page.locator("a.external").click()
            assert opened.value.evaluate("[document.referrer, window.opener]") == ["", None]
            assert visit.token not in "".join(str(headers) for _, _, headers in other.requests)


def test_a_visit_by_mouse_has_addresses_that_work_elsewhere_and_back_undoes_each_step(page, browser, curated):
    go(page, curated)
    page.locator(".chart", has_text="Lengths").locator("svg a").nth(1).click()
    expect(page.get_by_label("Filter")).not_to_be_empty()
    of_the_bar = items(page)
    page.get_by_label("Filter").fill("score >= 2")
    page.get_by_label("Sort by").select_option("score")
    page.locator("[name=order]").select_option("descending")
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_role("status")).to_have_text("30 documents.")
    first = items(page)
    assert first[0] == "in.jsonl:62"
    page.get_by_role("link", name="Next").click()
    expect(page.locator("[data-item]")).to_have_count(5)
    with browser.new_page() as elsewhere:
        elsewhere.goto(page.url)
        assert items(elsewhere) == items(page)
    page.go_back()
    assert items(page) == first
    page.go_back()
    assert items(page) == of_the_bar
    expect(page.get_by_label("Filter")).not_to_have_value("score >= 2")
    page.get_by_label("Filter").fill("scroe > 1")
    press(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text("scroe")
    expect(page.get_by_label("Filter")).to_have_value("scroe > 1")


def test_a_visit_by_keyboard(page, curated):
    go(page, curated)
    press(page, "2")
    press(page, "n")
    expect(page.locator(".pager")).to_contain_text("Page 2 of 3")
    press(page, "r")
    expect(page.get_by_role("status")).to_contain_text("in random order")
    page.keyboard.press("/")
    page.keyboard.type("Write to")
    press(page, "Enter")
    assert items(page) == ["in.jsonl:9"]
    page.keyboard.press("j")
    press(page, "Enter")
    expect(page.locator("mark")).to_have_text("Write to")
    press(page, "t")
    assert page.locator(".token").count() > 30
    press(page, "k")
    expect(page.locator("h1")).to_have_text("in.jsonl:2")
    page.keyboard.press("g")
    page.keyboard.type("https://b.example/2")
    press(page, "Enter")
    expect(page.locator(".removed .passage mark")).to_have_text("猫")


def test_the_slider_moves_the_counts_the_documents_the_command_and_the_address(page, curated):
    go(page, curated, "/threshold", column="score", cut=2)
    command, staying = page.locator(".command code"), page.locator(".figures b").first
    expect(staying).to_have_text("30")
    slider = page.get_by_role("slider")
    slider.focus()
    page.keyboard.press("ArrowRight")
    expect(command).to_contain_text("--where 'score >= 2.0")
    expect(staying).to_have_text("29")
    expect(page.locator(".go .about").first).to_contain_text("score 2")
    expect(slider).to_be_focused()
    box = slider.bounding_box()
    page.mouse.click(box["x"] + box["width"] * 0.9, box["y"] + box["height"] / 2)
    expect(command).to_contain_text("score >= 4.")
    moved = staying.inner_text()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == command.inner_text()
    page.reload()
    expect(staying).to_have_text(moved)
    page.go_back()
    expect(staying).to_have_text("29")
    page.go_back()
    expect(staying).to_have_text("30")
    expect(page.get_by_role("textbox", name="Threshold")).to_have_value("2")
    page.get_by_label("Keep").select_option("low")
    expect(command).to_contain_text("score <= 2")
    page.get_by_label("Column").select_option("tokens")
    expect(command).to_contain_text("tokens <= ")


def test_right_to_left_text_starts_at_the_right(page, curated):
    go(page, curated, "/record", file="in.jsonl", line=12)
    first_line = page.get_by_text(ARABIC).evaluate("""(node) => {
        const range = new Range();
        range.setStart(node.firstChild, 0);
        range.setEnd(node.firstChild, node.textContent.indexOf("\\n"));
        return range.getBoundingClientRect().toJSON();
    }""")
    text = page.locator(".passage").bounding_box()
    assert first_line["right"] == pytest.approx(text["x"] + text["width"], abs=2)
    assert first_line["left"] > text["x"] + 20


def test_a_chat_shows_its_speakers_and_colours_what_takes_loss(page, tmp_path):
    assert pack(SAMPLE / "chats.jsonl", tmp_path / "data", "--kind", "chat", *CHATML_FLAGS).ok
    with viewing(tmp_path / "data") as visit:
        go(page, visit, "/document", number=1)
        photograph(page, "chat")
        assert page.locator(".speaker").all_text_contents() == ["user", "assistant"]
        colour = "(node) => getComputedStyle(node).backgroundColor"
        runs = [page.locator(f".passage .{role}").first for role in ("target", "plain")]
        assert runs[0].evaluate(colour) == page.locator(".legend .target").evaluate(colour) != runs[1].evaluate(colour)


def test_the_command_serves_a_document_of_20_mb_in_pages_and_finds_its_last_words(page, tmp_path):
    text = "x" * 100_000 + " " + f"{made_up(0, 1000)}\n" * 4000
    text = text[:20_000_000].ljust(20_000_000, ".") + " the very last words"
    assert pack(put(tmp_path / "in.jsonl", [text]), tmp_path / "data").ok
    process = start("tokenmill", "view", tmp_path / "data")
    try:
        page.goto(process.stdout.readline())
        press(page, "2")
        page.locator("[data-item]").click()
        expect(page.locator(".pager").first).to_contain_text("Tokens 0 to 8,191 of")
        assert not overflows(page)
        assert len(page.content()) < 200_000
        page.get_by_label("Find in this document").fill("very last words")
        press(page, "Enter")
        expect(page.locator("mark")).to_be_in_viewport()
    finally:
        process.kill()
        process.communicate()
