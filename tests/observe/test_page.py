"""The live page, in a real browser."""

import json
import shutil
from datetime import datetime

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.observe.helpers import KEY, MODEL, bearer, complete, explanation, held, sent_late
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
    return message.type == "error" and "Failed to load resource" not in message.text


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


def test_an_admin_sees_each_keys_usage_and_cancels_its_requests(page, server):
    complete(server, key="cy's", prompt=[5, 6, 7], max_tokens=2)
    log_in(page, "cy's")
    row = page.locator("#keys tr", has_text="cy (admin)")
    expect(row.locator("td")).to_have_text(["cy (admin)", *"010302", "1,200 · – · –"])
    with held(server, workload="forever") as (id, _):
        page.get_by_label(f"Cancel {id}").click()
        assert explanation(server, id)["record"]["error"] == "an admin key cancelled this request"
    page.get_by_role("button", name="Sign out").click()
    log_in(page, "bob's")
    expect(page.locator("#keys td:first-child")).to_have_text(["bob"])


def test_it_shows_attainment_and_the_cause_of_a_miss(page, server):
    id = sent_late(server)
    log_in(page)
    expect(page.locator("#targets")).to_contain_text("late: The first token target was met by 0%")
    expect(page.locator("#targets")).to_contain_text("Missed for: Slow client")
    page.get_by_label("Request id").fill(id)
    page.get_by_label("Request id").press("Enter")
    expect(page.locator("#waterfall")).to_contain_text("It missed the first token target of 100 ms")


def test_the_steps_are_laid_out_by_seat_workload_and_loop(server):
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
        expect(page.locator("#waiting")).to_contain_text("of 64 seats, 5")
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
    with_fields(page, ignore_eos=True, seed=1)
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


def send(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def find(page, id):
    page.get_by_label("Request id").fill(id)
    page.keyboard.press("Enter")


def with_fields(page, **fields):
    def add(sent):
        sent.continue_(post_data=sent.request.post_data_json | fields)

    page.route("**/completions", add)


@pytest.mark.parametrize(("token", "ignore_eos"), [("<|im_end|>", False), ("<|im_start|>", True)])
def test_special_tokens_are_not_printed(page, server, token, ignore_eos):
    [id] = server.http.post("/tokenize", json={"prompt": token}).json()["tokens"]
    with_fields(page, logit_bias={id: 100}, ignore_eos=ignore_eos, max_tokens=3)
    log_in(page)
    send(page, "Hi")
    expect(page.locator("#answer-note")).to_contain_text("First token")
    assert page.locator("#answer span").count() > 0
    assert page.locator("#answer").text_content() == ""


@pytest.mark.parametrize("way_out", ["signs out", "is revoked"])
def test_the_next_key_sees_nothing_of_the_last(page, server, way_out):
    complete(server, "anns-refusal", "ann's", model="anns-model")
    with_fields(page, ignore_eos=True, max_tokens=4)
    log_in(page, "ann's")
    send(page, "anns words")
    page.get_by_role("button", name="Explain").click()
    expect(page.locator("#waterfall .verdict")).to_be_visible()
    expect(page.locator("#errors")).to_contain_text("model_not_found")
    late = []  # replies that come after the key has gone
    page.route("**/v1/requests/*", lambda route: late.append(route))
    find(page, "anns-refusal")
    page.route("**/completions", lambda route: late.append(route))
    if way_out == "signs out":
        send(page, "anns words")
        wait_for(lambda: page.title() and len(late) == 2)
        page.get_by_role("button", name="Sign out").click()
    else:
        page.route("**/dashboard/data*", lambda route: route.fulfill(status=401), times=1)
    expect(page.locator("#state")).to_have_text("Locked")
    assert page.evaluate("sessionStorage.length") == 0
    log_in(page, "bob's")
    for route in late:
        route.continue_()
    with page.expect_response("**/dashboard/data*"), page.expect_response("**/dashboard/data*"):
        expect(page.locator("#state")).to_have_text("Live")
    for name in ("answer", "answer-note", "waterfall"):
        assert page.locator(f"#{name}").inner_html() == ""
    for label in ("Prompt", "Request id"):
        expect(page.get_by_label(label)).to_have_value("")
    expect(page.locator("#send")).to_have_text("Send")
    assert "anns" not in page.content()


def test_figures_are_not_live_while_the_server_is_gone_and_go_when_it_restarts(page, server):
    log_in(page)
    find(page, complete(server))
    expect(page.locator("#waterfall .verdict")).to_be_visible()
    expect(page.locator(".tiles")).to_have_css("opacity", "1")
    page.route("**/dashboard/data*", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("No answer from the server")
    expect(page.locator("#stale")).to_contain_text("Not live. These figures are from")
    expect(page.locator(".tiles")).to_have_css("opacity", "0.4")
    restarted = server.http.get("/dashboard/data").json() | {"started": 1e9}
    page.route("**/dashboard/data*", lambda route: route.fulfill(json=restarted))
    expect(page.locator("#started")).to_contain_text("2001")
    expect(page.locator("#state")).to_have_text("Live")
    assert page.locator("#stale").text_content() == page.locator("#waterfall").inner_html() == ""


def test_a_request_is_followed_from_the_queue_to_its_end(page, server):
    log_in(page)
    waterfall = page.locator("#waterfall")
    with held(server, workload="single", n=60, max_tokens=1000) as (first, _):
        wait_for(lambda: server.load()["running"])
        with held(server, workload="single") as (second, _):
            wait_for(lambda: "queued" in server.http.get(f"/v1/requests/{second}").text)
            others = server.http.get(f"/v1/requests/{second}", headers=bearer("bob's"))
            assert others.json()["error"]["code"] == "request_not_found"
            find(page, first)
            expect(waterfall).to_contain_text(f"{first} is running in the workload 'single'")
            find(page, second)
            expect(waterfall).to_contain_text(f"{second} is queued")
    expect(waterfall.locator(".verdict")).to_be_visible()
    arrived = datetime.fromtimestamp(explanation(server, second)["record"]["time"])
    expect(waterfall).to_contain_text(f"{arrived:%b} {arrived.day}, {arrived.year}")


def test_it_fits_a_phone(page, server):
    complete(server, "x" * 128, workload="held")
    complete(server, model="y" * 200)
    page.set_viewport_size({"width": 320, "height": 640})
    overflow = "document.documentElement.scrollWidth - innerWidth"
    expect(page.locator("#login")).to_be_visible()
    assert page.evaluate(overflow) == 0
    log_in(page)
    find(page, "x" * 128)
    expect(page.locator("#waterfall .verdict")).to_be_visible()
    assert page.evaluate(overflow) == 0


def test_the_root_leads_to_the_page_under_any_prefix(server):
    reply = server.http.get("/")
    assert (reply.status_code, reply.headers["location"]) == (307, "dashboard")
