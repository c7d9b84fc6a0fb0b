import pytest

from tests.server.running import serving
from tests.text.templates import THINKING, with_tag_tokens

# No small model thinks or calls tools on cue. Given the template variable `script`, a grammar makes
# this one say that text, and everything after the engine takes it for the model's own choice.
# The variable `grammar` reaches the engine unchecked.
_PATCH = """
import dataclasses, json, re
from depthbatch.frontend.intake import Intake
from depthbatch.server import connection

def prepare(self, prompts, *others, prepare=Intake.prepare):
    groups = prepare(self, prompts, *others)
    variables = getattr(prompts[0][0], "variables", {})
    if script := variables.get("script"):
        parts = filter(None, re.split("(</?(?:think|tool_call)>)", script))
        rule = " ".join(part if part[0] == "<" else json.dumps(part) for part in parts)
        variables = {"grammar": f"start: {rule}"}
    if grammar := variables.get("grammar"):
        for choice in groups[0]:
            choice.request = dataclasses.replace(choice.request, grammar=grammar)
    return groups

Intake.prepare = prepare
connection.STALLED_SECONDS, connection.SENDING_SECONDS, connection.MAX_CONNECTIONS = 1, 2, 50"""


@pytest.fixture(scope="session")
def mini(tmp_path_factory):
    """A looped model whose template and tokens are like Qwen3's."""
    model = with_tag_tokens(tmp_path_factory.mktemp("model"), THINKING)
    flags = "--served-model-name", "mini", "--cors-origin", "https://app.example"
    with serving(model, *flags, "--threads", "1", patch=_PATCH) as running:
        yield running
