"""Models and shortcuts that many tests use."""

import json
import shutil
from pathlib import Path

from typer.testing import CliRunner

from depthbatch.cli.main import app

DATA = Path(__file__).parent / "data"
GOLDEN = DATA / "golden"
OURO_MINI = DATA / "ouro-mini"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LINES = (DATA / "ouro-mini-prompts.jsonl").read_text().splitlines()
MINI_PROMPTS = [json.loads(line)["prompt"] for line in _LINES]

HI = [{"role": "user", "content": "Hi"}]
HI_REPLY = "Hello! How can I help you today?"
APPLE = 11977  # " apple"


def run(llm, prompts, params):
    return llm.generate(prompts, params, progress=False)


def run_command(*arguments, exit_code=0):
    """`depthbatch`, in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def answer(result):
    """Everything that batching must not change."""
    return [(o.token_ids, o.text, o.depths, o.logprobs, o.finish_reason) for o in result.outputs]


def edited_copy(source, folder, file="config.json", **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return folder
