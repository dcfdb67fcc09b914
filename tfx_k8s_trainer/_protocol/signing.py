"""Signs a run's result in the coordinator, and checks the signature in the driver.

Other users may be able to write to a run folder. Only the run's workers and its drivers have the key.
"""

from __future__ import annotations

import hmac

from tfx_k8s_trainer._protocol import codec
from tfx_k8s_trainer._protocol.group_status import RunResult


def signed(result: RunResult, key: str) -> RunResult:
    return result._replace(
        signature=hmac.new(key.encode(), codec.encode(result._replace(signature="")), "sha256").hexdigest()
    )


def is_genuine(result: RunResult, key: str) -> bool:
    return hmac.compare_digest(signed(result, key).signature.encode(), str(result.signature).encode())
