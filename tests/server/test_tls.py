import signal
import ssl

import httpx
import pytest
import trustme

from depthbatch.core.errors import ConfigError
from depthbatch.core.options import ServerOptions
from depthbatch.server.tls import tls_context
from tests.server.running import serving, wait_for
from tests.support import OURO_MINI


def issue(authority, folder):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")


def test_it_serves_https_checks_clients_and_renews_its_certificate(tmp_path):
    first, second, clients = trustme.CA(), trustme.CA(), trustme.CA()
    issue(first, tmp_path)
    clients.cert_pem.write_to_path(tmp_path / "ca.pem")
    flags = ["--ssl-certfile", tmp_path / "cert.pem", "--ssl-keyfile", tmp_path / "key.pem"]
    flags += ["--ssl-ca-certs", tmp_path / "ca.pem", "--ssl-cert-reqs", "2", "--threads", "1"]

    def complete(trusted, signer=clients, scheme="https"):
        trusted.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        if signer:
            signer.issue_cert("client.example").configure_cert(context)
        url = f"{scheme}://127.0.0.1:{server.port}/v1/completions"
        body = {"prompt": "def", "max_tokens": 2, "stream": True}
        return httpx.post(url, json=body, verify=context, trust_env=False, timeout=60).text

    def reload(outcome):
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: outcome in server.log.read_text(), 30)

    with serving(OURO_MINI, *flags) as server:
        assert "Ready at https://" in server.log.read_text()
        assert complete(first).endswith("data: [DONE]\n\n")
        for arguments in [(second,), (first, None), (first, second), (first, clients, "http")]:
            with pytest.raises((httpx.TransportError, ssl.SSLError)):
                complete(*arguments)
        (tmp_path / "key.pem").write_text("half written")
        reload("the old one stays")
        assert "[DONE]" in complete(first)
        issue(second, tmp_path)
        reload("Reloaded the certificate")
        assert "[DONE]" in complete(second)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("ssl_certfile", "missing.pem", "--ssl-certfile .*missing.pem.*No such file"),
        ("ssl_keyfile", "cert.pem", "--ssl-keyfile .*a certificate and its key"),
        ("ssl_ca_certs", "key.pem", "--ssl-ca-certs .*must hold certificates"),
        ("ssl_ciphers", "rot13", "--ssl-ciphers"),
    ],
)
def test_a_wrong_file_is_named_by_its_flag(tmp_path, monkeypatch, name, wrong, message):
    issue(trustme.CA(), tmp_path)
    monkeypatch.chdir(tmp_path)
    options = {"ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem", name: wrong}
    with pytest.raises(ConfigError, match=message):
        tls_context(ServerOptions(**options))
