"""Certificate authorities that kubectl trusts, against a server on loopback."""

import datetime as dt
import ipaddress
import json
import ssl

import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support import gateways
from tfx_k8s_trainer._backends.kubernetes.client.api import Api, ApiError

ISSUERS = {"root": "root", "intermediate": "root", "server": "intermediate", "stranger": "root"}
KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ISSUERS}


def certificate(name):
    """None has key identifiers."""
    issuer = x509.Name.from_rfc4514_string(f"CN={ISSUERS[name]}")
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    now = dt.datetime.now(dt.timezone.utc)
    day = dt.timedelta(days=1)
    draft = x509.CertificateBuilder(issuer, subject, KEYS[name].public_key(), 1, now - day, now + day)
    if name == "server":
        extension = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    else:
        extension = x509.BasicConstraints(ca=True, path_length=None)
    signed = draft.add_extension(extension, critical=False).sign(KEYS[ISSUERS[name]], hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM)


@pytest.fixture(params=[0, ssl.VERIFY_X509_STRICT], ids=["usual", "as on Python 3.13"])
def ask_trusting(request, tmp_path, monkeypatch):
    create = urllib3.util.create_urllib3_context
    monkeypatch.setattr(urllib3.util, "create_urllib3_context", lambda: with_flags(create(), request.param))
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    chain = certificate("server") + certificate("intermediate") + KEYS["server"].private_bytes(*form)
    (tmp_path / "server.pem").write_bytes(chain)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")

    def ask(authority):
        (tmp_path / "ca.crt").write_bytes(certificate(authority))
        config = {
            "current-context": "here",
            "contexts": [{"name": "here", "context": {"cluster": "c", "user": "me"}}],
            "clusters": [{"name": "c", "cluster": {"server": door.url, "certificate-authority": "ca.crt"}}],
            "users": [{"name": "me", "user": {"token": "mine"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        return Api().request("GET", "/", retry_timeout=0)["who"]

    with gateways.Server(gateways.Door, tls, revoked=set()) as door:
        yield ask


def with_flags(tls, flags):
    tls.verify_flags |= flags
    return tls


def test_any_authority_of_the_servers_chain_is_enough_and_no_other_is(ask_trusting):
    assert ask_trusting("root") == ask_trusting("intermediate") == "Bearer mine"
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        ask_trusting("stranger")
