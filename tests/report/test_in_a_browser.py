"""Browser tests of the HTML report, for a text corpus and for a survey."""

import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import urnmix as um
from urnmix.cli import main
from urnmix.cli.demo import simulate_demo_corpus

pytestmark = pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
XSS_PAYLOAD = (
    "</script><script>window.attacked = 1</script><img src=x onerror='window.attacked = 1'>"
)
FORMULA = '=HYPERLINK("x"), too'
BROWSERS = {"chromium": shutil.which("chromium"), "firefox": os.environ.get("URNMIX_FIREFOX")}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    texts = simulate_demo_corpus(160)
    texts[0] = (
        f"Opening words. {' '.join([texts[0]] * 8)} The EPA ruled on clean air. {XSS_PAYLOAD}"
    )
    texts[1] += " The Department said the air was clean."
    frame = pd.DataFrame({"id": [FORMULA, XSS_PAYLOAD, *map(str, range(2, 160))], "text": texts})
    frame["party"] = ["left", XSS_PAYLOAD] * 80
    frame["date"] = pd.date_range("2020-01-01", periods=160, freq="W")
    data = um.read(frame, id="id", text="text")
    output_directory = tmp_path_factory.mktemp("corpus")
    sweep = um.compare_k(um.MultinomialMixture(1), data, [2, 3, 4], sampler="none", seed=1)
    um.save(sweep, output_directory / "sweep.nc")
    return (
        um.report(sweep, data, output_directory / "report.html", by=["party", "date"]),
        sweep,
        frame,
    )


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    import pyreadstat

    rng = np.random.default_rng(1)
    output_directory = tmp_path_factory.mktemp("survey")
    true_labels = rng.random(300) < 0.35
    answers = 1 + rng.binomial(2, np.where(true_labels, 0.75, 0.25)[:, None], (300, 5))
    frame = pd.DataFrame(answers, columns=[f"q{n}" for n in range(5)]).astype(float)
    values = {1: "never", 2: "sometimes", 3: "often"}
    pyreadstat.write_sav(
        frame,
        output_directory / "survey.sav",
        column_labels={"q0": "Do you <b>vote</b>?"},
        variable_value_labels=dict.fromkeys(frame, values),
    )
    data = um.read(output_directory / "survey.sav")
    sweep = um.compare_k(um.CategoricalMixture(1), data, [1, 2], sampler="gibbs", seed=1)
    return um.report(sweep, data, output_directory / "report.html"), sweep


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    executable_path = BROWSERS[request.param]
    if not executable_path:
        pytest.skip(f"{request.param} is not installed, or URNMIX_FIREFOX does not name it")
    channel = {"channel": "moz-firefox"} if request.param == "firefox" else {}
    with sync_playwright() as driver:
        yield getattr(driver, request.param).launch(executable_path=executable_path, **channel)


@pytest.fixture(params=[1200, 375], ids=["desktop", "phone"])
def open_report(browser, request):
    """Yield a function that opens a report and returns the page.

    Teardown asserts that there was no console message, page error, network request, execution of
    XSS_PAYLOAD or horizontal overflow.
    """
    page = browser.new_page(viewport={"width": request.param, "height": 700})
    events = []

    def record_network_request(page_request):
        if not re.match("file|data|blob", page_request.url):
            events.append(page_request.url)

    page.set_default_timeout(15_000)
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("request", record_network_request)

    def load_page(path, state=""):
        page.goto(f"{path.as_uri()}#{state}")
        page.wait_for_selector("h2")
        return page

    yield load_page
    assert page.evaluate("window.attacked") is None and not events
    assert page.evaluate("document.documentElement.scrollWidth") <= request.param
    page.close()


def download_file(page, button_name, path):
    """Click the button `button_name`, save the downloaded file to `path` and return `path`."""
    if page.context.browser.browser_type.name == "chromium":
        with page.expect_download() as download_info:
            page.get_by_role("button", name=button_name).click()
        download_info.value.save_as(path)
    else:  # Playwright emits no download event in Firefox, so intercept the Blob instead.
        page.evaluate("() => { URL.createObjectURL = (file) => ((window.file = file), '#') }")
        page.get_by_role("button", name=button_name).click()
        path.write_text(page.evaluate("window.file.text()"))
    return path


def test_initial_view_shows_recommended_k_without_technical_terms(open_report, corpus):
    page = open_report(corpus[0])
    fit = corpus[1].fits[4]
    expect(page.locator("h2")).to_have_text("4 clusters (recommended)")
    expect(page.locator("article .badge")).to_have_text([re.compile("solid|shaky")] * 4)
    assert not re.search("elpd|LOO|ICL|nats|ESS", page.inner_text("main"))
    weight_percentages = [
        float(item[:-1]) for item in page.locator("article .share").all_text_contents()
    ]
    np.testing.assert_allclose(weight_percentages, 100 * fit.weights, atol=0.5)
    widths = [
        float(item.get_attribute("width")[:-1]) for item in page.locator(".bar .filled").all()
    ]
    assert len({round(item.bounding_box()["width"]) for item in page.locator(".bar").all()}) == 1
    rates = [float(item[:-1]) for item in page.locator(".bars b").all_text_contents()]
    np.testing.assert_allclose(np.array(widths) * max(rates) / 100, rates, atol=0.11)
    page.click("#tab-compare")
    assert page.locator("td.shaded").count() == 4 * page.locator("th[scope=row]").count() > 40
    page.click("#tab-number")
    assert {"elpd", "gain", "nats", "utility"} <= set(page.locator("dt").all_text_contents())


def test_search_matches_words_and_phrases_and_paginates_all_results(open_report, corpus):
    page = open_report(corpus[0])
    frame = corpus[2]
    queries = {"epa": 1, "clean air": 2, '"clean air"': 1, "depart*": 1, "epart": 0, "(": 1}
    for query, count in queries.items():
        page.fill("#query", query)
        expect(page.locator("#found")).to_have_text(re.compile(f"^{count} documents? found"))
    page.fill("#query", "epa")
    expect(page.locator(".preview")).to_have_text(re.compile("^Opening words.*The EPA ruled"))
    page.fill("#query", "T*")
    page.select_option("#menu-value", label="left")
    expected = frame[frame["text"].str.contains(r"\bt") & (frame["party"] == "left")]
    displayed_ids = []
    while True:
        displayed_ids.extend(page.locator(".id").all_text_contents())
        if not page.get_by_text("Next").count():
            break
        page.get_by_text("Next").click()
    assert sorted(displayed_ids) == sorted(expected["id"]) and len(displayed_ids) > 25
    page.select_option("#menu-cluster", "0")
    in_cluster = corpus[1].fits[4].labels[expected.index] == 0
    expect(page.locator("#found")).to_have_text(re.compile(f"^{in_cluster.sum()} doc"))


def test_documents_expand_to_full_text_and_url_stores_view_state(open_report, corpus):
    page = open_report(corpus[0], "view=documents&order=file")
    for index in (0, 1):
        page.locator("summary").nth(index).click()
    page.reload()
    expect(page.locator(".text:visible")).to_have_text(corpus[2]["text"][:2].tolist())
    assert page.locator(".text .telling").count() > 20
    page.select_option("#menu-order", "borderline")
    supports = [
        int(percentage) for percentage in re.findall(r"support (\d+)%", page.inner_text("main"))
    ]
    assert len(supports) == 25 and supports == sorted(supports) and supports[0] < 100
    page.click("#k-2")
    page.click("#tab-clusters")
    expect(page.locator("article")).to_have_count(2)
    for _ in range(3):
        page.go_back()
    expect(page.locator(".text:visible")).to_have_count(2)


def test_cluster_identity_is_stable_across_k_and_split_links_select_it(open_report, corpus):
    def read_cards():
        return {
            card.locator("h3").text_content(): (
                card.get_attribute("style"),
                card.locator(".label").first.text_content(),
            )
            for card in page.locator("article").all()
        }

    page = open_report(corpus[0])
    cards_at_k4 = read_cards()
    fit = corpus[1].fits[4]
    page.click("#k-3")
    for name, (colour, word) in read_cards().items():
        rates = fit.components[:, list(fit.features).index(word)]
        assert colour == cards_at_k4[name][0] and rates[int(name.split()[1])] > np.median(rates)
    page.click("#tab-number")
    target = page.locator(".splits a").last
    name = target.locator("title").text_content().split(":")[0]
    target.press("Enter")
    expect(page.locator("article.chosen h3")).to_have_text(name)
    expect(page.locator("article.chosen h3")).to_be_in_viewport()
    expect(page.locator("article")).to_have_count(4)


def test_cluster_names_persist_and_can_be_imported_into_result(open_report, corpus, tmp_path):
    page = open_report(corpus[0])
    names = [XSS_PAYLOAD, FORMULA, "Łódź"]
    for index, name in enumerate([*names, "Łódź"]):
        page.locator("input.name").nth(index).fill(name)
    expect(page.locator(".fault").last).to_have_text("Another cluster has this name.")
    page.reload()
    expect(page.locator("h3")).to_have_text([*names, "Cluster 3"])
    table = pd.read_csv(download_file(page, "Export the memberships", tmp_path / "m.csv"))
    assert table["cluster"].tolist() == corpus[1].fits[4].labels.tolist()
    assert table["id"][:2].tolist() == ["'" + FORMULA, XSS_PAYLOAD]
    assert table.groupby("cluster")["name"].first().tolist()[:3] == [
        XSS_PAYLOAD,
        "'" + FORMULA,
        "Łódź",
    ]
    names_path = download_file(page, "Export the names", tmp_path / "n.json")
    result_path = tmp_path / "n.nc"
    arguments = [
        "name",
        corpus[0].with_name("sweep.nc"),
        "--from",
        names_path,
        "--out",
        result_path,
    ]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))
    assert um.load(result_path).fits[4].names == (*names, "3")
    assert XSS_PAYLOAD in um.load(result_path).fits[3].names


def test_prevalence_by_group_and_over_time(open_report, corpus):
    page = open_report(corpus[0], "view=shares")
    expect(page.locator(".label")).to_have_text([XSS_PAYLOAD, "left"] * 4)
    assert page.locator(".interval").count() == 3 * 8
    page.select_option("#menu-by", label="date")
    expect(page.locator(".chart .band")).to_have_count(4)
    page.go_back()
    page.locator(".label a").nth(1).click()
    count = ((corpus[1].fits[4].labels == 0) & (corpus[2]["party"] == "left")).sum()
    expect(page.locator("#found")).to_have_text(f"{count} documents")


def test_focused_element_has_outline_and_is_below_navigation_bar(open_report, corpus):
    page = open_report(corpus[0], "view=documents")
    page.locator("summary").last.focus()
    for _ in range(14):
        page.keyboard.press("Shift+Tab")
        focused = page.locator(":focus")
        navigation_box = page.locator("nav").bounding_box()
        assert focused.bounding_box()["y"] >= navigation_box["y"] + navigation_box["height"]
    assert focused.evaluate("node => getComputedStyle(node).outlineStyle") == "solid"


def test_survey_report_shows_level_comparison_and_diagnostics(open_report, survey):
    page = open_report(survey[0])
    posterior = survey[1].posteriors[2]["posterior"]
    expect(page.locator("tr.item").first).to_have_text("q0 Do you <b>vote</b>?")
    levels = [re.compile(level) for level in ("never", "sometimes", "often")]
    expect(page.locator(".comparison .level")).to_have_text(levels * 5)
    cells = page.locator(".comparison tbody td").all_text_contents()
    displayed = np.array([re.findall(r"\d+", cell) for cell in cells], float).reshape(15, 2, 3).T
    draws = posterior["components"].values.reshape(-1, 2, 15)
    expected = [draws.mean(0), *np.quantile(draws, [0.055, 0.945], 0)]
    np.testing.assert_allclose(displayed, 100 * np.array(expected), atol=1)
    page.click("#tab-checks")
    assert page.locator(".figures .badge").count() >= 3
    expect(page.locator(".methods .label")).to_have_text(["EM", "MCMC"] * 2)
    assert {"R-hat", "ESS", "EM", "MCMC", "ARI"} <= set(page.locator("dt").all_text_contents())


def test_report_of_sixty_mixed_items_without_documents(open_report, tmp_path):
    rng = np.random.default_rng(0)
    true_labels = np.arange(200) % 2
    frame = pd.DataFrame(rng.random((200, 58)) < 0.3 + 0.4 * true_labels[:, None]).add_prefix("q")
    frame = frame.assign(
        bmi=rng.normal(22 + 8 * true_labels), visits=rng.poisson(1 + 9 * true_labels)
    )
    fit = um.fit_em(um.MixedMixture(2, items={"visits": "poisson"}), frame, effort="low", seed=1)
    page = open_report(um.report(fit, frame, tmp_path / "r.html", documents=False))
    expect(page.locator(".comparison tbody")).to_have_count(60)
    means = page.locator("tbody", has_text="bmi").locator("tr", has_text="mean").locator("b")
    np.testing.assert_allclose(sorted(map(float, means.all_text_contents())), [22, 30], atol=0.3)
    assert not page.locator("#query, #tab-documents, .document").count()


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="Poppler is not installed")
@pytest.mark.parametrize("name", ["corpus", "survey"])
def test_printed_pdf_contains_bars_and_model_selection_evidence(browser, name, request, tmp_path):
    if browser.browser_type.name != "chromium":
        pytest.skip("Playwright prints in Chromium only")
    page = browser.new_page()
    page.goto(request.getfixturevalue(name)[0].as_uri())
    page.wait_for_selector("h2")
    bar_count = page.locator(".bar").count()
    path = tmp_path / "report.pdf"
    page.pdf(path=path)
    page.close()
    text = subprocess.check_output(["pdftotext", path, "-"], text=True)
    assert "The evidence in full" in text and "elpd" in text and re.search(r"% \(\d+.\d+\)", text)
    # The rasterized first page must contain the bar colour of the first cluster.
    ppm_image = subprocess.check_output(["pdftoppm", "-r", "40", "-l", "1", path])
    pixels = np.frombuffer(ppm_image.split(b"\n", 3)[3], np.uint8).reshape(-1, 3).astype(int)
    assert bar_count >= 30 and (np.abs(pixels - [60, 145, 193]).max(1) < 6).sum() > 50
