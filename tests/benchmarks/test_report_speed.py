"""How long report.html takes to open and to filter, at 50,000 results beside 500."""

import pytest

from harness.report import page
from harness.report.overview import Overview
from tests.report.browser import chromium
from tests.report.records import large_record

# Done once a frame has been drawn after the change.
FILTER = """() => {
  const select = document.getElementById("dtype");
  select.value = select.value ? "" : "float32";
  select.dispatchEvent(new Event("change"));
  return new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
}"""


@pytest.fixture(scope="module", params=[500, 50_000])
def tab(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_text(page.render(Overview(large_record(request.param))), encoding="utf-8")
    with chromium() as browser:
        tab = browser.new_page()
        tab.goto(path.as_uri())
        yield tab


@pytest.mark.benchmark(group="report.html: open")
def test_open(benchmark, tab):
    benchmark.pedantic(tab.reload, rounds=5)
    assert tab.locator(".cell").count()


@pytest.mark.benchmark(group="report.html: filter")
def test_filter(benchmark, tab):
    benchmark.pedantic(tab.evaluate, [FILTER], rounds=9)
    assert tab.locator(".matrix thead th").all_inner_texts() == ["op", "float32"]
