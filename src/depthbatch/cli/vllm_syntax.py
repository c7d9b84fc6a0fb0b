"""Reads a command line as vLLM does, and leaves only our own flags to Typer and to `--help`."""

import re
from collections import deque
from collections.abc import Collection
from typing import Any

import typer
from typer.core import TyperCommand

from depthbatch.core.errors import ConfigError
from depthbatch.core.logs import log_to_stderr
from depthbatch.core.vllm_flags import FLAGS, SHORT_FORMS, YAML_SUFFIXES, from_vllm

_THEIRS = {f"--{name.replace('_', '-')}": flag for name, flag in FLAGS.items()}
_LISTS = "--served-model-name", "--api-key"


class VllmCommand(TyperCommand):
    """The options that it reads by itself are in the context's `meta["options"]`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        log_to_stderr()
        own = {
            flag: not getattr(param, "is_flag", False)
            for param in self.get_params(ctx)
            for flag in (*param.opts, *param.secondary_opts)
            if flag.startswith("-")
        }
        try:
            args, options = _split(args, own)
            ctx.meta["options"] = from_vllm({k.replace("-", "_"): v for k, v in options.items()})
        except ConfigError as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None
        return super().parse_args(ctx, args)


def _split(args: list[str], own: dict[str, bool]) -> tuple[list[str], dict[str, Any]]:
    """The words for Typer, and vLLM's options. `own` says which of our flags take a value."""
    known = {*own, *_THEIRS, *_LISTS, "--model"}
    words, ours, models = deque(args), list[str](), list[str]()
    options: dict[str, Any] = {}
    lists: dict[str, list[str]] = {}
    while words and (word := words.popleft()) != "--":
        if not word.startswith("-"):
            models.append(word)
            continue
        spelled, equals, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        flag = _full_name(spelled, known)
        if flag in _THEIRS and _THEIRS[flag].is_switch:
            options[flag[2:]] = attached if equals else True
        elif flag not in known or own.get(flag) is False:
            ours.append(flag + equals + attached)
        elif not (equals or words):
            raise ConfigError(f"{flag} needs a value")
        else:
            value = attached if equals else words.popleft()
            if flag in _THEIRS:
                options[flag[2:]] = value
            elif flag in _LISTS:
                lists[flag] = [value]
                while words and not equals and not words[0].startswith("-"):
                    lists[flag].append(words.popleft())
            elif flag == "--model":
                models.append(value)
            else:
                ours += flag, value
    models += words
    # In `--served-model-name NAME MODEL` the list took the model, unless vLLM's file names one.
    longer = [values for values in lists.values() if len(values) > 1]
    if longer and not models and not any(word.endswith(YAML_SUFFIXES) for word in ours):
        models.append(longer[-1].pop())
    if len(lists.get("--api-key", ())) > 1:
        raise ConfigError("--api-key takes one key: list several under [keys] in --config")
    options |= {flag[2:]: v[0] if len(v) == 1 else tuple(v) for flag, v in lists.items()}
    if "--model" in own and len(models) == 1:
        return [*ours, "--model", *models], options
    return [*ours, "--", *models], options


def _full_name(spelled: str, known: Collection[str]) -> str:
    """vLLM takes underscores, `--flag.key` for a key of its JSON, and any unambiguous beginning."""
    flag = spelled.partition(".")[0].replace("_", "-")
    if (flag := SHORT_FORMS.get(flag, flag)) in known:
        return flag
    matches = [name for name in known if name.startswith(flag)]
    return matches[0] if len(matches) == 1 else spelled
