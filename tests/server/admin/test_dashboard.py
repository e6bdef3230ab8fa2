"""The dashboard in headless Chromium, against a real model under load.

DASHBOARD_SCREENSHOT names a file for the picture in the docs.
"""

import contextlib
import itertools
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.servers import serve

pytestmark = pytest.mark.full
KEY = {"x-api-key": "sesame"}
ABOVE_ZERO = re.compile("^[0.]*[1-9]")
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def server(smollm):
    with serve(smollm, "--api-key", "sesame", "--num-gpu-blocks-override", 768) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser):
    """No test may raise an error in the page, or have it reach beyond the server."""
    page, errors, urls = browser.new_page(viewport={"width": 1360, "height": 800}), [], []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not errors
    assert len({url.split("/")[2] for url in urls}) == 1


def log_in(page, key="sesame"):
    page.fill("#key", key)
    page.press("#key", "Enter")


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


@contextlib.contextmanager
def load(server):
    done, numbers = threading.Event(), itertools.count(1000)

    def client(length):
        while not done.is_set():
            prompt = [*range(100, 500), *[next(numbers)] * length]
            body = {"prompt": prompt, "max_tokens": length // 2, "ignore_eos": True}
            server.post("/v1/completions", body, headers=KEY).raise_for_status()

    with ThreadPoolExecutor(8) as threads:
        clients = threads.map(client, range(32, 160, 16))
        try:
            yield
        finally:
            done.set()
        list(clients)


def test_only_the_empty_page_is_open_without_the_key(server, page):
    assert "SmolLM" not in server.get("/dashboard").text
    assert server.get("/dashboard/data").status_code == 401

    page.goto(f"{server.url}/dashboard")
    log_in(page, "wrong")
    expect(page.locator("#refused")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    log_in(page)
    expect(page.locator("#status")).to_have_text("Serving")
    page.reload()
    expect(page.locator("#model")).to_contain_text("SmolLM2-135M")


def test_figures_map_and_chat_under_load(server, page):
    page.goto(f"{server.url}/dashboard")
    log_in(page)
    with load(server):
        for panel in ("output", "prompt", "queue", "first-token", "between-tokens", "end-to-end"):
            expect(page.locator(f"#{panel} .figures b").first).to_have_text(ABOVE_ZERO)
        for state in "usc":
            expect(page.locator(f".cells .{state}").first).to_be_visible()
        say(page, "Name the capital of France, in one sentence.")
        expect(page.locator("#log")).to_contain_text(re.compile(r"\d+ tokens · first after"))
        expect(page.locator(".assistant")).not_to_be_empty()
        if path := os.environ.get("DASHBOARD_SCREENSHOT"):
            page.wait_for_timeout(45_000)  # the charts span a minute
            page.screenshot(path=path, full_page=True)

    expect(page.locator("#queue .figures b").first).to_have_text("0")
    expect(page.locator(".cells .u, .cells .s")).to_have_count(0)
    assert '/dashboard/data HTTP/1.1" 200' not in server.log


def test_markup_from_the_model_stays_text(server, page):
    def force_the_answer(route):
        body = route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=body)

    page.route("**/v1/chat/completions", force_the_answer)
    page.goto(f"{server.url}/dashboard")
    log_in(page)

    say(page, MARKUP)

    expect(page.locator(".assistant")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator("#log img, #log b")).to_have_count(0)


def test_several_servers_and_replicas_under_a_prefix_and_then_none(tiny_llama, page):
    with serve(tiny_llama, "-dp", 2, "-asc", 2, "--root-path", "/llm") as server:
        page.goto(f"{server.url}/llm/dashboard")
        expect(page.locator("#maps h3")).to_have_text(["Replica 0 serving", "Replica 1 serving"])
        expect(page.locator("#maps .cells .f").last).to_be_visible()
    expect(page.locator("#status")).to_have_text("No connection")
