import re
from html.parser import HTMLParser

import pytest

from depthbatch.bench.charts import Axis
from depthbatch.bench.tables import number
from depthbatch.bench.targets import parse_targets

HOSTILE = "<script>[bold]{{x}}\x1b[31m"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_has_its_pictures_and_text_stays_text(bench, mock, tmp_path):
    url, path = mock(ttft_ms=1, gap_ms=1, refuse_every=6), tmp_path / "page.html"
    flags = "--rate 100,200 --requests 6 --output-tokens 3 --rounds 2 --price-per-hour 1"
    names = ["--variant", "name=plain", "--variant", f"name='{HOSTILE}\udc80'"]
    result = bench(f"--url {url} {flags} --html {path}", *names)
    page = Page(path)
    shown = "<script>[bold]{{x}}\\x1b[31m\\udc80"
    assert shown in result.stdout
    assert shown in page.text
    assert "Too few samples" in result.stdout
    assert not {"script", "img", "iframe"} & {tag for tag, _ in page.tags}
    assert all(
        given["href"].startswith(("#", "data:")) for _, given in page.tags if "href" in given
    )
    classes = [given.get("class") for _, given in page.tags]
    assert (classes.count("bar"), classes.count("fault")) == (24, 4)  # two targets at two rates
    lines = [given["points"].split() for tag, given in page.tags if tag == "polyline"]
    assert [len(points) for points in lines] == [2] * (4 * 2 * (2 + 3))
    assert (result.report["format"], result.report["version"]) == ("depthbatch-bench", 1)


def test_the_result_comes_first(bench, mock, tmp_path):
    url, path = mock(ttft_ms=1, gap_ms=1), tmp_path / "page.html"
    flags = "--concurrency 1,2 --requests 4 --output-tokens 3 --rounds 1 --slo e2e=100s"
    names = "--variant", "name=fast", "--variant", "name=slow body.fail_every=1"
    result = bench(f"--url {url} {flags} --html {path}", *names, exit_code=1)
    fast, slow = result.stdout.splitlines()[:2]
    best = max(result.report["summary"], key=lambda row: row["all"]["output_tokens_per_s"])
    rate, ttft = number(best["all"]["output_tokens_per_s"]), number(best["all"]["ttft_ms"]["p50"])
    assert fast.startswith(f"fast, at its busiest ({best['load']}): {rate} output tokens a second")
    assert f"4 of 4 requests answered; first token in {ttft} ms" in fast
    assert slow.endswith(": 0 of 4 requests answered; 0.0% met the latency targets.")
    text = Page(path).text
    assert text.index(fast) < text.index(slow) < text.index("Target fast")


def test_a_page_is_written_when_nothing_was_answered(bench, mock, tmp_path):
    path = tmp_path / "page.html"
    bench(f"--url {mock(fail_every=1)} --burst 2 --html {path}", exit_code=1)
    assert "HTTP 500: as planned" in Page(path).text


@pytest.mark.parametrize("values", [[0], [3], [0.004, 0.02], [2, 90_000], [100, 100]])
def test_an_axis_holds_its_values(values):
    axis = Axis.over("x", values, 10, 110, log=True)
    assert all(10 <= axis(value) <= 110 for value in values)
    assert 2 <= len(axis.ticks) <= 8


def test_settings_go_from_shared_to_own_to_variant():
    urls = ["http://a:1 model=own", "http://b:2 name=peer"]
    specs = parse_targets(urls, [], {"model": "all", "body.k": "1"}, ["body.k=[2]", "name=plain"])
    assert [(spec.name, spec.settings["model"], spec.body["k"]) for spec in specs] == [
        ("a:1 model=own body.k=[2]", "own", [2]),
        ("a:1 model=own plain", "own", 1),
        ("peer body.k=[2]", "all", [2]),
        ("peer plain", "all", 1),
    ]


def test_a_dry_run_needs_no_target(bench):
    result = bench("--dry-run --input-tokens 40 --length-scale 0.5 --burst 3")
    assert "input tokens: mean 20, p50 20" in result.stdout
    assert "scaled by 0.5" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to measure"),
        ("--url ftp://localhost", "is not a URL"),
        ("--url URL --rate 1,x", "rate must be a number, not 'x'"),
        ("--url URL --rate 1,2 --speedup 1,2", "only one flag may list"),
        ("--url URL --speedup 2 --concurrency 2", "--speedup has no effect"),
        ("--url URL --rate 2 --scenario DIR/mix", "--rate has no effect"),
        ("--url URL --sweep", "add --slo"),
        ("--url URL --sweep --slo ttft=1s --concurrency 2", "open-loop"),
        ("--url URL --set depth=2", "is written body.depth"),
        ("--url URL --set depth", "expected KEY=VALUE"),
        ("--url URL --timeout nan", "positive and finite"),
        ("--url URL --dataset DIR/absent", "absent cannot be read: No such file"),
        ("--url URL --html DIR/absent/page.html", "its folder does not exist"),
        ("--url URL --dataset DIR/prompts --html DIR/prompts", "uses it for something else"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(bench, mock, tmp_path, flags, message):
    (tmp_path / "prompts").write_text("Hello there\n")
    (tmp_path / "mix").write_text("[streams.a]\nrate = 1\n")
    flags = flags.replace("URL", mock()).replace("DIR", str(tmp_path))
    assert re.search(f"^Error: .*{re.escape(message)}", bench(flags, exit_code=2).stderr)
