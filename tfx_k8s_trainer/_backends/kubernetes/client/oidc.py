"""Gets the ID token of a kubeconfig's `oidc` auth-provider, for `credentials`.

An expired token is renewed at the issuer, and saved as kubectl saves it.
"""

from __future__ import annotations

import base64
import functools
import json
import logging
import math
import os
import shutil
import tempfile
import threading
import time
import urllib.parse
from pathlib import Path
from typing import Any

import urllib3
import yaml

from tfx_k8s_trainer._backends.kubernetes.client import kubeconfig, transport
from tfx_k8s_trainer._backends.kubernetes.client.kubeconfig import AccessError, KubeconfigEntry, KubeContext
from tfx_k8s_trainer._debug import swallowed

_log = logging.getLogger(__name__)
_EARLY_SECONDS = 10.0
_TIMEOUT = urllib3.Timeout(connect=5, read=15)
_REDIRECTS = urllib3.Retry(total=3, connect=0, read=0, other=0, respect_retry_after_header=False)
_LOG_IN = "Log in to the cluster again"

# Many issuers take a refresh token only once, so the whole process shares what each has been exchanged for.
_exchanging = threading.Lock()
_exchanged: dict[str, dict[str, str]] = {}


def id_token(context: KubeContext) -> tuple[str, float]:
    """The token, and the time at which it expires."""
    user = context.user
    in_file = dict(user.fields["auth-provider"].get("config") or {})
    with _exchanging:
        in_memory = {**in_file, **_exchanged.get(in_file.get("refresh-token", ""), {})}
        settings = max(in_memory, in_file, key=_expiry_of_token)
        if _expiry_of_token(settings) - time.time() < _EARLY_SECONDS:
            if not settings.get("refresh-token"):
                raise AccessError(f"{user.name} has neither a valid id-token nor a refresh-token. {_LOG_IN}")
            tokens = _exchanged[in_file["refresh-token"]] = _exchange(KubeconfigEntry(user.name, user.file, settings))
            settings = {**settings, **tokens}
            _save(user.file, in_file["refresh-token"], tokens)
    return settings["id-token"], _expiry_of_token(settings)


def _expiry_of_token(settings: dict[str, Any]) -> float:
    try:
        claims = json.loads(base64.urlsafe_b64decode(settings["id-token"].split(".")[1] + "=="))
        return float(claims.get("exp", math.inf))
    except (AttributeError, LookupError, TypeError, ValueError):
        return -math.inf


def _exchange(provider: KubeconfigEntry) -> dict[str, str]:
    settings = provider.fields
    issuer, spent = settings["idp-issuer-url"].rstrip("/"), settings["refresh-token"]
    ways = _ways_to_name(settings["client-id"], settings.get("client-secret"))
    try:
        with transport.to_issuer(issuer, provider.content("idp-certificate-authority")) as pool:
            send = functools.partial(pool.request, timeout=_TIMEOUT)
            found = send("GET", f"{issuer}/.well-known/openid-configuration", retries=_REDIRECTS).json()
            post = functools.partial(send, "POST", found["token_endpoint"], encode_multipart=False, retries=False)
            for headers, client in ways:
                answer = post(headers=headers, fields={"grant_type": "refresh_token", "refresh_token": spent, **client})
                if answer.status not in (400, 401, 403):
                    tokens = answer.json()
                    return {"id-token": tokens["id_token"], "refresh-token": tokens.get("refresh_token") or spent}
    except (urllib3.exceptions.HTTPError, OSError) as error:
        problem = f"cannot reach the OIDC issuer {issuer} ({error.__cause__ or error})"
        raise AccessError(f"{problem}. Check idp-issuer-url and idp-certificate-authority", may_pass=True) from None
    except (LookupError, TypeError, ValueError):
        raise AccessError(f"the OIDC issuer {issuer} gave no ID token. If that lasts, log in again", True) from None
    raise AccessError(f"the OIDC issuer {issuer} refuses the refresh-token of {provider.name}. {_LOG_IN}")


def _ways_to_name(client: str, secret: str | None) -> list[tuple[dict[str, str], dict[str, str]]]:
    """Headers and form fields. An issuer wants a secret in one or the other, and does not reliably say which."""
    if not secret:
        return [({}, {"client_id": client})]
    header = transport.basic(urllib.parse.quote_plus(client), urllib.parse.quote_plus(secret))
    return [({"Authorization": header}, {}), ({}, {"client_id": client, "client_secret": secret})]


def _save(file: Path, spent: str, tokens: dict[str, str]) -> None:
    """Writes the new tokens to the kubeconfig. With the spent refresh token, kubectl would be logged out."""
    lock = Path(f"{file}.lock")  # kubectl's
    try:
        lock.touch(exist_ok=False)
        try:
            document = kubeconfig.parse(file)
            for user in document.get("users") or ():
                settings = ((user.get("user") or {}).get("auth-provider") or {}).get("config") or {}
                if settings.get("refresh-token") == spent:
                    settings.update(tokens)
            _replace(file.resolve(), yaml.safe_dump(document, sort_keys=False))
        finally:
            lock.unlink()
    except (OSError, AccessError) as error:
        _log.warning("Cannot save the renewed OIDC tokens (%s). This run goes on; kubectl may need a new login.", error)


def _replace(file: Path, text: str) -> None:
    handle, draft = tempfile.mkstemp(dir=file.parent)
    try:
        with os.fdopen(handle, "w") as output:
            output.write(text)
        shutil.copymode(file, draft)
        with swallowed(PermissionError):  # under sudo it must stay its owner's
            os.chown(draft, file.stat().st_uid, file.stat().st_gid)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)
