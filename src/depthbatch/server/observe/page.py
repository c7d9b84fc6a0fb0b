"""The live page as one response, since only that one may be fetched without a key."""

import base64
import hashlib
from importlib import resources

_SCRIPTS = "common.js", "charts.js", "requests.js", "trial.js", "main.js"


def build_page() -> tuple[str, dict[str, str]]:
    """The HTML and its headers."""
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    html = _asset("page.html").replace("</style>", f"{style}</style>")
    html = html.replace("</script>", f"{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)};"
        " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none';"
        " frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, {"content-security-policy": policy}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
