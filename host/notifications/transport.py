"""Send a message through Apprise. No other module imports it, or handles its log records."""

import logging
import re
import time
from typing import Any
from urllib.parse import unquote

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, NotifyType, OverflowMode
from apprise.attachment.memory import AttachMemory

from edge.errors import InputError
from host.notifications.messages import Message, Outcome, sanitize_line

_READ_TIMEOUT_S = 30.0
"""With Apprise's 4 s, a slow service would accept a message and then receive it again."""
_PARTIAL_RETRY_COUNT = 2
PARTIAL_RETRY_DELAY_S = 3.0
_MAX_URL_LENGTH = 4096
_MIN_TOKEN_LENGTH = 4
"""A shorter part of a URL is masked only where it is a whole word."""
_NOTIFY_TYPES = {
    None: NotifyType.INFO,
    "watch": NotifyType.WARNING,
    "silent": NotifyType.WARNING,
    "act": NotifyType.FAILURE,
}
_VERBATIM_SCHEMES = ("mailto", "json", "xml", "form")
"""These services interpret no markup in plain text."""
_MARKUP_PATTERN = re.compile(r"@(?=\S)|<(?=\S)|\](?=\()")
"""The start of a mention or a link in a chat service. Apprise leaves these active in plain text."""
_ENCODED_WORD_PATTERN = re.compile(r"=(?=\?)")
"""A mail reader would decode an RFC 2047 encoded word in the subject."""
_DEFUSED_MATCH = "\\g<0>\u200b"
"""Appends a zero-width space."""

# These libraries log URLs, which contain tokens.
for _name in ("apprise", "oauthlib", "requests", "requests_oauthlib", "urllib3"):
    logging.getLogger(_name).setLevel(logging.WARNING)
    logging.getLogger(_name).propagate = False
    logging.getLogger(_name).addHandler(logging.NullHandler())


def load_plugins() -> None:
    """Import all of Apprise's plugins, which it otherwise does at the first use of a URL."""
    Apprise.instantiate("json://localhost")


def create_service(url: str) -> NotifyBase:
    """Return the Apprise plugin for `url`, or raise an `InputError` that quotes no part of it."""
    # Apprise's own deadline would use a shared thread pool, which slow services can exhaust.
    asset = AppriseAsset(app_id="pdwatch", app_desc="pdwatch", async_mode=False, service_timeout=0)
    service = None
    if len(url) <= _MAX_URL_LENGTH and url.isprintable():
        try:
            service = Apprise.instantiate(url, asset)
        except Exception:
            # Its message may quote the URL.
            service = None
    if service is None:
        raise InputError(
            "Apprise cannot use this URL. Examples: 'mailtos://user:password@example.com', or "
            "'jsons://example.com/path' for a webhook. Percent-encode special characters."
        )
    if not re.search(r"[?&]rto=", url):
        service.socket_read_timeout = max(service.socket_read_timeout, _READ_TIMEOUT_S)
    # By default, Apprise sends a message that exceeds the service's limit, which then rejects it.
    if not re.search(r"[?&]overflow=", url) and service.overflow_mode == OverflowMode.UPSTREAM:
        service.overflow_mode = OverflowMode.SPLIT
    return service


def send_message(url: str, message: Message) -> Outcome:
    """Send `message`, and block until the service has responded."""
    service = create_service(url)
    subject, body = message.subject, message.body
    if service.protocol in _VERBATIM_SCHEMES:
        subject = _ENCODED_WORD_PATTERN.sub(_DEFUSED_MATCH, subject)
    else:
        subject, body = (_MARKUP_PATTERN.sub(_DEFUSED_MATCH, text) for text in (subject, body))
    attachment = None
    if message.image_png and service.attachment_support:
        attachment = AttachMemory(message.image_png, name="prpd.png", mimetype="image/png")
    tracker = _PartialDeliveryTracker(service)
    result = Apprise(service, asset=service.asset).notify(
        body, subject, _NOTIFY_TYPES[message.severity], NotifyFormat.TEXT, attach=attachment
    )
    with result:
        if result:
            return Outcome(is_delivered=True)
        cause = next((entry.message for entry in result.logs()), "the service gave no reason.")
    prefix = "only a part was delivered: " if tracker.is_partial else ""
    return Outcome(tracker.is_partial, prefix + sanitize_line(_mask_url_parts(cause, url)))


class _PartialDeliveryTracker:
    """Enables Apprise's retries, which skip the recipients that have accepted the message.

    They run only after a partial delivery. A complete failure is left to the outbox.
    """

    def __init__(self, service: Any) -> None:
        self.is_partial = self._has_attempted = False
        self._notify, self._mark_delivered = service.notify, service.mark_delivered
        service.notify, service.mark_delivered = self._run_attempt, self._record_delivery
        service.retry, service.wait = _PARTIAL_RETRY_COUNT, 0

    def _run_attempt(self, **arguments: Any) -> bool:
        if self._has_attempted:
            if not self.is_partial:
                return False
            time.sleep(PARTIAL_RETRY_DELAY_S)
        self._has_attempted = True
        return bool(self._notify(**arguments))

    def _record_delivery(self, key: Any, per_message: bool = False) -> None:
        # An item that is sent `per_message`, such as an icon, contains no text.
        self.is_partial |= not per_message
        self._mark_delivered(key, per_message)


def _mask_url_parts(text: str, url: str) -> str:
    """Mask each alphanumeric part of `url` in `text`, as any of them can be part of a token."""
    address = url.partition("://")[2]
    parts = set(re.findall(r"[^\W_]+", f"{address} {unquote(address)}"))
    patterns = (
        part if len(part) >= _MIN_TOKEN_LENGTH else rf"\b{part}\b"
        for part in sorted(parts, key=len, reverse=True)
    )
    masked = re.sub("|".join(patterns), "\0", text, flags=re.IGNORECASE) if parts else text
    return re.sub(r"\0(?:[^\w\s]*\0)*", "***", masked)
