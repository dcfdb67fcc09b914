"""Gets a user's credentials for `access`, as the kubeconfig says: from the file, from a `plugin` or by `oidc`."""

from __future__ import annotations

import dataclasses
import math

import urllib3

from tfx_k8s_trainer._backends.kubernetes.client import oidc, plugin, transport
from tfx_k8s_trainer._backends.kubernetes.client.kubeconfig import AccessError, KubeContext

_REREAD_SECONDS = 60.0


@dataclasses.dataclass(frozen=True, repr=False)
class Credentials:
    authorization: str = ""
    certificate: bytes = b""  # with its key
    expires: float = math.inf
    reread_after: float = math.inf  # seconds; for a source that changes without saying when


def obtain(context: KubeContext) -> Credentials:
    user = context.user
    try:
        found = _obtain(context)
    except (AttributeError, LookupError, TypeError, ValueError):  # their texts may quote a secret
        raise AccessError(f"{user.name} in {user.file} is invalid: `kubectl version` says what is wrong") from None
    if not (found.authorization.isascii() and found.authorization.isprintable()):
        raise AccessError(f"the token of {user.name} holds a line break or another sign that no token has")
    if found.certificate or not context.server.startswith("https:"):
        return found
    pair = b"\n".join(user.content(f"client-{part}") for part in ("certificate", "key"))
    return dataclasses.replace(found, certificate=pair.strip())


def headers(credentials: Credentials, context: KubeContext) -> urllib3.HTTPHeaderDict:
    user, result = context.user.fields, urllib3.HTTPHeaderDict()
    pairs = [
        ("Authorization", credentials.authorization),
        ("Impersonate-User", user.get("as")),
        ("Impersonate-Uid", user.get("as-uid")),
        *(("Impersonate-Group", group) for group in user.get("as-groups") or ()),
    ]
    for name, value in pairs:
        if value:
            result.add(name, str(value))
    return result


def _obtain(context: KubeContext) -> Credentials:
    user = context.user.fields
    if provider := user.get("auth-provider"):
        if provider["name"] != "oidc":
            return _from_retired_provider(context)
        token, expires = oidc.id_token(context)
        return Credentials(_bearer(token), expires=expires)
    if user.get("token"):
        return Credentials(_bearer(str(user["token"])))
    if user.get("tokenFile"):
        return Credentials(_bearer(context.user.content("tokenFile").decode()), reread_after=_REREAD_SECONDS)
    if user.get("exec"):
        token, certificate, expires = plugin.run(context)
        return Credentials(token and _bearer(token), certificate, expires)
    if user.get("username"):
        return Credentials(transport.basic(user["username"], user.get("password", "")))
    return Credentials()


def _bearer(token: str) -> str:
    return f"Bearer {token.strip()}"


def _from_retired_provider(context: KubeContext) -> Credentials:
    """kubectl has dropped `gcp` and `azure` for plugins. The official client still has them."""
    from kubernetes import client
    from kubernetes.config import kube_config

    provider = context.user.fields["auth-provider"]
    document = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": {}}],
        "users": [{"name": "only", "user": {"auth-provider": provider}}],
    }
    settings, cure = client.Configuration(), "Log in again with your cloud's tool, which sets up a credential plugin"
    try:
        loader = kube_config.KubeConfigLoader(document, active_context="only")
        loader.load_and_set(settings)
    except Exception as error:  # whatever a cloud's library raises
        problem = f"the auth-provider {provider['name']} failed ({type(error).__name__}). {cure}"
        raise AccessError(problem, may_pass=True) from None
    if "authorization" not in settings.api_key:
        raise AccessError(f"the auth-provider {provider['name']} gives no token. {cure}")
    expiry = getattr(loader, "expiry", None)
    return Credentials(settings.api_key["authorization"], expires=expiry.timestamp() if expiry else math.inf)
