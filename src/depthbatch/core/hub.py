"""Fetches files from the Hugging Face Hub, or finds them in its cache."""

from pathlib import Path
from typing import Any

from depthbatch.core.errors import ConfigError


def list_files(name: str, revision: str | None) -> list[str]:
    """If the hub doesn't answer, those that were fetched before."""
    from huggingface_hub import HfApi, constants

    try:
        info = HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # `download` names the cause
        folder = download(name, revision, [])
        return [str(path.relative_to(folder)) for path in folder.rglob("*")]
    return [file.rfilename for file in info.siblings or ()]


def download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    silence = _why_unreachable(name, revision)
    try:
        options: dict[str, Any] = {"revision": revision, "local_files_only": bool(silence)}
        return Path(snapshot_download(name, allow_patterns=files, **options))
    except errors.GatedRepoError:
        cause = "it is gated. Accept its terms there, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "there is no such model, or it is private and HF_TOKEN does not open it"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except Exception as error:  # its HTTP client's errors, and Xet's, pass through as they are
        cause = silence or _one_line(error)
    raise ConfigError(
        f"{name} is not a folder, and could not be fetched from the Hugging Face Hub: {cause}"
    )


def _why_unreachable(name: str, revision: str | None) -> str | None:
    """`snapshot_download` waits for ever for a silent hub, even with the model in its cache."""
    from huggingface_hub import HfApi, constants, errors

    try:
        HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HfHubHTTPError:
        return None
    except Exception as error:
        return _one_line(error)
    return None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
