"""report.html, opened from the disk in headless Chromium."""

import pytest

from harness.report import page
from harness.report.overview import Overview
from tests.extras import require
from tests.report.browser import chromium
from tests.report.records import (
    hostile_record,
    large_record,
    on_empty_tensors,
    partly_checked,
    record,
    result,
)

pytestmark = pytest.mark.slow

REPLAY = "harness replay 'my reports/T_1.pt' --backend kernels.py:Mine"
HEATMAP = {"subject": "the gradient to x", "shape": [2, 4], "cells": [[0, 0.5, 0, 40], [0, 0, 1, 3]]}
RUN = record(
    result(case="long", status="failed", group="tail", saved="T_1.pt", replay=REPLAY, heatmap=HEATMAP),
    result(case="long", status="failed", group="tail", dtype="bfloat16"),
    result(margin=0.02),
    result("relu", margin=0.93),
    result("relu", device="cuda", stale="was wrong at 0"),
    result("det", status="known"),
    result("erf", status="inconclusive"),
    result("fft", status="unsupported", dtype="bfloat16"),
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def expect(browser):
    return require("playwright.sync_api").expect


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a run's page. Afterwards, it must have logged no error and asked for no other file."""
    context = browser.new_context(viewport={"width": 1400, "height": 860}, offline=True)
    tab, path, errors, requests = context.new_page(), tmp_path / "report.html", [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("request", lambda request: requests.append(request.url))

    def open_report(run, baseline=None, started_in=""):
        path.write_text(page.render(Overview(run, baseline), started_in), encoding="utf-8")
        tab.goto(path.as_uri())
        return tab

    yield open_report
    context.close()
    assert (errors, {each.partition("#")[0] for each in requests}) == ([], {path.as_uri()})


def test_a_bug_is_one_card_with_its_heat_map_and_command(opened, expect):
    card = opened(RUN).locator(".bug")
    expect(card).to_have_count(1)
    expect(card).to_contain_text("21 of 3093 elements")
    expect(card.locator(".replay code")).to_have_text(REPLAY)
    areas = card.locator(".grid i").evaluate_all("cells => cells.map((cell) => cell.style.gridArea)")
    assert areas == ["1 / 4", "2 / 4"]
    card.get_by_text("1 more item with the same likely cause").click()
    expect(card.locator(".item")).to_contain_text("softmax-long-bfloat16")


def test_each_backend_and_device_has_a_matrix_whose_cells_open(opened, expect):
    tab = opened(RUN)
    expect(tab.locator(".matrix h2")).to_contain_text(["Mine on cpu", "Mine on cuda"])
    # Signs, not only colours, tell the cells apart.
    expect(tab.locator(".cell")).to_have_text(["✕1/2", "✕1", "?1", "K1", "✓1", "U1", "✓1"])
    tab.get_by_label("softmax, float32: 1 failed, 1 passed").click()
    expect(tab.locator("#panel .item .id")).to_contain_text(["softmax-long-float32", "softmax-plain-float32"])
    expect(tab.locator("#panel .replay")).to_be_visible()


def test_each_kind_of_result_has_a_tab_of_its_own(opened, expect):
    tab = opened(RUN, baseline=record(result(case="long")))
    for name, text in {
        "Changes": "Newly failing",
        "Known": "the reason for known",
        "Stale": "was wrong at 0",
        "Inconclusive": "the reason for inconclusive",
        "Unsupported": "the reason for unsupported",
    }.items():
        tab.locator(".tab", has_text=name).click()
        expect(tab.locator("#panel")).to_contain_text(text)
    tab.locator(".tab", has_text="Passed").click()
    expect(tab.locator("#panel .item .gauge")).to_contain_text(["93%", "10%", "2%"])


def test_filters_combine(opened, expect):
    tab = opened(RUN)
    tab.select_option("#dtype", "bfloat16")
    expect(tab.locator(".op")).to_have_text(["softmax", "fft"])
    tab.select_option("#status", "unsupported")
    expect(tab.locator(".op")).to_have_text(["fft"])
    tab.select_option("#status", "")
    tab.select_option("#dtype", "")
    tab.fill("#text", "3093 FLOAT32")
    expect(tab.locator("#shown")).to_have_text("1 of 8 items")
    tab.select_option("#target", "Mine on cuda")
    expect(tab.locator("#panel")).to_have_text("Nothing to show.")


def test_a_view_outlasts_a_reload_and_back_undoes_each_step(opened, expect):
    tab = opened(RUN)
    tab.locator(".tab", has_text="Passed").click()
    tab.fill("#text", "relu")
    expect(tab.locator("#shown")).to_have_text("2 of 8 items")
    tab.select_option("#target", "Mine on cpu")
    tab.locator("#panel summary").click()
    tab.reload()
    expect(tab.locator(".item[open]")).to_contain_text("relu-plain-float32-Mine-cpu")
    expect(tab.locator(".tab[aria-current=true]")).to_have_text("Passed 1")
    for text, shown in [("relu", 2), ("", 8)]:
        tab.go_back()
        expect(tab.locator("#shown")).to_have_text(f"{shown} of 8 items")
        assert (tab.input_value("#text"), tab.input_value("#target")) == (text, "")


def test_the_controls_agree_with_the_view_on_coming_back_from_another_page(opened, expect):
    tab = opened(RUN)
    tab.select_option("#dtype", "bfloat16")
    tab.get_by_label("fft, bfloat16").click()
    tab.goto("about:blank")
    tab.go_back()
    expect(tab.locator("#shown")).to_have_text("2 of 8 items")
    expect(tab.locator("#dtype")).to_have_value("bfloat16")
    expect(tab.locator(".selected")).to_have_text("U1")


def test_each_failure_has_a_link(opened, expect):
    tab = opened(RUN)
    tab.locator(".bug .link").click()
    tab.reload()
    expect(tab.locator("#panel .item[open] .replay code")).to_have_text(REPLAY)
    tab.goto(tab.url.replace("float32", "float8"))
    expect(tab.locator("#panel")).to_contain_text("no such item")
    tab.get_by_text("Back to failures").click()
    tab.get_by_text("1 more item").click()
    tab.locator(".item > summary").click()
    tab.reload()
    expect(tab.locator(".bug .item[open]")).to_contain_text("softmax-long-bfloat16")


def test_a_pass_that_left_something_out_is_counted_marked_and_found(opened, expect):
    tab = opened(record(partly_checked("relu"), result("gelu")))
    expect(tab.locator(".cell")).to_have_text(["✓1", "✓1*"])
    tab.get_by_text("1 only partly checked").click()
    expect(tab.locator(".group .reason")).to_have_text(
        [
            "warning: the cache was not compared",
            "unsupported check: second-order",
            "excused variant: values/zeros",
            "refused variant: layout/transposed",
            "unchecked variant: state/flags",
        ]
    )
    tab.select_option("#status", "refused variant")
    tab.locator(".op").click()
    for text in (
        "partly checked",
        "needs contiguous input",
        "allowing for ties",
        "excused zeros",
        "Warning: the cache",
    ):
        expect(tab.locator(".item")).to_contain_text(text)


def test_the_header_and_a_card_explain_themselves(opened, expect):
    def cut_off(length, **more):
        heatmap = {"shape": [2, length], "cells": [[0, 1e6]], "starts": [0, 1024]} | more
        return result(case=f"n{length}", status="failed", group="tail", heatmap=heatmap, replay=REPLAY)

    tab = opened(record(cut_off(1031, worst=2e13), cut_off(1500), finished="2027-01-05T10:15:00+01:00"))
    expect(tab.locator("header")).to_contain_text("2 failures, 1 likely cause")
    expect(tab.locator("time")).to_have_text("2027-01-05 09:15 UTC")
    expect(tab.locator(".onset")).to_have_text("2 of 2 items first go wrong at index 1,024 of the last axis")
    tab.get_by_text("Every check").click()
    for text in ("to 2e+13", "Run it in the folder where", "would catch: the smallest"):
        expect(tab.locator(".bug")).to_contain_text(text)
    tab.get_by_text("1 more item").click()
    tab.locator(".item > summary").click()
    expect(tab.locator(".item .key")).to_contain_text("at least 1e+6")


def test_search_takes_names_and_whole_words(opened, expect):
    wrong = result("sin", status="failed", message="got 1, expected 2", dtype="bfloat16")
    tab = opened(record(wrong, result("exp", dtype="float16"), result("expand"), result("conv2d")))
    for text, ops in [
        ("exp", ["exp"]),
        ("bf16", ["sin"]),
        ("float16", ["exp"]),
        ("expected", ["sin"]),
        ("conv fp32", ["conv2d"]),
        ("( constructor", []),
    ]:
        tab.fill("#text", text)
        expect(tab.locator(".op")).to_have_text(ops)
    tab.select_option("#status", "failed")
    tab.get_by_text("Clear filters").click()
    expect(tab.locator("#shown")).to_have_text("4 of 4 items")
    assert (tab.input_value("#text"), tab.input_value("#status")) == ("", "")


def test_a_pass_on_empty_tensors_has_no_tick(opened, expect):
    tab = opened(record(result("exp"), on_empty_tensors("neg")))
    expect(tab.locator(".cell")).to_have_text(["✓1", "N1"])
    expect(tab.locator(".tab")).to_have_text(["Passed 1", "No numbers 1"])
    expect(tab.locator("h1")).to_contain_text("1 passed, 1 with no number compared")
    tab.get_by_title("neg", exact=True).click()
    expect(tab.locator(".checks")).to_contain_text("shapes checked, no number compared")
    assert "✓" not in tab.inner_text("#panel")


def test_an_op_opens_a_saved_failure_and_an_unsaved_one_leads_to_it(opened, expect, tmp_path):
    saved = {"saved": f"{tmp_path.name}/failures/softmax/T_1.pt", "replay": REPLAY}
    nan = [{"check": "gradient", "tensor": "gradient of x", "kind": "nan", "size": 1}]
    unsaved = result(case="a", status="failed", group="tail", margin=None, symptoms=nan)
    tab = opened(record(unsaved, result(case="b", status="failed", group="tail", margin=61.5, **saved)))
    tab.locator(".op").click()
    for text in ("softmax-b-", "62\u00d7", f"Run it in {tmp_path.parent}"):
        expect(tab.locator(".item[open]")).to_contain_text(text)
    tab.locator(".item:not([open]) > summary").click()
    expect(tab.locator(".checks").last).to_contain_text("infinite")
    tab.locator(".fellow a").click()
    expect(tab.locator("#panel .item .id")).to_have_text(["softmax-b-float32-Mine-cpu"])


def test_filters_the_chosen_op_and_the_theme_are_kept(opened, expect):
    tab = opened(record(*RUN.results, partly_checked("gelu")))
    tab.get_by_title("softmax", exact=True).click()
    tab.select_option("#dtype", "bfloat16")
    expect(tab.locator("#panel .item .id")).to_have_text(["softmax-long-bfloat16-Mine-cpu"])
    tab.get_by_text("Link", exact=True).click()
    tab.get_by_text("Back to failures").click()
    expect(tab.locator("#dtype")).to_have_value("bfloat16")
    tab.get_by_text("Clear filters").click()
    tab.fill("#text", "ties")
    expect(tab.locator(".op")).to_have_text(["gelu"])
    tab.click("#theme")
    tab.reload()
    assert tab.evaluate("document.documentElement.style.colorScheme") == "dark"


def test_the_browsers_back_after_a_link_keeps_the_filters_and_the_op(opened, expect):
    tab = opened(RUN)
    tab.select_option("#dtype", "bfloat16")
    tab.get_by_title("softmax", exact=True).click()
    tab.get_by_text("Link", exact=True).click()
    tab.go_back()
    expect(tab.locator("#dtype")).to_have_value("bfloat16")
    expect(tab.locator(".selected")).to_have_text("softmax")


def test_an_allowance_that_excused_a_variant_is_found(opened, expect):
    tab = opened(record(result(), partly_checked("gelu")))
    tab.fill("#text", "singular-point")
    expect(tab.locator(".op")).to_have_text(["gelu"])


def test_an_op_opens_a_saved_failure_before_a_graver_one_that_was_not_saved(opened, expect):
    tab = opened(record(result(status="crashed"), result(case="b", status="failed", replay=REPLAY)))
    tab.locator(".op").click()
    expect(tab.locator(".item[open] .replay code")).to_have_text(REPLAY)


@pytest.mark.parametrize(
    ("out", "rest"),
    [("/elsewhere", ""), ("../up", ""), ("out", ", or in a copy of it that holds out/failures/")],
)
def test_a_command_names_its_folder_wherever_the_report_lies(opened, expect, out, rest):
    failed = result(status="failed", saved=f"{out}/failures/softmax/T_1.pt", replay=REPLAY)
    tab = opened(record(failed), started_in="/my project")
    expect(tab.locator(".replay + .help")).to_have_text(f"Run it in /my project{rest}")


def test_no_figure_is_blank_or_rounded_to_the_other_side_of_the_bound(opened, expect):
    shown = {1.004: "just over 1\u00d7", 0.4: "beyond the bound", None: "not measured"}
    failed = [result(f"op{at}", status="failed", margin=margin) for at, margin in enumerate(shown)]
    tab = opened(record(*failed, result("op3", margin=0.998)))
    for at, text in enumerate([*shown.values(), ">99%"]):
        tab.get_by_title(f"op{at}", exact=True).click()
        expect(tab.locator(".checks td").nth(1)).to_have_text(text)
    expect(tab.locator("summary .gauge")).to_have_text(">99% of its bound")


def test_a_card_gives_each_clue_once_and_no_multiple_of_a_bound_of_zero(opened, expect):
    clues = {"message": "it is wrong\n  at large x\n  in the tail", "hint": "at large x; in the tail"}
    card = opened(record(result(status="failed", heatmap=HEATMAP | {"worst": None}, **clues))).locator(".bug")
    expect(card.locator(".key")).to_contain_text("off where it must be exact")
    assert card.inner_text().count("in the tail") == 1


def test_a_phone_shows_every_caveat_and_a_level_histogram(opened):
    tab = opened(record(result(), not_run={f"device {at}": "it is missing" for at in range(12)}))
    tab.set_viewport_size({"width": 375, "height": 800})
    assert tab.locator("#caveats").evaluate("node => node.scrollHeight - node.clientHeight") == 0
    feet = tab.locator(".column").evaluate_all(
        "bars => bars.map((bar) => bar.getBoundingClientRect().bottom)"
    )
    assert len(feet) == 10 and len(set(feet)) == 1
    assert tab.evaluate("document.documentElement.scrollWidth") == 375


def test_copied_resets(opened, expect):
    copy = opened(RUN).locator(".replay button")
    copy.click()
    expect(copy).to_have_text("Copied")
    expect(copy).to_have_text("Copy")


def test_a_keyboard_reaches_the_results_in_a_few_stops(opened, expect):
    tab = opened(large_record(3000))
    for _ in range(14):
        tab.keyboard.press("Tab")
    expect(tab.locator("#results :focus")).to_have_count(1)
    tab.locator(".op").first.focus()
    for key in ("ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        tab.keyboard.press(key)
    expect(tab.locator("tbody tr:nth-child(2) > :nth-child(3) > .selected:focus")).to_have_count(1)
    tab.keyboard.press("Tab")
    expect(tab.locator(".tab").first).to_be_focused()
    tab.locator("#skip").press("Enter")
    expect(tab.locator("#panel")).to_be_focused()


def test_an_empty_run_opens(opened, expect):
    expect(opened(record()).locator("h1")).to_have_text("NOTHING VERIFIED no items")


def test_any_name_or_message_stays_text(opened, expect):
    tab = opened(hostile_record(), baseline=record(result()))
    views = tab.locator(".cell, .tab")
    for index in range(views.count()):
        views.nth(index).click()
        while (closed := tab.locator("#panel details:not([open]) > summary")).count():
            closed.first.click()
        assert (tab.locator("img").count(), tab.locator("script").count()) == (0, 2)
        assert not set(tab.inner_text("body")) & set("\x00\x1b\u202e")
    expect(tab.locator(".op")).to_contain_text(["</script><!--<script><img src=x", "__proto__"])
    assert "{{ 7 * 7 }}" in tab.inner_text("#caveats")


# The least WCAG contrast of any text against what lies behind it.
WORST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => (value / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) =>
    (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const texts = [...document.body.querySelectorAll("*")].filter((node) =>
    node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim()));
  return Math.min(...texts.map((node) => {
    const ratio = luminance([getComputedStyle(node).color]) / luminance(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def test_it_reads_in_light_and_dark(opened):
    tab, backgrounds = opened(RUN), []
    background = "getComputedStyle(document.body).backgroundColor"
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        assert tab.evaluate(WORST_CONTRAST) >= 4.5
        backgrounds.append(tab.evaluate(background))
    tab.click("#theme")
    assert tab.evaluate(background) == backgrounds[0] != backgrounds[1]


def test_it_fits_a_phone(opened):
    tab = opened(RUN)
    tab.set_viewport_size({"width": 390, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("width", [390, 1050])
def test_remarks_and_the_dtype_header_stay_readable_on_a_narrow_screen(opened, expect, width):
    tab = opened(record(partly_checked("aaa"), *large_record(1500, ops=100).results))
    tab.set_viewport_size({"width": width, "height": 800})
    tab.get_by_title("aaa", exact=True).click()
    assert tab.locator(".remarks", has_text="contiguous").bounding_box()["width"] > 250
    assert tab.locator("#panel").evaluate("node => node.scrollWidth - node.clientWidth") == 0
    tab.locator(".op").last.scroll_into_view_if_needed()
    expect(tab.locator(".matrix thead th").nth(1)).to_be_in_viewport()


def test_of_50000_results_only_what_is_on_show_is_drawn(opened, expect):
    run = large_record(50_000)
    tab = opened(run)
    expect(tab.locator("#shown")).to_have_text("50,000 of 50,000 items")
    assert tab.locator("#matrices").evaluate("node => node.scrollWidth - node.clientWidth") == 0
    tab.locator(".tab", has_text="Passed").click()
    tab.locator("#panel .more").click()
    expect(tab.locator("#panel .item")).to_have_count(100)
    assert tab.locator("*").count() < 15_000
    tab.fill("#text", "op117-")
    matching = sum(each.op == "op117" for each in run.results)
    expect(tab.locator("#shown")).to_have_text(f"{matching} of 50,000 items")
