"""The live page, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.observe.helpers import KEY, MODEL, complete, explanation, held
from tests.server.running import wait_for

MARKUP = "<img src=x onerror=alert(1)>"
COLOURS = """() => {
    const canvas = document.getElementById("batch");
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return [...new Set(new Uint32Array(pixels.data.buffer))];
}"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("there is no Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser, server):
    origin, faults = f"http://127.0.0.1:{server.port}/", []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda m: is_fault(m) and faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(origin) or faults.append(r.url))
        page.goto(f"{origin}dashboard")
        yield page
        assert page.locator("img").count() == 0
    assert not faults


def is_fault(message):
    return message.type == "error" and "status of 4" not in message.text


def log_in(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


def test_it_shows_nothing_without_the_key(page):
    log_in(page, "wrong 😀")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    assert "mini" not in page.content().replace("minimum", "")
    log_in(page)
    expect(page.locator("#about")).to_have_text(f"{MODEL} · policy depth")
    page.reload()
    expect(page.locator("#state")).to_have_text("Live")


def test_the_steps_are_laid_out_by_place_workload_and_loop(server):
    explanation(server, complete(server, workload="few", prompt=[5, 6, 7], max_tokens=2, depth=3))
    data = server.http.get("/dashboard/data").json()
    last = {name: column[-6:] for name, column in data["batch"]["cells"].items()}
    assert (last["loop"], last["rows"]) == ([1, 2, 3, 1, 2, 3], [3, 3, 3, 1, 1, 1])
    assert last["step"] == list(range(len(data["batch"]["step_ms"])))[-6:]
    assert {data["workloads"][number]["name"] for number in last["workload"]} == {"few"}


def test_it_follows_the_batch_and_the_queues(page, server):
    log_in(page)
    with held(server, workload="single", n=60, max_tokens=1000):
        row = page.locator("#workloads tr", has_text="single")
        expect(row.locator("td").nth(1)).to_have_text("1")
        expect(page.locator("#waiting")).to_contain_text("of 64 places, 5")
        colour = row.locator(".swatch").evaluate("swatch => swatch.style.background")
        pixel = int.from_bytes([*json.loads(f"[{colour[4:-1]}]"), 255], "little")
        wait_for(lambda: pixel in page.evaluate(COLOURS), seconds=30)
        page.get_by_role("button", name="By loop").click()
        assert pixel not in page.evaluate(COLOURS)
        expect(page.locator("#batch-legend")).to_contain_text("loop 4")


def test_a_slow_request_opens_its_waterfall(page, server):
    complete(server, "slow-one", workload="held")
    log_in(page)
    page.locator("#filter").select_option("held")
    page.get_by_role("button", name="slow-one").click()
    sentence = explanation(server, "slow-one")["verdict"]["sentence"]
    expect(page.locator("#waterfall .verdict")).to_have_text(sentence)
    expect(page.locator("#waterfall .part", has_text="Batching window")).to_be_visible()
    page.get_by_label("Request id").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#waterfall")).to_contain_text(f"there is no request '{MARKUP}'")


@pytest.mark.parametrize("route", ["chat", "text"])
def test_a_prompts_tokens_are_shaded_by_depth(page, server, route):
    def at_full_length(sent):
        sent.continue_(post_data=sent.request.post_data_json | {"ignore_eos": True, "seed": 1})

    page.route("**/completions", at_full_length)
    log_in(page)
    page.get_by_label("Prompt").fill("def read_config(path):")
    page.get_by_label("Send as").select_option(route)
    page.get_by_label("Tokens").fill("40")
    page.get_by_label("Exit").fill("0.2")
    page.get_by_role("button", name="Send").click()
    page.get_by_role("button", name="Explain").click()
    facts = page.locator("#waterfall .note", has_text="tokens in").inner_text()
    record = explanation(server, facts.split(" · ")[0])["record"]
    shades = page.locator("#answer span").evaluate_all(
        "spans => spans.map((span) => [+span.title.slice(6), span.style.background])"
    )
    assert len(shades) == record["completion_tokens"] == 40
    mean = sum(depth for depth, _ in shades) / len(shades)
    assert mean == pytest.approx(record["timings"]["mean_depth"], abs=0.001)
    assert len(dict(shades)) == len({shade for _, shade in shades}) > 1


def test_an_answer_stays_text_and_split_characters_are_whole(page):
    tokens = [MARKUP, r"bytes:\xf0\x9f", r"bytes:\x98\x80"]
    chunk = {"choices": [{"logprobs": {"tokens": tokens}, "depths": [1, 2, 3]}]}
    stream = f"data: {json.dumps(chunk)}\n\ndata: {json.dumps({'error': {'message': MARKUP}})}\n\n"
    page.route("**/v1/completions", lambda route: route.fulfill(body=stream))
    log_in(page)
    page.get_by_label("Prompt").fill(MARKUP)
    page.get_by_label("Send as").select_option("text")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer")).to_have_text(f"{MARKUP}😀")
    expect(page.locator("#answer-note")).to_have_text(MARKUP)
