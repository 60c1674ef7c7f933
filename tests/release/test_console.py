"""The console in real Chromium, on the real stack. Set CONSOLE_SCREENSHOTS to a folder to see each screen."""

import os
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from remory.history.messages import text_of
from tests.support.gateway import dead_port, serving
from tests.support.histories import assistant, call, calls, history, result, steps, user
from tests.support.idle import frozen_engine
from tests.support.loopback import static_page
from tests.support.scripted_model import CHAT, Upstream

MARKUP = (
    "</div></textarea><script>window.attacked = 1</script><img src=x onerror='window.attacked = 1'>"
    "<style>body{display:none}</style><a href='javascript:window.attacked=1'>{{ 7 * 7 }}</a>&amp; \r\n\u202e quince3x"
)
ODD_ID = "../<b onmouseover='window.attacked=1'>\"日本\"?#%2F"
HOSTILE = [
    *history(1, f"Read this page: {MARKUP}"),
    calls(call(MARKUP, f"curl 'https://example.org/{MARKUP}'")),
    result(MARKUP, f"Error: 404 {MARKUP}"),
    user(f"{MARKUP} half an emoji: \ud83d"),
    *steps(1, 24),
    assistant(MARKUP),
]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def acme(stack):
    client = stack.client(tenant="acme")
    client.compact(ODD_ID, HOSTILE[:-9], budget=1800, summary=f"A page was read. {MARKUP}").result(120)
    tools = [{"name": "run", "description": MARKUP}]
    client.compact(ODD_ID, HOSTILE, budget=1800, tools=tools, summary="The page is gone.").result(120)
    stack.client(tenant="zenith").compact("zenith-only", history(1)).result(120)
    return client


@pytest.fixture(scope="module")
def gateway(stack, acme):
    with (
        Upstream([CHAT], context_tokens=3000).running() as upstream,
        serving(**stack.connection, upstream_url=upstream.url, proxy_text_only=True) as gateway,
    ):
        yield gateway


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def visitor(browser, gateway):
    """Every test also checks that no text ran as a script, broke the policy or reached another host."""
    with browser.new_context(base_url=gateway.url, viewport={"width": 1200, "height": 800}) as context:
        page = context.new_page()
        faults = []
        addresses = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: addresses.append(request.url))
        yield page
        assert faults == []
        assert all(address.startswith("http://127.0.0.1:") and "key-of" not in address for address in addresses)


def sign_in(page, key="key-of-acme"):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def page(visitor):
    visitor.goto("/")
    sign_in(visitor)
    expect(visitor.get_by_role("heading", name="Sessions", exact=True)).to_be_visible()
    return visitor


def look(page, name):
    page.wait_for_load_state()
    assert page.evaluate("window.attacked") is None
    assert page.locator("main script, main img, main style, [onmouseover], [href^=javascript]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    for scheme in ("dark", "light") if "CONSOLE_SCREENSHOTS" in os.environ else ():
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=Path(os.environ["CONSOLE_SCREENSHOTS"], f"{name}-{scheme}.png"))


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()
    page.wait_for_load_state()


def open_session(page, session):
    page.goto("/console")
    page.get_by_label("Filter by id").fill(session)
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("q="))
    follow(page, session)
    expect(page.get_by_role("heading", level=1)).to_have_text(session)


def test_a_key_shows_its_own_tenant_and_no_other(visitor):
    visitor.goto("/console/sessions/zenith-only")
    sign_in(visitor, "wrong")
    expect(visitor.get_by_role("alert")).to_have_text("That key is not valid.")
    look(visitor, "sign-in")

    sign_in(visitor)
    expect(visitor.get_by_role("alert")).to_contain_text("no such session")
    look(visitor, "not-found")
    follow(visitor, "Jobs")
    expect(visitor.locator("main")).not_to_contain_text("zenith-only")
    assert visitor.evaluate("document.cookie") == ""

    visitor.get_by_role("button", name="Sign out").click()
    sign_in(visitor, "key-of-zenith")
    expect(visitor.get_by_role("link", name="zenith-only")).to_be_visible()
    expect(visitor.locator("main")).not_to_contain_text("日本")
    visitor.get_by_label("Filter by id").fill(MARKUP)
    visitor.keyboard.press("Enter")
    expect(visitor.get_by_text("No session matches")).to_be_visible()
    look(visitor, "empty")


def test_a_version_shows_the_context_as_the_model_gets_it_with_markup_as_text(page, acme):
    memory = acme.fetch(ODD_ID)
    open_session(page, ODD_ID)
    expect(page.locator(".chart .mark")).to_have_count(2)
    look(page, "session-of-client")

    page.locator(".chart .mark circle").last.click()
    expect(page.locator("#context")).to_be_visible()
    shown = page.locator("#context article .text:not(.call)").all_text_contents()
    sent = [text_of(message) for message in memory.apply(HOSTILE).messages]
    assert shown == [text for text in sent if text]
    parts = [int(text.replace(",", "")) for text in page.locator(".legend b").all_text_contents()]
    assert (sum(parts), parts[2]) == (1800, len(memory.soft_tokens))
    look(page, "context")

    follow(page, "#5")
    expect(page.locator("article .text")).to_contain_text("Error: 404 </div></textarea><script>")
    look(page, "message")


def test_a_version_shows_its_ledger_its_changes_and_its_soft_tokens(page, acme):
    open_session(page, ODD_ID)
    follow(page, "Version 2")

    follow(page, "Ledger")
    expect(page.get_by_role("row").filter(has_text="failed")).to_contain_text("404")
    look(page, "ledger")
    follow(page, "Changes")
    expect(page.locator("del").first).to_contain_text("A page was read.")
    look(page, "changes")

    held = []
    page.route("**/nearest", lambda route: held.append(route))
    follow(page, "Soft tokens")
    expect(page.get_by_text("Asking the engine")).to_be_visible()
    expect(page.get_by_text("They cover")).to_contain_text("message 2 to message")
    look(page, "loading")
    held[0].continue_()
    expect(page.locator(".rows li")).to_have_count(min(256, len(acme.fetch(ODD_ID).soft_tokens)))
    look(page, "soft-tokens")


def test_the_history_is_paged_and_searched_by_keyboard(page):
    open_session(page, ODD_ID)
    follow(page, "Raw history")
    expect(page.locator("article")).to_have_count(50)
    look(page, "history")
    follow(page, "Next")
    expect(page.locator("article")).to_have_count(len(HOSTILE) - 50)

    page.keyboard.press("/")
    page.keyboard.type("invoice 17 ok\n")
    expect(page.locator("mark").first).to_have_text("invoice 17 ok")
    look(page, "search")
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.locator(":focus").inner_text().startswith("message "):
            break
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Message 40")).to_be_visible()


def test_a_proxied_session_has_a_sawtooth_with_each_compaction_marked(page, gateway, acme):
    openai = gateway.openai("nightly-audit")
    for num_steps in range(1, 80, 2):
        openai.chat.completions.create(model="model", messages=history(num_steps))

    open_session(page, "nightly-audit")

    def heights(line):
        return [float(point.split(",")[1]) for point in page.locator(line).get_attribute("points").split()]

    sent = heights("polyline.sent")
    whole = heights("polyline.whole")
    assert len(sent) == len(whole) == 40
    assert (sent[0], sent[-1] > whole[-1]) == (whole[0], True)
    num_drops = sum(later > earlier for earlier, later in pairwise(sent))
    assert 1 <= num_drops <= page.locator(".chart .mark").count() <= len(acme.versions("nightly-audit"))
    expect(page.locator(".tile").first).to_contain_text(f"{acme.stats('nightly-audit')['saved_tokens']:,}")
    look(page, "session")
    follow(page, "Sessions")
    look(page, "sessions")
    page.set_viewport_size({"width": 390, "height": 800})
    open_session(page, "nightly-audit")
    look(page, "phone")


def test_fork_and_delete_ask_first(page, acme):
    open_session(page, ODD_ID)
    follow(page, "Fork")
    page.keyboard.type(f"{ODD_ID}\n")
    expect(page.get_by_role("alert")).to_contain_text("exists")
    look(page, "fork")
    page.get_by_label("New session's id").fill("..")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Forked from version 2")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    assert acme.import_session(download.value.path(), "downloaded") == "downloaded"

    follow(page, "Delete")
    look(page, "delete")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Forked from version 2")).to_be_visible()
    follow(page, "Delete")
    page.get_by_role("button", name="Delete for good").click()
    expect(page.get_by_role("heading", name="Sessions", exact=True)).to_be_visible()
    assert (acme.fetch(".."), acme.fetch(ODD_ID).version) == (None, 2)


def test_jobs_show_their_errors_and_are_cancelled_and_retried(page, stack, acme):
    failed = acme.compact("too-small", history(9), budget=20)
    with pytest.raises(ValueError, match="budget"):
        failed.result(120)

    with frozen_engine(stack):
        job = acme.compact("slow", history(14), budget=700)
        follow(page, "Jobs")
        expect(page.get_by_role("row").filter(has_text="too-small")).to_contain_text("leaves no room")
        look(page, "jobs")
        follow(page, "Cancel")
        assert job.status() in ("queued", "running")
        page.get_by_role("button", name="Cancel the job").click()
        expect(page.locator(".badge").first).to_have_text("cancelled")
        follow(page, "Retry")
        look(page, "retry")
        page.get_by_role("button", name="Retry the job").click()
        expect(page.locator(".badge").first).to_have_text(re.compile("queued|running"))

    # The page keeps itself fresh.
    expect(page.locator(".badge").first).to_have_text("done")
    look(page, "job")


def test_another_site_can_neither_post_to_the_console_nor_frame_it(page, gateway, acme):
    acme.compact("kept", history(1)).result(120)
    target = f"{gateway.url}/console/sessions/kept"
    html = f"<iframe src='{target}'></iframe><form method=post action='{target}/delete'><button>Win</button></form>"

    with static_page(html) as address:
        other = page.context.new_page()
        other.goto(address)
        assert "Overview" not in other.frames[1].content()
        other.get_by_role("button").click()
        expect(other.get_by_role("alert")).to_contain_text("not started from the console")
    assert acme.fetch("kept")


def test_an_outage_is_a_page_that_says_so(visitor, stack):
    with dead_port() as port, serving(**stack.connection | {"s3_endpoint_url": f"http://127.0.0.1:{port}"}) as gateway:
        visitor.goto(gateway.url)
        sign_in(visitor)

        expect(visitor.get_by_role("alert")).to_contain_text("S3 did not answer")
        expect(visitor.get_by_role("link", name="Try again")).to_be_visible()
        look(visitor, "outage")
