"""The web UI and `edge report` in Chromium, by mouse, touch and keyboard."""

import json
import re
import shutil
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from edge.alarms.persistence import load_baseline
from edge.alarms.record import encode_record, load_channel_state
from edge.common.threads import Worker
from edge.config.broker import BrokerSettings
from edge.formats.checks import Check
from edge.formats.reading import Aging, Context, ContextValue, Source
from edge.reporting.html_report import render_report
from edge.uplink.connection import BrokerConnection
from harness.factories import make_reading
from harness.fleet import (
    make_alarm_message,
    make_appliance,
    make_message,
    make_pattern_message,
    make_reading_message,
    make_status_message,
)
from harness.mosquitto import TIMEOUT_S, JsonSubscriber
from harness.programs import build_command, run_program, start_program
from host.collector.ingestion import ingest_messages
from host.simulation.windows import DEFAULT_WINDOW, SimulatedSource, measure_series
from host.store.database import open_store
from host.web.app import create_app
from host.web.server import ListenConfig, bind_server, create_server
from host.web.users import save_user

MARKUP = "<img src=x onerror=alert(1)>'\"</svg>{{7*7}}"
"""Text that the web UI must escape wherever it appears."""
SHORTEN_TIMERS = """{
  const nativeSetTimeout = window.setTimeout;
  window.setTimeout = (callback, ms, ...rest) => nativeSetTimeout(callback, ms / 6, ...rest);
}"""
HOLD_REFRESH = """{
  const nativeSetTimeout = window.setTimeout;
  window.setTimeout = (callback, ms, ...rest) =>
    ms === 3000 ? void (window.refresh = callback) : nativeSetTimeout(callback, ms, ...rest);
}"""
"""Replaces the periodic refresh with `window.refresh`, so that a test decides when it happens."""
SOURCE_ALARM = {
    "channel": "B",
    "kind": "source",
    "message": "A new source has appeared: air_corona.",
    "evidence": [2, 5],
}
BROKER_URL = "mqtt://127.0.0.1:1"
"""The web UI only displays this URL."""
expect.set_options(timeout=1000 * TIMEOUT_S)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module")
def server():
    server = create_server(config := ListenConfig(), "", lambda: None)
    server.url, worker = bind_server(server, config), Worker("web", server.serve)
    yield server
    server.stop()
    worker.join()


@pytest.fixture
def store(server, tmp_path):
    """Return an empty SQLite store, which the shared server shows."""
    with open_store(url := str(tmp_path / "fleet.db")) as store:
        server.collector_error, broker = None, BrokerSettings(url=BROKER_URL)
        server.wsgi_app = create_app(url, lambda: server.collector_error, broker=broker)
        yield store


@pytest.fixture(scope="module")
def shared_page(browser, server):
    page = browser.new_page(base_url=server.url, has_touch=True)
    page.add_init_script(HOLD_REFRESH)
    page.set_default_timeout(1000 * TIMEOUT_S)
    return page


@pytest.fixture
def page(shared_page, store):
    errors = []
    shared_page.on("pageerror", listener := lambda error: errors.append(error))
    shared_page.set_viewport_size({"width": 1280, "height": 800})
    yield shared_page
    shared_page.remove_listener("pageerror", listener)
    shared_page.goto("about:blank")
    assert errors == []


def refresh_page(page):
    page.evaluate("refresh()")


@contextmanager
def run_fleet(broker, *options):
    """Run `host fleet`, and yield the URL of its web UI once it is collecting."""
    with start_program("host", "fleet", "--broker", broker.url, "--port", 0, *options) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        while "collecting" not in process.stderr.readline():
            assert process.poll() is None
        yield line.split()[-1]
    assert process.returncode == 0


def test_web_ui_updates_live_and_acknowledges_alarm(browser, broker):
    connection, page, errors = (
        BrokerConnection(BrokerSettings(url=broker.url)),
        browser.new_page(),
        [],
    )
    page.add_init_script(SHORTEN_TIMERS)
    page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
    page.on("pageerror", errors.append)
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("request", lambda r: r.url.startswith((url, "data:")) or errors.append(r.url))
    markup_fields = {
        "asset": MARKUP,
        "unit": MARKUP,
        "aging": Aging(score=0.4, low=0.3, high=0.5, tracked=0.4, model=MARKUP),
        "sources": [Source(label=MARKUP, probability=1, share=1)],
        "baseline_seq": 1,
    }
    alarm = make_alarm_message(message=MARKUP)

    def publish_messages(*messages):
        for message in messages:
            connection.publish(message.topic, message.payload)
            connection.poll(30)

    with run_fleet(broker) as url:
        page.goto(url)
        expect(page.get_by_text("No appliance has reported yet")).to_be_visible()
        publish_messages(
            make_reading_message("normal"),
            make_pattern_message(),
            make_reading_message(**markup_fields),
            make_status_message(problems=[MARKUP], alarms=[json.loads(alarm.payload)]),
        )
        expect(page.locator("a.row .badge")).to_have_text(["Watch", "OK"])
        expect(page.locator("a.row .name b").first).to_have_text(MARKUP)
        expect(page.locator("a.row .tag").first).to_have_text("Simulated")
        assert_no_horizontal_overflow(page)
        page.goto(f"{url}motors/box")
        assert_no_horizontal_overflow(page)

        page.get_by_text("Evidence: 1 reading").click()
        publish_messages(
            make_pattern_message(seq=2), make_reading_message(seq=2, qm=77.0, **markup_fields)
        )
        expect(page.locator(".metrics b").first).to_contain_text("77")
        expect(page.locator("#alarms td a")).to_be_visible()
        page.locator(".chart .plot").first.click(position={"x": 60, "y": 60})
        expect(page.locator(".pattern b")).to_have_text(["Selected", "Baseline"])
        expect(page.locator(".pattern image")).to_have_count(2)

        commands = JsonSubscriber(broker, "pdwatch/v1/box/command/acknowledge")
        page.get_by_role("button", name="Acknowledge").click()
        assert commands.wait_for_message()["id"] == 1
        publish_messages(
            make_alarm_message(message=MARKUP, revision=2, acknowledged=True),
            make_status_message(online=False),
        )
        expect(page.locator(".acknowledgement")).to_contain_text("Acknowledged")
        expect(page.locator("h1 .badge")).to_have_text("Silent")
        with page.expect_download() as download:
            page.get_by_role("link", name="Export all").click()
        assert len(download.value.path().read_text().splitlines()) == 3
        assert errors == []

        broker.stop()
        expect(page.get_by_text("Data collection is interrupted")).to_be_visible()
    expect(page.get_by_text("out of date")).to_be_visible()
    page.close()


def assert_no_horizontal_overflow(page):
    for width in (320, 390, 800, 1366):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_non_loopback_address_requires_user_and_tls(browser, broker):
    result = run_program(
        "host", "fleet", "--broker", broker.url, "--listen", "0.0.0.0", "--port", 0
    )
    assert result.returncode == 2
    assert "host user" in result.stderr
    subprocess.run(build_command("host", "user", "ann"), input=b"correct horse\n", check=True)
    with run_fleet(broker, "--listen", "0.0.0.0") as url:
        assert url.startswith("https://")
        page = browser.new_page(ignore_https_errors=True)
        page.goto(f"https://127.0.0.1:{url.rpartition(':')[2]}")
        page.get_by_label("User name").fill("ann")
        page.get_by_label("Password").fill("correct horse")
        page.get_by_role("button", name="Log in").click()
        expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_label("Password")).to_be_visible()


def test_refresh_keeps_input_and_focus_and_a_double_click_retires_once(page, store):
    def wait_for_refresh(qm):
        """Change the Qm of `box`, and wait until the page shows it."""
        ingest_messages(store, [make_reading_message(seq=qm, qm=qm, asset="pump")])
        refresh_page(page)
        expect(page.locator("main")).to_contain_text(f"{qm} mV")

    ingest_messages(store, [make_alarm_message(), make_reading_message("other", asset="fan")])
    page.goto("/")
    page.locator("a.row").first.focus()
    ingest_messages(store, [make_alarm_message("other", severity="act", asset="fan")])
    wait_for_refresh(101)
    expect(page.locator("a.row").last).to_be_focused()

    page.goto("/motors/box")
    page.get_by_label("Time, in UTC").fill("2024-02-03T04:05:06")
    page.get_by_role("button", name="Show").focus()
    wait_for_refresh(102)
    expect(page.get_by_role("button", name="Show")).to_be_focused()
    page.get_by_label("Note").press_sequentially("Loose ")
    # The new alarm is inserted above the one whose note is being typed.
    ingest_messages(store, [make_alarm_message(id=2, kind="rate", severity="act")])
    wait_for_refresh(103)
    page.keyboard.type("lug <b>")
    page.get_by_role("heading", name="Alarms").click()
    # Another operator's acknowledgement must not discard the note either.
    ingest_messages(store, [make_alarm_message(revision=2, acknowledged=True)])
    wait_for_refresh(104)
    expect(page.get_by_label("Note").first).to_have_value("")
    expect(page.get_by_label("Note").last).to_have_value("Loose lug <b>")
    expect(page.get_by_label("Time, in UTC")).to_have_value("2024-02-03T04:05:06")
    page.get_by_role("button", name="Acknowledge").last.click()
    expect(page.locator("#events blockquote")).to_have_text("Loose lug <b>")

    page.get_by_role("link", name="Retire").click()
    assert_no_horizontal_overflow(page)
    page.get_by_label("Reason").fill("x" * 500)
    page.get_by_role("button", name="Retire").dblclick()
    page.get_by_role("link", name="Event log").click()
    expect(page.locator("[data-kind=retired]")).to_have_count(1)
    assert_no_horizontal_overflow(page)


def ingest_history(store, history):
    """Store what the appliance would publish: its readings, patterns, alarms and record."""
    (latest,) = history.get_latest_readings()
    messages = [make_message("box", "alarm", alarm) for alarm in history.alarms.list_active()]
    for seq in range(1, latest.seq + 1):
        messages.append(make_message("box", "reading", history.get_reading(seq)))
        if pattern := history.get_pattern(seq):
            messages.append(make_pattern_message("box", seq, pattern, history.stream))
    state = load_channel_state(history, latest, load_baseline(history, latest))
    ingest_messages(store, [*messages, make_message("box", "record", encode_record(latest, state))])


@pytest.mark.soak
def test_page_and_report_agree_on_an_escalated_alarm_and_a_detached_sensor(page, store, tmp_path):
    appliance = make_appliance(None, tmp_path, alarms={"rated_voltage_v": 6600})
    history, rng, times_s = appliance.history, np.random.default_rng(0), []
    source = SimulatedSource.draw_specimen("cavity", 20, 150, rng)

    def process_window(gain=1, rate=1, **changes):
        times_s.append(time.time() // 1 - 600 * (30 - len(times_s)))
        window = replace(DEFAULT_WINDOW, start_s=times_s[-1], full_scale=1000, **changes)
        pulses = source.generate_pulses(rng, gain, rate)
        return appliance.process_window(measure_series([pulses], window), times_s[-1])

    with closing(history):
        readings = [process_window(gain) for gain in [1] * 11 + [1.3] + [3.5] * 5 + [8] * 5]
        process_window(0.7, 2)
        latest = process_window(0.7, 0.5, window_s=1, live_s=1)
        (alarm,) = (alarm for alarm in history.alarms.list_active() if alarm.kind == "level")
        baseline = re.search("the baseline of (.*) mV", alarm.message)[1]
        qm = f"Qm {max(latest.pulses.qm_pos, latest.pulses.qm_neg):.3g} mV"
        ingest_history(store, history)
        expected_texts = [
            f"High Qm. As of {alarm.time:%Y-%m-%d %H:%M} UTC: {alarm.message}",
            "Next step: Compare the trend with load",
            "Have a specialist assess the motor now",
            "This is not a recovery",
            "Internal void",
            qm,
        ]
        page.goto("/")
        expect(page.locator(".reason").last).to_contain_text(expected_texts[0])
        page.goto("/motors/box")
        text = page.inner_text("main")
        assert [part for part in expected_texts if part not in text] == []
        assert f"Baseline: {baseline} mV" in text
        expect(page.locator(".pattern b")).to_have_text(["Last complete window", "Baseline"])

        # The store has only the alarm's last revision, which is at Act.
        raised = next(reading for reading in readings if reading.alarms)
        page.locator(".marks .watch").first.press("Enter")
        expect(page.locator(".pattern").first).to_contain_text(f"{raised.time:%H:%M:%S}")
        page.locator(".marks .act").first.tap()
        expect(page.locator(".pattern").first).to_contain_text(f"{alarm.time:%H:%M:%S}")

        (report_path := tmp_path / "report.html").write_text(render_report(appliance.config, 1))
        assert process_window(rate=0.001).pulses.rate_hz is None
        ingest_history(store, history)
    page.goto("/motors/box")
    expect(page.locator("#metrics b")).to_contain_text(["–", "–", "–"])
    for selector in ("#metrics", ".pattern .placeholder", "#sources"):
        expect(page.locator(selector)).to_contain_text("the sensor signal is lost")
    expect(page.locator("#chart-rate .readout")).to_contain_text("Rate withheld")

    page.goto(report_path.as_uri())
    text = page.inner_text("body")
    assert [part for part in expected_texts if part not in text] == []
    assert f"Baseline\t{baseline} (" in text
    assert "(trained on simulated data)" in text
    expect(page.locator("th", has_text="Aging").last).to_be_visible()
    assert not re.search("cavity|`", text)


def ingest_three_channels(store, reading_count=6):
    """Store a reading per hour for each channel, and return the times in s. B has an alarm."""
    times_s = [time.time() // 1 - 3600 * age - 5 for age in reversed(range(reading_count))]
    messages = [make_alarm_message(**SOURCE_ALARM)]
    for index, time_s in enumerate(times_s):
        context = Context(load=ContextValue(value=70 + index), temperature=ContextValue(value=-5))
        for offset, channel in enumerate("ABC", 1):
            seq, qm = 3 * index + offset, 12_000 + 100 * offset + index
            values = {"qm_neg": qm, "nqn_neg": 300 + index, "lower_bounds": ["qm_neg"]}
            fields = {
                "pulses": make_reading().pulses.model_copy(update=values),
                "checks": {"discharge": Check(status="failed", reason="rated_voltage_unset")},
                "sources": [Source(label="multi_cavity", probability=1, share=1)],
                "state": "watch" if channel == "B" else "ok",
            }
            messages.append(
                make_reading_message(
                    "box", seq, time_s, channel=channel, unit="pC", context=context, **fields
                )
            )
    ingest_messages(store, messages)
    return times_s


def format_time(time_s, spec="%Y-%m-%d %H:%M:%S"):
    return time.strftime(spec, time.gmtime(time_s))


def test_charts_are_readable_by_keyboard_and_touch(page, store):
    times_s = ingest_three_channels(store)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/motors/box")
    plot, readout = page.get_by_role("slider", name="Qm (pC)"), page.locator("#chart-qm .readout")
    page.locator("#chart-qm .pattern-link").focus()
    for key in ("Tab", "Home", "ArrowRight"):
        page.keyboard.press(key)
    expect(plot).to_be_focused()
    refresh_page(page)
    expect(plot).to_have_attribute("aria-valuetext", re.compile("Negative ≥ 12,201$"))
    expect(page.locator(".readout")).to_contain_text(
        ["12,201", "Rate 10", "A ≥ 12,101, B ≥ 12,201, C ≥ 12,301", "301", "Load 71", "-5"]
    )
    page.keyboard.press("Enter")
    expect(page.locator(".pattern").first).to_contain_text(format_time(times_s[1]))

    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    area, url = page.locator("#chart-qm .area").bounding_box(), page.url
    left, y = area["x"], area["y"] + area["height"] / 2
    page.touchscreen.tap(left + 0.6 * area["width"], y)
    expect(readout).to_contain_text("12,203")
    assert page.url == url
    session = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 4]):
        points = [{"x": left + 2 + 0.2 * step * area["width"], "y": y}]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    # A finger that lifts at speed starts a fling, and the next tap would only stop that.
    session.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    expect(readout).to_contain_text("12,204")
    expect(readout).to_be_in_viewport(ratio=0.99)
    page.locator("#chart-qm .pattern-link").tap()
    expect(page.locator(".pattern").first).to_contain_text(format_time(times_s[4]))


@pytest.mark.soak
def test_actions_and_links_keep_the_view(page, store):
    times_s = ingest_three_channels(store)
    page.goto("/motors/box")
    page.get_by_text("Evidence: 2 readings").click()
    page.get_by_label("Note").fill("unsent")
    page.get_by_role("link", name="Week").click()
    expect(page.locator("#trends [aria-current]")).to_have_text("Week")
    page.locator("#alarms td a").last.click()
    expect(page.get_by_label("Time, in UTC")).to_have_value(
        re.compile(format_time(times_s[1], "%H:%M"))
    )
    page.get_by_role("link", name="Channel C").click()
    expect(page.locator("#metrics")).to_contain_text("12,305")
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.locator(".acknowledgement blockquote")).to_have_text("unsent")
    page.get_by_text("Shelve…", exact=True).press("Enter")
    page.locator("#alarms").get_by_label("Reason").fill("Bearing change")
    page.locator("#alarms").get_by_label("Duration").select_option("1 day")
    refresh_page(page)
    page.locator("#alarms").get_by_role("button", name="Shelve").click()
    expect(page.locator(".shelf")).to_contain_text(
        re.compile("“New discharge source”.*until.*Bearing change")
    )
    expect(page.locator("#events")).to_contain_text("shelved for 24 h")

    expect(page.locator("[aria-current]")).to_have_text(["Channel C: OK", "Week"])
    expect(page.locator(".pattern").first).to_contain_text(format_time(times_s[1]))
    expect(page.locator("#alarms table")).to_be_visible()
    page.go_back()
    expect(page.locator("[aria-current]")).to_have_text(["Channel B: Watch", "Week"])
    page.get_by_role("button", name="Unshelve").click()
    expect(page.locator(".shelf")).to_have_count(0)

    # A rejected action shows its reason, and keeps the text.
    page.get_by_text("Shelve…", exact=True).click()
    page.locator("#alarms").get_by_label("Reason").fill("kept")
    ingest_messages(store, [make_alarm_message(**SOURCE_ALARM, revision=2, severity="act")])
    page.locator("#alarms").get_by_role("button", name="Shelve").click()
    expect(page.locator("#action-error")).to_contain_text("has changed since the page was loaded")
    expect(page.locator("#alarms").get_by_label("Reason")).to_have_value("kept")

    field, notice = page.get_by_label("Time, in UTC"), page.locator("#selection-notice")
    field.fill("2020-01-01T00:00")
    field.press("Enter")
    expect(notice).to_contain_text(re.compile(r"The nearest is [\d,]+ days later"))
    field.fill(format_time(times_s[3] - 27, "%Y-%m-%dT%H:%M:%S").removesuffix(":00"))
    field.press("Enter")
    expect(page.locator(".pattern").first).to_contain_text(format_time(times_s[3]))
    expect(notice).to_have_count(0)


LIST_LAYOUT_FAULTS = """() => {
  const list = (query) => [...document.querySelectorAll(query)].filter((e) => e.checkVisibility());
  const getLuminance = (color) => color.match(/\\d+/g).slice(0, 3).map((value) => value / 255)
    .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4))
    .reduce((sum, v, index) => sum + v * [0.2126, 0.7152, 0.0722][index], 0.05);
  const isFaint = (style) => style.opacity < 1 || 1.05 / getLuminance(style.color) < 4.5;
  return [
    ...list("button, .button, input, select, summary, .tabs a, td a, .pattern-link")
      .filter((e) => e.getBoundingClientRect().height < 44),
    ...list(".metric, .card, .state-counts a").filter((e) => e.scrollWidth > e.clientWidth + 1),
    ...list("td a, input, .readout").filter((e) => e.getBoundingClientRect().right > innerWidth),
    ...list(".metric, #metrics b, .state-counts b").filter((e) => isFaint(getComputedStyle(e))),
  ].map((element) => element.outerHTML.slice(0, 100));
}"""


def test_phone_layout_is_readable_and_uses_the_terms_of_the_field(page, store):
    ingest_three_channels(store, 2)
    ingest_messages(store, [make_status_message(online=False, problems=["run `edge bench`"])])
    for path in ("/", "/motors/box"):
        page.goto(path)
        page.evaluate("document.querySelectorAll('details').forEach((list) => (list.open = true))")
        assert "≥ 12,201 pC" in (text := page.inner_text("main"))
        assert re.findall(r"`|\w+_\w+", text) == []
        for width in (320, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(LIST_LAYOUT_FAULTS) == []
            assert page.evaluate("document.documentElement.scrollWidth") == width


def test_overview_filters_follow_the_search_box(page, store, server):
    page.goto("/")
    expect(page.locator("#motors code")).to_have_text(f"edge run --simulate --broker {BROKER_URL}")
    assets = {"box-1": "Pump 103", "box-2": "Pump 13", "box-17": "Kühlwasserpumpe", "dead": "Fan"}
    messages = [
        make_reading_message(device, asset=asset, state="act" if device == "dead" else "ok")
        for device, asset in assets.items()
    ]
    ingest_messages(store, [*messages, make_status_message("dead", online=False)])
    refresh_page(page)
    names, search_box = page.locator(".name b"), page.get_by_label("Find a motor")
    expect(names).to_have_text(["Fan", "Kühlwasserpumpe", "Pump 13", "Pump 103"])
    page.get_by_role("link", name="1 Silent").tap()
    expect(names).to_have_text(["Fan"])
    search_box.fill("kuhl")
    expect(page.locator("#filter")).to_contain_text("0 of 4 motors, Silent, matching “kuhl”")
    page.get_by_role("link", name="3 OK").press("Enter")
    expect(names).to_have_text(["Kühlwasserpumpe"])
    search_box.press("Escape")
    expect(names).to_have_count(3)

    search_box.fill("box 17")
    expect(names).to_have_text(["Kühlwasserpumpe"])
    search_box.select_text()
    server.collector_error = "the broker is unreachable"
    refresh_page(page)
    assert page.locator("#collector-error").is_visible()
    expect(search_box).to_be_focused()
    expect(search_box).to_have_value("box 17")
    page.get_by_role("link", name="Show all").click()
    expect(names).to_have_count(4)
    expect(search_box).to_have_value("")


def test_unavailable_page_recovers_by_itself(page, store):
    store.execute("ALTER TABLE channels RENAME TO hidden")
    assert page.goto("/").status == 503
    refresh_page(page)
    expect(page.get_by_role("heading")).to_have_text("Request failed")
    store.execute("ALTER TABLE hidden RENAME TO channels")
    page.evaluate("void refresh()")
    expect(page.get_by_role("heading")).to_have_text("Fleet")


@pytest.mark.soak
def test_login_keeps_the_link_and_logout_revokes_the_session(page, store):
    save_user("ann", "correct horse")
    ingest_messages(store, [make_reading_message()])
    page.goto("/motors/box?range=week")
    page.get_by_label("User name").fill("ann ")
    page.keyboard.press("Tab")
    page.keyboard.type("mistyped\n")
    expect(page.get_by_role("alert")).to_have_text("Incorrect user name or password.")
    expect(page.get_by_label("User name")).to_have_value("ann")
    page.get_by_label("Password").fill("correct horse")
    page.keyboard.press("Enter")
    expect(page.locator("#trends [aria-current]")).to_have_text("Week")

    cookies = page.context.cookies()
    # A refresh that is in flight during the logout must not set the cookie again.
    assert "set-cookie" not in page.request.get("/").headers
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Password")).to_be_visible()
    page.context.add_cookies(cookies)
    assert page.request.get("/api/devices").status == 401
