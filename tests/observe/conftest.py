import pytest

from tests.observe.helpers import KEY, MODEL, bearer
from tests.server.running import serving
from tests.support import OURO_MINI

CONFIG = """
threads = 1  # steadier on a busy machine
speculation = "off"  # auto follows the machine's speed
max_num_seqs = 64
kv_cache_tokens = 4096
chat_template = "slow.jinja"
state_dir = "state"
[workloads.held]
window_ms = 500
[workloads.forever]
window_ms = 600_000
[workloads.single]
max_batch_size = 1
max_queue = 64
[workloads.few]
max_batch_size = 4
[workloads.many]
max_batch_size = 60
max_queue = 1024
[workloads.impatient]
max_batch_size = 1
queue_timeout_ms = 50
[workloads.low]
priority = 20
[workloads.counted]
[workloads.late]
target_ttft_ms = 100
target_gap_ms = 60_000
[workloads.hurried]
target_ttft_ms = 60_000
target_gap_ms = 0.001
[keys.ann]
secret = "ann's"
[keys.bob]
secret = "bob's"
[keys.cy]
secret = "cy's"
admin = true
requests_per_minute = 1200
"""
TEMPLATE = """
{%- for _ in range(spins | default(0)) %}{% for _ in range(100000) %}{% endfor %}{% endfor %}
{{- messages[0].content }}"""


@pytest.fixture(scope="session")
def observed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    (folder / "config.toml").write_text(CONFIG)
    (folder / "slow.jinja").write_text(TEMPLATE)
    flags = "--config", folder / "config.toml", "--api-key", KEY, "--served-model-name", MODEL
    with serving(OURO_MINI, *flags) as running:
        running.http.headers.update(bearer(KEY))
        running.state_dir = folder / "state"
        yield running


@pytest.fixture
def server(observed):
    observed.wait_until_idle()
    return observed
