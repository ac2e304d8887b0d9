"""Announcements as signed HTTP requests."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import replace

from kfm_dagster.model import clock
from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.outbox.sinks.secret import Secret, reveal

_SIGNATURE = re.compile(r"t=([0-9]{1,12}),v1=([0-9a-f]{64})")
_FRESH_SECONDS = 300
_CONNECT_SECONDS, _READ_SECONDS = 5, 20


class WebhookSink:
    """POSTs each announcement to `url` as JSON, signed with `secret`. Either may be an EnvVar."""

    def __init__(self, url: Secret, *, secret: Secret, name: str = "webhook") -> None:
        self._url, self._secret, self.name = url, secret, name
        if not hasattr(url, "get_value"):
            self._address()
        if not hasattr(secret, "get_value"):
            reveal(secret, "The webhook's secret")

    def send(self, entry: OutboxEntry) -> None:
        import requests

        # A strict receiver refuses another body under a key that it has seen, so each is the first try's.
        first = replace(entry, attempt=1, status="dispatched", last_error=None)
        body, at = to_text(first).encode(), str(int(clock.now().timestamp()))
        headers = {
            "Content-Type": "application/json",
            "Idempotency-Key": entry.outbox_id,
            "KFM-Attempt": str(entry.attempt),
            "KFM-Signature": f"t={at},v1={_sign(self._secret, at, body)}",
        }
        with requests.post(
            self._address(),
            data=body,
            headers=headers,
            timeout=(_CONNECT_SECONDS, _READ_SECONDS),
            allow_redirects=False,
            stream=True,
        ) as response:
            status = response.status_code
        if status >= 400:
            # The library's own message would quote the URL, which may hold a token.
            raise requests.HTTPError(f"The sink {self.name} answered HTTP {status}.", response=response)
        if status >= 300:
            raise UsageError(f"The sink {self.name} answered HTTP {status}. Give it the final URL.")

    @staticmethod
    def verify(body: bytes, headers: Mapping[str, str], *, secret: Secret) -> OutboxEntry:
        """For a receiver: the request's announcement. Raises Refused unless its signature is good."""
        header = next((value for name, value in headers.items() if name.lower() == "kfm-signature"), "")
        found = _SIGNATURE.fullmatch(header)
        if not found or not hmac.compare_digest(found[2], _sign(secret, found[1], body)):
            raise Refused("The request's KFM-Signature is missing or wrong. Use one secret at both ends.")
        if abs(clock.now().timestamp() - int(found[1])) > _FRESH_SECONDS:
            raise Refused("The request was not signed within five minutes of now. Check both clocks.")
        return from_text(OutboxEntry, body)

    def _address(self) -> str:
        url = reveal(self._url, "The webhook's URL")
        if not url.lower().startswith(("http://", "https://")):
            raise UsageError(f"The URL of the sink {self.name} must start with https:// or http://.")
        return url


def _sign(secret: Secret, at: str, body: bytes) -> str:
    key = reveal(secret, "The webhook's secret").encode()
    return hmac.digest(key, at.encode() + b"." + body, "sha256").hex()
