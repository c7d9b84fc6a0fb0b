"""The manual's retrieval example, as it is printed."""

import re
from pathlib import Path

from tests.server.running import serving

MANUAL = (Path(__file__).parents[2] / "docs" / "embeddings.md").read_text()


def test_both_clients_index_search_rerank_and_answer(capsys):
    command = re.search(r"```sh\ndepthbatch serve (.*?)```", MANUAL, re.DOTALL)[1]
    with serving(*command.replace("\\", "").split()) as server:
        names = {}
        for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[:2]:
            exec(example.replace(":8000", f":{server.port}"), names)
            assert names.pop("prompt").startswith("On Sundays the library closes at 4 pm.")
            assert re.search("4(:00)? ?pm", capsys.readouterr().out, re.IGNORECASE)
