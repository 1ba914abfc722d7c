"""Drives the page in headless Chromium. Every test also fails on a console error or a request."""

import math
import random
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from orchestrator.definitions import Fix, Forecast, Gpu
from orchestrator.judging.comparison import compare
from orchestrator.judging.results import Results
from orchestrator.reports.html import render, render_comparison
from orchestrator.workers.schema.fingerprints import Mark, Marks
from orchestrator.workers.schema.records import (
    Check,
    Fault,
    Finding,
    Layer,
    Measurements,
    Reach,
    Series,
    UpdateCheck,
    Watched,
)
from orchestrator.workers.schema.spikes import Spike
from tests.orchestrator.tracking.sweeps import OVERFLOW, overflowed, stalling, stored, trained, trial

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
BROKEN = trial("fp16-mixed")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    page, complaints = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), []
    file = tmp_path / "report.html"
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on(
        "request", lambda request: request.url.startswith(file.as_uri()) or complaints.append(request.url)
    )

    def opened(store, width=1400, height=900):
        page.set_viewport_size({"width": width, "height": height})
        file.write_text(store if isinstance(store, str) else render(Results(store)), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield opened
    page.close()
    assert complaints == []


def every_kind(folder):
    """Returns the store, and words that each trial's pane must show."""
    growing = trained(60, layers=[Layer("head", "float16", 6900.0)])
    growing.activation_peaks = {"head": Series([*range(60)], [1000.0 + 100 * step for step in range(60)])}
    long_run = trained(5000)
    long_run.losses[1234], long_run.grad_norms[4321], long_run.applied[4321] = 1e6, math.inf, False
    unsupported = Fault("dtype_mismatch", "head", "linear")
    cases = [
        (trial(), trained(data_source="generated tones"), ["stable", "trained on generated tones"]),
        (trial("bf16-mixed"), trained(peak=3_000_000), ["stable", "band: twin ± 0.05"]),
        (BROKEN, overflowed(), ["broken", "non-finite, first at step 3", "Verified by training again"]),
        (
            trial("bf16-true"),
            Measurements("failed", fault=unsupported),
            ["No step finished", "No fix was found"],
        ),
        (trial("fp16-true"), overflowed(replace(OVERFLOW, step=0)), ["broken", "orchestrate fix"]),
        (trial("tf32"), Measurements("skipped", "It needs a GPU."), ["skipped", "It needs a GPU."]),
        (
            trial("bf16-master"),
            Measurements("error", "Lost.", "Traceback: here"),
            ["error", "with its traceback, is in logs/"],
        ),
        (trial("fp16-master"), None, ["unfinished"]),
        (trial("bf16-mixed", wrap="fsdp"), trained(), ["inconclusive"]),
        (trial(wrap="checkpoint"), trained(1), ["stable"]),
        (trial("bf16-mixed", wrap="checkpoint"), trained(1, skip_fault=OVERFLOW), ["degraded"]),
        (trial(recipe="growing"), trained(60), ["stable"]),
        (trial("fp16-mixed", "growing"), growing, ["overflows at about step 645 (predicted)"]),
        (trial(recipe="long"), trained(5000), ["5,000 steps, thinned"]),
        (trial("fp16-mixed", "long"), long_run, ["non-finite, first at step 4,321", "1e+6"]),
        (trial(recipe="rates", **{"train.lr": 0.1}), trained(offset=1.0), ["LR sensitivity0.5"]),
        (trial(recipe="rates", **{"train.lr": 0.01}), trained(), ["CPU step time, not GPU speed10 ms"]),
    ]
    store = stored(folder, [(one, measured) for one, measured, _ in cases])
    store.save_fix(BROKEN.id, Fix(["layers.1.down"], ["fp32_modules=[layers.1.down]"], True, seeds=[0, 1]))
    store.save_fix(trial("bf16-true").id, Fix(tried=["fp32 modules"]))
    return store, {one.id: words for one, _, words in cases}


def test_a_click_on_a_broken_cell_shows_its_module_source_curve_and_fix(show, tmp_path):
    page = show(every_kind(tmp_path / "sweep")[0])
    pane = page.locator("#trial")
    page.keyboard.press("Escape")
    expect(pane).to_be_hidden()
    page.locator("#matrix .broken", has_text="overflow").first.click()
    expect(pane.locator(".fault")).to_contain_text("overflow in layers.1.down")
    expect(pane.locator(".fault code")).to_have_text("model.py:14")
    expect(pane.locator(".fix code")).to_have_text("'fp32_modules=[layers.1.down]'")
    expect(pane.locator("svg").first.locator(".nonfinite path")).to_have_count(1)
    expect(pane).to_contain_text("fp16 overflows above 65,504")
    pane.locator("svg").last.hover()
    expect(pane.locator("svg").last).to_contain_text("RMS: 10.24")
    page.locator("#tradeoffs svg a", has_text="★").first.click()
    expect(pane.locator("h2")).to_have_text("net bf16-mixed")
    advice = page.locator("#advice tbody tr").first
    expect(advice).to_contain_text("25% less than fp32")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    advice.get_by_text("Copy").click()
    expect(advice).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "precision=bf16-mixed wrap=none"


def test_every_kind_of_trial_opens_and_says_what_happened(show, tmp_path):
    store, expected = every_kind(tmp_path / "sweep")
    page = show(store)
    for name, phrases in expected.items():
        page.locator(f'#matrix a[href="#{name}"]').dispatch_event("click")
        expect(page.locator("#trial")).to_contain_text(f"Trial {name}")
        text = page.locator("#trial").text_content()
        assert [phrase for phrase in phrases if phrase not in text] == []
    expect(page.locator("#tradeoffs svg")).to_have_count(4)


def test_a_users_text_stays_text(show, tmp_path):
    names = [
        "<script>",
        "=1+1",
        "</script><img src=x onerror=alert(1)>",
        "<!--{{ 7 * 7 }}\"'&amp;",
        "__proto__",
    ]
    outcomes = []
    for name in names:
        fault = Fault("overflow", name, name, source=name, message=name, step=2)
        twin = trained(data_source=name, warnings=[name], layers=[Layer(name, "float32", 1.0)])
        twin.findings = [
            Finding("future", name, name, module=name, source=name, reach=Reach(name, [0], ["x"]))
        ]
        twin.spikes = [Spike(3, message=name, cure=name, module=name)]
        outcomes += [
            (trial(recipe=name, key=name), twin),
            (trial("fp16-true", name, key=name), overflowed(fault)),
        ]
    page = show(stored(tmp_path / "sweep", outcomes, name=names[2]))
    expect(page.locator("header")).to_contain_text(f"from the config {names[2]}")
    expect(page.locator("h1")).to_contain_text("Sweep of <script>, =1+1")
    expect(page.locator(".finding h3 a")).to_have_text([f"future in {name}" for name in names])
    expect(page.locator("#matrix tbody th b")).to_have_text(names)
    expect(page.locator("#tradeoffs h3")).to_have_text(names)
    for name, cell in zip(names, page.locator("#matrix .broken").all(), strict=True):
        cell.click()
        expect(page.locator(".fault h3")).to_have_text(f"overflow in {name}")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 3


def test_a_large_matrix_folds_filters_and_shows_its_worst_seed(show, tmp_path):
    outcomes = [
        (
            trial(mode, seed=seed, depth=depth),
            overflowed() if (mode, seed, depth) == ("fp16-mixed", 1, 7) else trained(),
        )
        for depth in range(32)
        for mode in ("fp32", "fp16-mixed")
        for seed in (0, 1)
    ]
    page = show(stored(tmp_path / "sweep", outcomes))
    cells = page.locator("#matrix .cell:visible")
    expect(page.locator(".tally td")).to_have_text(["✓ 32 stable", "✓ 31✕ 1"])
    expect(cells).to_have_count(0)
    page.locator(".tally button").click()
    expect(cells).to_have_count(64)
    page.locator("#only-trouble").check()
    expect(cells).to_contain_text(["stable 2/2", "broken 1/2"])
    page.locator("#figure").select_option(label="Final loss")
    expect(cells.locator("small")).to_have_text(["1.348", "nan"])
    page.locator("#trial nav").get_by_text("seed 0").click()
    expect(page.locator("#trial p").first).to_contain_text("Tracked its fp32 twin")
    page.locator("#only-trouble").uncheck()
    page.locator("#filter").fill("net depth=31")
    expect(cells).to_have_count(2)


def one_row(folder, modes=("bf16-mixed", "bf16-true")):
    """A row that has a broken trial with a fix, above a healthy row."""
    outcomes = [(trial(mode), trained()) for mode in ("fp32", *modes)]
    store = stored(folder, [*outcomes, (BROKEN, overflowed()), (trial(recipe="other"), trained())])
    store.save_fix(BROKEN.id, Fix(["layers.1.down"], ["fp32_modules=[layers.1.down]"], True))
    return store


def right_edge(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"]


def test_a_keyboard_moves_into_an_opened_trial_scrolls_it_and_comes_back(show, tmp_path):
    page = show(one_row(tmp_path / "sweep"), width=900, height=500)
    pane, cell = page.locator("#trial"), page.locator("#matrix .broken")
    cell.press("Enter")
    expect(pane).to_be_focused()
    behind = page.evaluate("scrollY")
    page.keyboard.press("PageDown")
    expect(pane.locator(".fault")).not_to_be_in_viewport()
    assert page.evaluate("scrollY") == behind
    page.keyboard.press("Tab")
    expect(pane.get_by_text("Close")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(pane.get_by_text("open its twin")).to_be_focused()
    page.keyboard.press("Tab")
    expect(pane.get_by_text("Close")).to_be_focused()
    page.keyboard.press("Enter")
    expect(cell).to_be_focused()
    expect(page.locator("#tradeoffs svg a").first).to_have_attribute("aria-label", re.compile("^net "))
    expect(page.locator("#tradeoffs svg a:not([tabindex='-1'])")).to_have_count(0)


def test_a_phone_keeps_overrides_whole_row_names_in_place_and_the_fix_in_sight(show, tmp_path):
    page = show(one_row(tmp_path / "sweep", ("bf16-mixed", "bf16-true", "bf16-master")), width=420)
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    for code in (page.locator("#advice code").first, page.locator("#troubles code")):
        assert code.bounding_box()["height"] < 20 and right_edge(code) <= 420
    page.locator("#matrix .cell").nth(4).scroll_into_view_if_needed()
    assert page.locator("#verdicts .scrolls").evaluate("box => box.scrollLeft") > 0
    expect(page.locator("#matrix tbody th").first).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize(
    "modes",
    [
        ("bf16-mixed", "bf16-true"),
        ("tf32", "bf16-mixed", "bf16-true", "fp16-true", "bf16-master", "fp16-master"),
    ],
)
def test_a_laptop_shows_the_whole_matrix_beside_a_trial_whose_close_button_stays(show, tmp_path, modes):
    page = show(one_row(tmp_path / "sweep", modes), width=1280, height=720)
    expect(page.locator("#trial h2")).to_have_text("net fp16-mixed")
    assert right_edge(page.locator("#matrix")) <= right_edge(page.locator("#verdicts"))
    page.locator("#trial").evaluate("pane => pane.scrollTop = pane.scrollHeight")
    expect(page.locator("#trial .fault")).not_to_be_in_viewport()
    expect(page.get_by_text("Close", exact=True)).to_be_in_viewport()


def test_print_has_every_row_and_chart_and_no_open_trial(show, tmp_path):
    page = show(stored(tmp_path / "sweep", [(trial(recipe=f"r{n}"), trained()) for n in range(28)]), 1200)
    expect(page.locator("#trial")).to_be_visible()
    assert page.locator("#tradeoffs svg").count() < 28
    page.pdf()
    expect(page.locator("#tradeoffs svg")).to_have_count(28)
    page.emulate_media(media="print")
    expect(page.locator("#trial")).to_be_hidden()
    assert page.locator("#verdicts .scrolls").evaluate("box => box.scrollHeight == box.clientHeight")


def test_the_address_holds_the_view_through_a_shared_link_and_back(show, tmp_path):
    page = show(one_row(tmp_path / "sweep"))
    assert page.url.endswith(f"#{BROKEN.id}")
    page.locator("#figure").select_option(label="Final loss")
    page.locator("#filter").fill("net fp32")
    page.locator("#matrix .stable").first.click()
    link = page.url
    for come_back in (page.go_back, lambda: page.goto(link)):
        page.goto("about:blank")
        come_back()
        expect(page.locator("#trial h2")).to_have_text("net fp32")
        expect(page.locator("#figure")).to_have_value("final_loss")
        expect(page.locator("#filter")).to_have_value("net fp32")
        expect(page.locator("#matrix tbody th:visible")).to_have_text(["net"])
        expect(page.locator("#matrix .cell small").first).to_have_text("1.348")
    page.goto(link.partition("#")[0] + "#0ddba11&show=nothing")
    expect(page.locator("#trial")).to_contain_text("This report has no trial 0ddba11")
    expect(page.locator("#matrix .cell small").first).to_have_text("4 MB")


def test_the_filter_finds_modes_and_modules_whatever_the_cells_show(show, tmp_path):
    page = show(one_row(tmp_path / "sweep"))
    page.locator("#figure").select_option(label="Headroom")
    expect(page.locator("#meaning")).to_contain_text("largest value over the largest activation")
    for typed, rows, cells in [
        ("BF16", ["net"], 2),
        ("layers.1.down", ["net"], 1),
        ("overflow", ["net"], 1),
        ("stable", ["net", "other"], 4),
        ("bf16 broken", [], 0),
        ("fp32 broken", [], 0),
        ("fp32_modules", ["net"], 1),
        ("wrap=none fp16", ["net"], 1),
    ]:
        page.locator("#filter").fill(typed)
        expect(page.locator("#matrix tbody th:visible")).to_have_text(rows)
        expect(page.locator("#matrix .cell:not(.unmatched)")).to_have_count(cells)
        expect(page.get_by_text("Nothing matches")).to_be_visible(visible=not rows)


def long_pair():
    """A twin with noisy batches, and a trial that climbs above it from step 100."""
    draw, twin, own = random.Random(0), trained(1500), trained(1500)
    twin.losses = [2 + 5 * math.exp(-step / 250) + draw.gauss(0, 0.25) for step in range(1500)]
    own.losses = [loss + min(max(step - 100, 0) / 2000, 0.45) for step, loss in enumerate(twin.losses)]
    return twin, own


def test_a_long_loss_is_two_smooth_curves_whose_tooltip_has_both_values(show, tmp_path):
    twin, own = long_pair()
    page = show(stored(tmp_path / "sweep", [(trial(), twin), (trial("bf16-true"), own)]))
    chart = page.locator("#trial svg").first
    for line in (".own path", ".twin path"):
        assert chart.locator(line).evaluate("path => path.getTotalLength() / path.getBBox().width") < 1.2
    chart.hover()
    expect(chart).to_contain_text("twin: ")
    step, ours, theirs = re.search(r"step (\d+): ([\d.]+)\W*twin: ([\d.]+)", chart.text_content()).groups()
    expected = [own.losses[int(step)], twin.losses[int(step)]]
    assert [float(ours), float(theirs)] == pytest.approx(expected, rel=1e-5)


def test_lost_updates_are_charted_at_their_own_steps_but_not_for_fp32(show, tmp_path):
    twin, own = long_pair()
    own.update_checks = [UpdateCheck(step, step / 2000, True, "head", 0.9) for step in (0, 96, 750, 1400)]
    twin.update_checks = [UpdateCheck(0, 0.0, True, "head", 0.0)]
    page = show(stored(tmp_path / "sweep", [(trial(), twin), (trial("bf16-true"), own)]))
    chart = page.locator("#trial svg:has(.probes)")
    expect(chart.locator(".probes circle")).to_have_count(4)
    chart.hover()
    expect(chart).to_contain_text("step 750: 37.5% lost")
    page.get_by_text("open its twin").click()
    expect(page.locator("#trial")).not_to_contain_text("Lost updates")


def test_the_step_where_a_run_parts_from_its_twin_is_marked(show, tmp_path):
    (twin, own), parting = long_pair(), trial("bf16-true")
    store = stored(tmp_path / "sweep", [(trial(), twin), (parting, own)])
    for replica in range(1, 4):
        store.save(replace(trial(), spec=replace(trial().spec, replica=replica)), twin)
    step = Results(store).by_id[parting.id].metrics["parted_at"]
    chart = show(store).locator("#trial svg").first
    expect(chart).to_contain_text(f"parts at step {step}")
    mark, curve = (
        chart.locator(part).evaluate("part => { const { x, width } = part.getBBox(); return { x, width }; }")
        for part in (".parted", ".steps")
    )
    assert (mark["x"] - curve["x"]) / curve["width"] == pytest.approx(step / 1499, abs=0.01)


def test_an_outlook_shows_in_its_cell_its_list_and_its_trial(show, tmp_path):
    outcomes = [
        (trial(), trained()),
        (trial("bf16-true"), stalling(peak=1000)),
        (trial(recipe="b"), trained()),
    ]
    page = show(stored(tmp_path / "sweep", outcomes))
    expect(page.locator("#matrix .outlook")).to_have_text("✓ stable ! later: stalled")
    expect(page.locator(".counts .verdict")).to_have_text(["✓ 2 stable", "! 1 outlook"])
    expect(page.locator("#outlooks a")).to_have_text("stalled in head")
    expect(page.locator("#trial .outlook")).to_contain_text("60% of its updates")
    expect(page.locator("#trial")).to_contain_text("orchestrate fix")
    expect(page.locator("#advice code").first).to_have_text("precision=fp32 wrap=none")
    page.locator("#only-trouble").check()
    expect(page.locator("#matrix tbody th:visible")).to_have_text(["net"])


def test_a_watched_run_is_drawn_at_its_real_steps_and_gets_no_advice(show, tmp_path):
    own = replace(trial("bf16-mixed"), watched=True, twin=None)
    measured = trained(1500, watched=Watched(steps=12_000, stride=8, ended=True))
    measured.losses[1000] = math.nan
    store = stored(tmp_path / "sweep", [(own, measured)])
    store.save_fix(own.id, Fix(overrides=["fp32_modules=[a]"], verified=True, proof="Replayed one step."))
    page = show(store)
    expect(page.locator("#trial")).to_contain_text("non-finite, first at step 8,000")
    expect(page.locator("#trial .fix")).to_contain_text("Replayed one step.")
    shown = page.locator("body").inner_text()
    assert "Watched." in shown and not re.search("[Ee]mulated|What to use", shown)


def test_findings_lead_the_page_once_for_each_recipe_and_a_leak_is_drawn_at_its_real_places(show, tmp_path):
    reach = Reach("position", [0, 1, 2, 510, 511], ["ox...", "oox..", "ooo..", "oooox", "ooooo"])
    leak = Finding(
        "future", "It sees ahead.", "Pad on the left.", module="conv", source="m.py:7", reach=reach
    )
    found = {"findings": [Finding("rows", "Rows mix.", "None.", "note"), leak]}
    skipped = [Check("finite", "passed"), Check("gradients", "skipped", "There was no room.")]
    spike = Spike(7, before=1.5, loss=9.0, cause="rows", message="Row 3 did it.", cure="Drop it.")
    lower = trained(offset=-0.5, checks=skipped, spikes=[spike], **found)
    page = show(stored(tmp_path / "sweep", [(trial(), trained(**found)), (trial("bf16-mixed"), lower)]))
    expect(page.locator("#overview section").first).to_have_id("findings")
    expect(page.locator(".finding h3")).to_have_text(["fault future in conv", "note rows"])
    expect(page.locator(".finding").first).to_contain_text(
        re.compile(r"m\.py:7\s+It sees ahead.\s+Cure: Pad")
    )
    expect(page.locator(".reach .forbidden path")).to_have_count(3)
    page.locator(".reach .forbidden path").last.hover()
    expect(page.locator(".reach svg")).to_contain_text(
        re.compile(r"position 510\W*input position 511 reaches it, and")
    )
    expect(page.locator("#skipped a")).to_have_text("gradients: There was no room.")
    page.locator("#spikes a", has_text="At step 7 the loss spiked from 1.5 to 9").click()
    expect(page.locator("#trial .spike")).to_contain_text("Row 3 did it.Cure: Drop it.")
    expect(page.locator("#trial .spiked text")).to_have_count(1)
    expect(page.locator("#trial")).to_contain_text("a lower loss is no fault")


def copied(page, where):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator(where).get_by_text("Copy", exact=True).click()
    expect(page.locator(where)).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_a_healed_run_says_so_and_its_copied_line_runs_in_a_script(show, tmp_path):
    own = replace(trial("fp16-mixed"), watched=True, twin=None)
    measured = overflowed(replace(OVERFLOW, module="0"))
    measured.watched = Watched(steps=4, ended=True, healed_at=3)
    store = stored(tmp_path / 'a "watched" run', [(own, measured)])
    store.save_text("plans/p.json", '{"format": 1, "precision": "fp16-mixed", "fp32_modules": ["0"]}')
    store.save_fix(own.id, Fix(["0"], ["fp32_modules=[0]"], True, plan="plans/p.json", proof="Replayed."))
    page = show(store)
    expect(page.locator(".counts .verdict")).to_have_text(["✚ 1 healed"])
    expect(page.locator("section.healed")).to_contain_text("Healed at step 3")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Identity())
    exec(copied(page, "section.healed"), {"model": model})
    with torch.autocast("cpu", torch.float16):
        assert model[0](torch.ones(2)).dtype is torch.float32


def test_each_trial_of_a_row_has_its_own_fix_in_sight_and_a_shell_reads_it_back(show, tmp_path):
    recipe = "projects/" + "a_long_folder_name/" * 6 + "model.py"
    fixes = {"fp16-mixed": ["fp32_modules=[a,b]"], "fp16-true": ["precision=fp16-master", 'model.name="x y"']}
    store = stored(tmp_path / "sweep", [(trial(mode, recipe), overflowed()) for mode in fixes])
    for mode, overrides in fixes.items():
        store.save_fix(trial(mode, recipe).id, Fix(overrides=overrides, verified=True))
    page = show(store, width=1280)
    expect(page.locator("#troubles td:last-child small")).to_have_text([f"verified for {m}" for m in fixes])
    assert page.locator("#troubles .scrolls").evaluate("box => box.scrollWidth <= box.clientWidth")
    page.locator("#matrix .cell").last.click()
    expect(page.locator("#trial h2")).to_contain_text("fp16-true")
    assert shlex.split(copied(page, "#trial .fix")) == fixes["fp16-true"]


def test_predicted_hours_name_their_run_and_a_click_opens_the_trial_in_the_tooltip(show, tmp_path):
    def predicted(mode, seconds):
        one = trial(mode)
        spec = replace(one.spec, train=replace(one.spec.train, total_steps=90_000))
        return replace(one, spec=spec, forecast=Forecast(10, seconds, 8, waits_for_launches=True)), trained()

    outcomes = [predicted("fp32", 0.004), predicted("bf16-mixed", 0.005), predicted("fp16-mixed", 0.00502)]
    page = show(stored(tmp_path / "sweep", outcomes, gpu=Gpu("h100", 10**9, {"fp32": 60.0}, 3000.0)))
    expect(page.locator("#advice")).to_contain_text("0.1 GPU-hours, for a run of 90,000 steps")
    expect(page.locator("#advice")).to_contain_text("waits for kernel launches")
    page.locator("#figure").select_option(label="GPU step time (predicted)")
    expect(page.locator("#matrix .cell small")).to_have_text(["4 ms", "5 ms", "5.02 ms"])
    chart, tip = page.locator("#tradeoffs svg"), page.locator("#tradeoffs [aria-label=tip]")
    expect(chart).to_contain_text("for 90,000 steps")
    chart.scroll_into_view_if_needed()
    below = chart.locator("a[aria-label='net bf16-mixed']").first.bounding_box()
    point = below["x"] + below["width"] / 2, below["y"] + below["height"] / 2
    page.mouse.move(*point)
    expect(tip).to_contain_text("bf16-mixed")
    page.mouse.click(*point)
    expect(page.locator("#trial h2")).to_have_text("net bf16-mixed")
    page.mouse.move(0, 0)
    expect(tip).to_have_text("")


def test_the_page_of_compare_has_both_curves_and_the_step_at_which_they_part(show, tmp_path):
    sides = []
    for name in ("old", "<b>new"):
        measured = trained(marks=Marks())
        for step in range(12):
            rate = 2.0 if name != "old" and step >= 7 else 1.0
            measured.marks.add(Mark(**dict.fromkeys(Mark._fields, 1.0) | {"step": step, "rate": rate}))
        sides.append(Results(stored(tmp_path / name, [(trial(), measured)])))
    page = show(render_comparison(compare(*sides), *sides))
    expect(page.locator("header")).to_contain_text("<b>new")
    expect(page.locator(".box")).to_contain_text("First difference: step 7, rate. The rate is 1 against 2.")
    chart = page.locator("svg").first
    expect(chart).to_contain_text("parts at step 7")
    expect(chart.locator(".own path, .twin path")).to_have_count(2)
