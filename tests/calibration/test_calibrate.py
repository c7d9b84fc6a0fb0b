import json
import math
import shutil

import numpy as np
import pytest
import torch

from depthbatch.calibration.choice import choose
from depthbatch.calibration.forcing import Scorer, Scores
from depthbatch.calibration.intervals import figures, ratio_of_sums
from depthbatch.calibration.passages import Passage, Reader
from depthbatch.calibration.replies import with_replies
from depthbatch.calibration.report import build_report, describe
from depthbatch.calibration.sweep import Measurement
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.config import Settings
from depthbatch.core.options import EngineOptions
from depthbatch.engine.build import build_engine
from depthbatch.frontend.tokenizer import Tokenizer
from tests.models.test_depths import model_of
from tests.models.tiny import random_prompts
from tests.support import DATA, GOLDEN, OURO_MINI, run_command

PROMPTS = DATA / "ouro-mini-prompts.jsonl"


def run_calibrate(words, *arguments, model=OURO_MINI, exit_code=0):
    return run_command("calibrate", model, *words.split(), *arguments, exit_code=exit_code)


def engine_of(model):
    options = EngineOptions(dtype="float32", prefix_caching=False, speculation="off")
    return build_engine(Checkpoint.open(model), options)


def scorer_of(model):
    return Scorer(engine_of(model), concurrency=16)


@pytest.mark.parametrize("family", ["ouro", "huginn"])
def test_forced_tokens_get_the_publishers_losses_and_exits(family):
    expected = json.loads((GOLDEN / family / "expected.json").read_text())
    rule, scorer = expected["exit_rule"], scorer_of(GOLDEN / family)
    state = {"initial_state": "zeros"} if expected["initial_state"] else {}
    settings = {
        "reduced": {"depth": expected["reduced_depth"]},
        "adaptive": {"exit_threshold": rule["threshold"], "min_depth": rule["min_depth"]},
    }
    for name, fields in settings.items():
        runs = [case[name] for case in expected["cases"]]
        passages = [
            Passage(tuple(c["prompt"]), tuple(c[name]["tokens"])) for c in expected["cases"]
        ]
        for run, scores in zip(runs, scorer.score(passages, fields | state)[0], strict=True):
            depths = run.get("depths") or [fields["depth"]] * len(run["tokens"])
            assert scores.depths.tolist() == depths
            np.testing.assert_allclose(-scores.losses, run["logprobs"], atol=5e-4)


@pytest.mark.parametrize("kind", ["dory", "inkling"])
def test_a_model_that_may_go_deeper_is_scored_at_every_depth(kind, tmp_path):
    model_of(kind).save_pretrained(tmp_path)
    shutil.copy(OURO_MINI / "tokenizer.json", tmp_path)
    texts = random_prompts(*range(12, 20))
    lines = (json.dumps({"prompt": tokens}) for tokens in texts)
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    flags = "--own-words --rounds 4 --set kv_cache_tokens=512 --json"
    run_calibrate(flags, out := tmp_path / "out.json", "--prompts", prompts, model=tmp_path)
    trials = json.loads(out.read_text())["trials"]
    assert [trial["name"] for trial in trials] == ["depth 2", "depth 4", "depth 3", "depth 1"]
    for trial in trials:
        model, losses = model_of(kind, trial["fields"]["depth"]), []
        for tokens in texts:
            cut = len(tokens) // 4
            logprobs = model(torch.tensor([tokens[:-1]])).logits[0, cut - 1 :].log_softmax(-1)
            losses += (-logprobs[range(len(logprobs)), tokens[cut:]]).tolist()
        assert trial["loss"]["value"] == pytest.approx(np.mean(losses), abs=1e-3)


def test_tokens_that_the_model_would_not_choose_are_scored_all_the_same():
    # The chances of all the tokens that could come second add up to one.
    passages = [Passage((5, 6), (7, token)) for token in range(320)]
    scores, _ = scorer_of(GOLDEN / "ouro").score(passages, {"exit_threshold": 0.3})
    losses = np.array([each.losses[1] for each in scores])
    assert np.exp(-losses).sum() == pytest.approx(1, abs=1e-4)
    assert {each.best_tokens[1] for each in scores} == {losses.argmin()}


def test_replies_are_drawn_from_the_models_own_distribution():
    loaded, answered = engine_of(GOLDEN / "ouro"), Passage((5, 6), (1, 2, 3))
    every = [Passage((5, 6), (token,)) for token in range(320)]
    losses = np.array([each.losses[0] for each in Scorer(loaded, 64).score(every, {})[0]])
    kept, *replied = with_replies(loaded, [answered, *[Passage((5, 6), ())] * 1000], 1, [], seed=0)
    assert kept == answered
    entropy = np.exp(-losses) @ losses
    assert losses[[each.scored for each in replied]].mean() == pytest.approx(entropy, rel=0.05)
    [ended] = with_replies(loaded, [Passage((5, 6), ())], 50, list(range(100, 320)), seed=0)
    assert max(ended.scored[:-1], default=0) < 100 <= ended.scored[-1]


def test_intervals_cover_the_truth_as_often_as_they_claim():
    random, covered = np.random.default_rng(1), 0
    for _ in range(60):
        counts = random.integers(5, 50, 40)
        interval = ratio_of_sums(counts * random.normal(2, 1, 40), counts)
        covered += interval.low <= 2 <= interval.high
        assert interval.high - interval.low < 1.1
    assert covered >= 52


def measurement(fields, seconds, added, held_out=None):
    losses = [added, added if held_out is None else held_out] * 10
    scores = [Scores(np.full(4, 2 + loss), np.full(4, 3), np.zeros(4)) for loss in losses]
    return Measurement(fields, scores, [seconds * noise for noise in (1, 1.1, 0.9, 1)], 80)


def gate(threshold):
    return {"exit_criterion": "gate-cdf", "exit_threshold": threshold}


@pytest.mark.parametrize(
    ("others", "config", "words"),
    [
        (
            [
                measurement({"depth": 3}, 3, 0.01),
                measurement(gate(0.3), 2, 0.01),
                measurement(gate(0.1), 1, 0.1),
            ],
            ['exit_criterion = "gate-cdf"', "exit_threshold = 0.3"],
            "Early exits beat a fixed depth",
        ),
        (
            [measurement({"depth": 3}, 3, 0.01), measurement(gate(0.3), 3, 0)],
            ["depth = 3"],
            "A fixed depth does as well as early exits",
        ),
        ([measurement({"depth": 3}, 3, 0.01, held_out=0.05)], ["depth = 4"], "it fails the check"),
        (
            [measurement({"depth": 6}, 8, -0.25), measurement({"depth": 3}, 3, 0.01)],
            ["depth = 3"],
            "depth 6 lowers the loss by 0.250, at 0.50 times the speed of depth 4",
        ),
        (
            [measurement({"depth": 2}, 2, 0.5), measurement(gate(0.9), 5, 0)],
            ["depth = 4"],
            "Keep full depth",
        ),
    ],
)
def test_the_fastest_setting_within_the_limit_is_recommended(others, config, words):
    measurements = [measurement({"depth": 4}, 4, 0), *others]
    choice = choose(measurements, 0.02)
    settings = dict.fromkeys(("model", "engine", "prompts", "concurrency", "depth"))
    report = build_report(measurements, choice, settings | {"max_loss": 0.02})
    findings = describe(report, measurements, choice, [])
    assert findings.config == config
    assert words in " ".join(findings.advice)
    assert figures(others[0], measurements[0])["speedup"].value == pytest.approx(
        4 / others[0].seconds[0]
    )


def test_answers_are_scored_and_a_text_without_one_may_score_itself(tmp_path):
    checkpoint = Checkpoint.open(OURO_MINI)
    lines = [{"prompt": f"def f{n}():", "answer": " pass"} for n in range(8)]
    lines += [lines[0], {"prompt": list(range(10, 22))}, {"prompt": "x"}, {"prompt": [9999] * 4}]
    lines += [{"prompt": "x " * 2000, "answer": "y"}]
    (tmp_path / "text").write_text("\n".join(map(json.dumps, lines)))
    reader = Reader(tmp_path / "text", checkpoint, own_words=True)
    passages = reader.passages(100, max_tokens=5, context=1024, vocabulary=4096, seed=0)
    prompt, answer = (Tokenizer(checkpoint).encode(t, True, "") for t in ("def f0():", " pass"))
    assert len(passages) == 9
    assert Passage(tuple(prompt), tuple(answer)) in passages
    assert Passage((10, 11, 12), (13, 14, 15, 16, 17)) in passages
    for cause in ("repeats another", "too short", "from 0 to 4095", "fills the context"):
        assert any(note.startswith("1 left out") and cause in note for note in reader.notes)


def test_the_command_writes_a_configuration_and_a_page(tmp_path):
    prompts = tmp_path / "<b>.jsonl"
    prompts.write_text(PROMPTS.read_text())
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "html", "svg", "toml")}
    run_calibrate(
        "--passages 8 --max-tokens 8 --depths 1 --thresholds 0.2,1 --rounds 4 --prompts",
        prompts,
        *(word for kind, path in files.items() for word in (f"--{kind}", path)),
    )
    report = json.loads(files["json"].read_text())
    full, one, early, never = report["trials"]
    assert one["mean_depth"]["value"] == 1 < early["mean_depth"]["value"] < 4
    assert one["added_loss"]["low"] > 0.1
    assert one["agreement"]["value"] < early["agreement"]["value"] <= 1
    assert never["loss"] == full["loss"]
    assert full["loss"]["value"] < math.log(4096) / 2
    chosen = next(row for row in report["trials"] if row["name"] == report["recommended"])
    assert Settings.gather(files["toml"], {}).file.flags == chosen["fields"]
    assert "&lt;b&gt;.jsonl" in files["html"].read_text()
    assert "Loss against speed" in files["svg"].read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--depths 9", "depth must be an integer from 1 to 4"),
        ("--thresholds 0.2,2", "exit_threshold must be a number from 0 to 1"),
        ("--thresholds 0.2,", "--thresholds must be a number"),
        ("--exit-criterion cosine", "allowed: gate-cdf"),
        ("--max-loss nan", "--max-loss is in nats"),
        ("--set speculation=on", "cannot change speculation"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, message):
    assert message in run_calibrate(f"{flags} --prompts", PROMPTS, exit_code=2).stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one prompt\nand another\n", "has 2 usable texts"),
        ("input_tokens,output_tokens\n5,5\n", "calibration needs text"),
    ],
)
def test_a_file_with_too_little_text_is_refused(content, message, tmp_path):
    (tmp_path / "text").write_text(content)
    assert message in run_calibrate("--prompts", tmp_path / "text", exit_code=2).stderr
