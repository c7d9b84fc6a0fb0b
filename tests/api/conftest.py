import pytest

from tests.api.dialects import SCRIPTING
from tests.server.running import serving
from tests.text.templates import THINKING, with_tag_tokens

_PATCH = f"""{SCRIPTING}
from depthbatch.server import connection
connection.STALLED_SECONDS, connection.SENDING_SECONDS, connection.MAX_CONNECTIONS = 1, 2, 50"""


@pytest.fixture(scope="session")
def mini(tmp_path_factory):
    """A looped model whose template and tokens are like Qwen3's."""
    model = with_tag_tokens(tmp_path_factory.mktemp("model"), THINKING)
    flags = "--served-model-name", "mini", "--cors-origin", "https://app.example"
    with serving(model, *flags, "--threads", "1", patch=_PATCH) as running:
        yield running
