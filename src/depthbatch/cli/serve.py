"""`depthbatch serve`."""

import dataclasses
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from depthbatch.errors import ConfigError, EngineError
from depthbatch.options import EngineOptions


def _in(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    host: Annotated[str, _in("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _in("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _in("Server", "Required of clients, if set.", envvar="DEPTHBATCH_API_KEY")
    ] = None,
    served_model_name: Annotated[str | None, _in("Server", "Instead of MODEL.")] = None,
    chat_template: Annotated[Path | None, _in("Server", "A Jinja file, for the model's.")] = None,
    revision: Annotated[str | None, _in("Model", "A branch, tag or commit on the hub.")] = None,
    device: Annotated[str, _in("Model", "auto or cpu.")] = EngineOptions.device,
    dtype: Annotated[
        str, _in("Model", "Of weights and cache: auto, float32 or bfloat16.")
    ] = EngineOptions.dtype,
    threads: Annotated[int | None, _in("Model", "Default: the cores that we may use.")] = None,
    policy: Annotated[str, _in("Batching", "depth or continuous.")] = EngineOptions.policy,
    max_num_seqs: Annotated[
        int, _in("Batching", "Requests that run at once.")
    ] = EngineOptions.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, _in("Batching", "Tokens in one step.")
    ] = EngineOptions.max_num_batched_tokens,
    max_model_len: Annotated[int | None, _in("Batching", "Prompt plus reply, at most.")] = None,
    kv_cache_tokens: Annotated[
        int | None, _in("Batching", "At full depth. Default: half of the free memory.")
    ] = None,
    prefix_caching: Annotated[bool, _in("Batching", "Reuse what prompts begin with.")] = True,
    depth: Annotated[int | None, _in("Looped models", "Loops. Default: the publisher's.")] = None,
    exit_criterion: Annotated[
        str | None, _in("Looped models", "gate-cdf, latent-diff or cosine.")
    ] = None,
    exit_threshold: Annotated[
        float | None, _in("Looped models", "Lets tokens exit early, which changes answers.")
    ] = None,
    min_depth: Annotated[int | None, _in("Looped models", "Loops before any exit.")] = None,
    random_weights: Annotated[
        bool, _in("Benchmarks", "Needs only a config.json.", "--random-weights")
    ] = False,
    replay_depths: Annotated[
        str | None, _in("Benchmarks", "Draw each token's depth from a list, such as 1,2,3,4.")
    ] = None,
    kernels: Annotated[
        str, _in("Benchmarks", "native, or the slow reference.")
    ] = EngineOptions.kernels,
) -> None:
    """Serve a model over OpenAI's API."""
    from depthbatch.server import run

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("depthbatch").setLevel(logging.INFO)
    given = {field.name: context.params[field.name] for field in dataclasses.fields(EngineOptions)}
    try:
        given["replay_depths"] = _integers(replay_depths)
        options = EngineOptions(**given)
        server = run.ServerOptions(host, port, api_key, served_model_name, chat_template)
        run.serve(model, server, options)
    except (ConfigError, EngineError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _integers(text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(map(int, text.split(",")))
    except ValueError:
        raise ConfigError(f"--replay-depths takes a list such as 1,2,3,4, not {text!r}") from None
