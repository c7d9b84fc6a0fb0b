"""`depthbatch serve`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from depthbatch.core.errors import ConfigError, EngineError
from depthbatch.core.options import EngineOptions, ServerOptions

if TYPE_CHECKING:
    from depthbatch.core.config import Settings

_PATHS = "config", "chat_template", "state_dir", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"
_LISTS: dict[str, tuple[type, str]] = {
    "replay_depths": (int, "1,2,3,4"),
    "replay_acceptance": (float, ".56,.86,.95"),
}


def _in(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def serve(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="A Hugging Face name or folder, a GGUF file, or NAME:Q4_K_M."),
    ] = None,
    host: Annotated[str, _in("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _in("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _in("Server", "Required of clients, if set.", envvar="DEPTHBATCH_API_KEY")
    ] = None,
    served_model_name: Annotated[
        str | None, _in("Server", "One name or several, instead of MODEL.")
    ] = None,
    root_path: Annotated[str | None, _in("Server", "A proxy's prefix, such as /llm.")] = None,
    chat_template: Annotated[Path | None, _in("Server", "A Jinja file, for the model's.")] = None,
    config: Annotated[Path | None, _in("Server", "TOML with flags, workloads and keys.")] = None,
    cors_origins: Annotated[
        list[str] | None, _in("Server", "A site whose pages may call it, or *.", "--cors-origin")
    ] = None,
    drain_seconds: Annotated[
        float, _in("Server", "How long open requests get after SIGTERM.")
    ] = ServerOptions.drain_seconds,
    ssl_certfile: Annotated[Path | None, _in("TLS", "Serve HTTPS with this, in PEM.")] = None,
    ssl_keyfile: Annotated[Path | None, _in("TLS", "Its key, if that is in another file.")] = None,
    ssl_ca_certs: Annotated[Path | None, _in("TLS", "Who signs clients' certificates.")] = None,
    ssl_cert_reqs: Annotated[
        int, _in("TLS", "A client's certificate: 0 none, 1 optional, 2 required.")
    ] = ServerOptions.ssl_cert_reqs,
    ssl_ciphers: Annotated[str | None, _in("TLS", "OpenSSL's list, for TLS 1.2.")] = None,
    state_dir: Annotated[
        Path | None, _in("State", "Default: ~/.local/state/depthbatch/PORT.")
    ] = None,
    request_log_mb: Annotated[
        int, _in("State", "The request log's size on disk; 0 keeps none.")
    ] = ServerOptions.request_log_mb,
    log_stdout: Annotated[
        bool, _in("State", "Print each request's record.", "--log-stdout")
    ] = False,
    log_text: Annotated[bool, _in("State", "Log prompts and answers too.", "--log-text")] = False,
    otlp_traces_endpoint: Annotated[
        str | None, _in("State", "Send a span for each request to this OpenTelemetry collector.")
    ] = None,
    replicas: Annotated[int | None, _in("Replicas", "Run this many engines on Ray.")] = None,
    max_replicas: Annotated[
        int | None, _in("Replicas", "Add replicas up to this many while work queues.")
    ] = None,
    ray_address: Annotated[
        str | None, _in("Replicas", "Join this cluster. Default: start a local Ray.")
    ] = None,
    extra_models: Annotated[
        list[str] | None,
        _in("Model", "An embedder or a reranker to run beside it. Repeatable.", "--extra-model"),
    ] = None,
    convert: Annotated[
        str, _in("Model", "embed or classify: a decoder's task, if its files don't say.")
    ] = EngineOptions.convert,
    revision: Annotated[str | None, _in("Model", "A branch, tag or commit on the hub.")] = None,
    device: Annotated[
        str, _in("Model", "cpu, cuda, or auto for a GPU if any.")
    ] = EngineOptions.device,
    dtype: Annotated[
        str, _in("Model", "Of weights and cache: auto, float32 or bfloat16.")
    ] = EngineOptions.dtype,
    quantization: Annotated[
        str | None, _in("Model", "Round the weights as they load: int8, int4 or fp8.")
    ] = None,
    kv_cache_dtype: Annotated[
        str, _in("Model", "auto, or int8 or fp8 for nearly twice the tokens.")
    ] = EngineOptions.kv_cache_dtype,
    tokenizer: Annotated[
        str | None, _in("Model", "A name or folder, for the model's tokenizer and template.")
    ] = None,
    threads: Annotated[int | None, _in("Model", "Default: the cores that we may use.")] = None,
    deterministic: Annotated[
        bool, _in("Model", "The same bits in any batch. Without it, a GPU may use cuBLAS.")
    ] = EngineOptions.deterministic,
    gpu_memory_utilization: Annotated[
        float, _in("Model", "The cache grows until this share of the GPU's memory is in use.")
    ] = EngineOptions.gpu_memory_utilization,
    policy: Annotated[
        str, _in("Batching", "none, static, dynamic, continuous or depth.")
    ] = EngineOptions.policy,
    max_num_seqs: Annotated[
        int | None, _in("Batching", "Requests that run at once. Default: 64, or 256 on a GPU.")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, _in("Batching", "Tokens in one step. Default: 256, or 2048 on a GPU.")
    ] = None,
    max_model_len: Annotated[int | None, _in("Batching", "Prompt plus reply, at most.")] = None,
    clamp_max_tokens: Annotated[
        bool, _in("Batching", "Lower a max_tokens that would not fit.", "--clamp-max-tokens")
    ] = False,
    kv_cache_tokens: Annotated[
        int | None, _in("Batching", "At full depth. Default: by the free memory.")
    ] = None,
    cache_memory_share: Annotated[
        float, _in("Batching", "On a CPU, the share of the free memory that the cache may take.")
    ] = EngineOptions.cache_memory_share,
    prefix_caching: Annotated[bool, _in("Batching", "Reuse what prompts begin with.")] = True,
    share_prefixes: Annotated[
        bool, _in("Batching", "Reuse them across API keys too.", "--share-prefixes")
    ] = False,
    speculation: Annotated[
        str, _in("Batching", "auto, on or off. It never changes an answer.")
    ] = EngineOptions.speculation,
    depth: Annotated[int | None, _in("Looped models", "Loops. Default: the publisher's.")] = None,
    max_depth: Annotated[
        int | None, _in("Looped models", "The most loops that a request may ask for.")
    ] = None,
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
    replay_acceptance: Annotated[
        str | None, _in("Benchmarks", "Make up tokens whose drafts hold at these rates, by loop.")
    ] = None,
    kernels: Annotated[
        str, _in("Benchmarks", "native, or the slow reference.")
    ] = EngineOptions.kernels,
) -> None:
    """Serve a model over OpenAI's API. It also takes vLLM's flags."""
    try:
        settings = settings_of(context)
        if not (model := model or settings.file.model):
            context.fail("Missing argument 'MODEL'.")
        _serve(model, settings)
    except (ConfigError, EngineError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _serve(model: str, settings: "Settings") -> None:
    if settings.server.needs_ray:
        from depthbatch.replicas import run as several

        return several.serve(model, settings)
    from depthbatch.frontend.client import EngineProcess

    # First, so that the two processes do their slow imports side by side.
    with contextlib.closing(EngineProcess()) as process:
        from depthbatch.server import run as one

        return one.serve(model, settings, process)


def settings_of(context: typer.Context) -> "Settings":
    """From the flags of any command that names them as `serve` does."""
    from depthbatch.core.config import Settings

    given = {
        name: value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    } | context.meta["options"]
    for name in given.keys() & _PATHS:
        given[name] = Path(given[name])
    for name in given.keys() & _LISTS.keys():
        kind, example = _LISTS[name]
        try:
            given[name] = tuple(map(kind, given[name].split(",")))
        except ValueError:
            problem = f"takes a list such as {example}, not {given[name]!r}"
            raise ConfigError(f"--{name.replace('_', '-')} {problem}") from None
    return Settings.gather(given.get("config"), given)
