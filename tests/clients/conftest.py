import os

import pytest

from tests.server.running import serving

# Before any client is imported: none may report to its maker, or use the developer's own accounts.
for name in list(os.environ):
    if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_")):
        del os.environ[name]
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="session", autouse=True)
def server(own_folders):
    """Every client finds it, and its key, by these variables."""
    flags = "--served-model-name", "local", "--api-key", "sesame"
    with serving(os.environ["MODEL"], *flags) as server:
        url = f"http://127.0.0.1:{server.port}"
        os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "sesame"}
        os.environ |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "sesame"}
        yield server
