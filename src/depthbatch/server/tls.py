"""The `--ssl-*` flags become a context, or an error that names the flag."""

import contextlib
import ssl
from collections.abc import Iterator

from depthbatch.core.errors import ConfigError
from depthbatch.core.options import ServerOptions


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_certificate(context, options)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    if options.ssl_ca_certs:
        with _blaming(f"--ssl-ca-certs {options.ssl_ca_certs} must hold certificates in PEM"):
            context.load_verify_locations(options.ssl_ca_certs)
    if options.ssl_ciphers:
        with _blaming("--ssl-ciphers must be a list of OpenSSL's ciphers"):
            context.set_ciphers(options.ssl_ciphers)
    return context


def renew_certificate(context: ssl.SSLContext, options: ServerOptions) -> None:
    tls_context(options)  # a trial, since a failure would leave the context with no key
    _load_certificate(context, options)


def _load_certificate(context: ssl.SSLContext, options: ServerOptions) -> None:
    certificate, key = options.ssl_certfile, options.ssl_keyfile
    assert certificate
    files = f"--ssl-certfile {certificate}" + (f" and --ssl-keyfile {key}" if key else "")
    with _blaming(f"{files} must hold a certificate and its key, in PEM and with no password"):
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL waits for one


@contextlib.contextmanager
def _blaming(rule: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{rule}: {error.strerror or error.args[0]}") from None
