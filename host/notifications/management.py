"""The implementation of `host notify`. No message quotes an argument that could be a URL."""

import re
from itertools import count

from edge.errors import InputError
from edge.reporting.formatting import format_duration
from host.config import read_host_config
from host.fleet.loader import load_ranked_motors
from host.notifications.digest import build_digest, compute_next_digest_ms
from host.notifications.encryption import decrypt_url, describe_missing_key, encrypt_url
from host.notifications.messages import Message, format_message, format_time
from host.notifications.routing import Scan, list_alarm_notifications, reconcile_outbox
from host.notifications.watcher import describe_missing_group
from host.store import outbox
from host.store.database import Store, get_time_ms
from host.store.destinations import (
    OUTBOX_LOCK,
    Destination,
    NotificationSeverity,
    insert_destination,
    list_destinations,
)

MAX_DESTINATION_COUNT = 100
"""Each destination has a row for every active alarm, and a thread while it is being sent to."""
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w.-]{0,39}", re.ASCII)
_SEVERITY_TEXTS = {
    "watch": "Watch, Silent and Act",
    "silent": "Silent and Act",
    "act": "Act",
}


def add_destination(
    store: Store,
    url: str,
    *,
    name: str | None = None,
    min_severity: NotificationSeverity = "watch",
    group_names: tuple[str, ...] = (),
    escalation_ms: int = 0,
    link_url: str | None = None,
    with_digest: bool = False,
) -> Destination:
    """Store a destination, and queue the present unacknowledged alarms as its backlog."""
    from host.notifications.transport import create_service

    service, groups, now_ms = create_service(url), read_host_config().groups, get_time_ms()
    if name is not None and not _NAME_PATTERN.fullmatch(name):
        raise InputError("--name must be 1 to 40 letters, digits, dots, dashes or underscores.")
    if not set(group_names) <= groups.keys():
        known = ", ".join(groups) or "none. Create one with `host provision --group`"
        raise InputError(f"--group must name a group of host.toml, which has: {known}.")
    _validate_link_url(link_url)
    routing = min_severity, tuple(sorted(set(group_names))), escalation_ms
    motors, encrypted_url = load_ranked_motors(store, now_ms), encrypt_url(url)
    scan = Scan(now_ms, list_alarm_notifications(store, motors, now_ms))
    with store.transaction(lock=OUTBOX_LOCK):
        others = {other.name: other for other in list_destinations(store)}
        for other in others.values():
            if other.name == name:
                raise InputError(f"the destination {name} exists. Remove it first.")
            other_routing = other.min_severity, other.group_names, other.escalation_ms
            if other_routing == routing and decrypt_url(other.encrypted_url) == url:
                raise InputError(f"the destination {other.name} has this URL and routing already.")
        if len(others) >= MAX_DESTINATION_COUNT:
            raise InputError(f"the limit is {MAX_DESTINATION_COUNT} destinations.")
        service_name = str(service.service_name)
        prefix = re.sub(r"[^a-z0-9]", "", service_name.lower())[:30]
        name = name or next(n for index in count(1) if (n := f"{prefix}-{index}") not in others)
        destination = Destination(name, service_name, encrypted_url, *routing, link_url)
        if with_digest:
            destination = destination._replace(digest_due_ms=compute_next_digest_ms(now_ms))
        insert_destination(store, destination)
        reconcile_outbox(store, destination, scan, groups, is_new=True)
    return destination


def get_destination(store: Store, name_or_url: str) -> Destination:
    """Return the only destination that has this name or URL, or raise `InputError`."""
    candidates = list_destinations(store)
    matches = [d for d in candidates if name_or_url in (d.name, decrypt_url(d.encrypted_url))]
    if len(matches) != 1:
        names = ", ".join(item.name for item in matches or candidates) or "none"
        raise InputError(f"specify one of the destinations by its name. The names are: {names}.")
    return matches[0]


def send_test_message(store: Store, destination: Destination, *, is_digest: bool) -> str | None:
    """Send a test message or the digest, bypassing the outbox. Return the error, if any."""
    from host.notifications.transport import send_message

    if (url := decrypt_url(destination.encrypted_url)) is None:
        return describe_missing_key()
    web_url, now_ms = destination.link_url or destination.web_url, get_time_ms()
    if is_digest:
        motors, groups = load_ranked_motors(store, now_ms), read_host_config().groups
        digest = build_digest(store, destination, motors, groups, now_ms)
        return send_message(url, format_message(digest, destination, web_url)).error
    body = f"This is a test, and no alarm.\n{destination.name}: {describe_routing(destination)}"
    link = f"\nLink: {web_url}" if web_url else ""
    return send_message(url, Message("Test notification from pdwatch", body + link)).error


def describe_routing(destination: Destination) -> str:
    """Return a sentence on what `destination` receives."""
    text = _SEVERITY_TEXTS[destination.min_severity]
    names = destination.group_names
    text += f" of the group {' or '.join(names)}" if names else " of all appliances"
    if destination.escalation_ms:
        text += f", if unacknowledged after {format_duration(destination.escalation_ms / 1000)}"
    return text + (", and a weekly digest." if destination.digest_due_ms else ".")


def format_destinations(store: Store) -> str:
    """Return the output of `host notify list`."""
    pending_counts, groups, lines = outbox.count_pending(store), read_host_config().groups, []
    for item in list_destinations(store):
        sent_text = format_time(item.last_sent_ms) if item.last_sent_ms else "never"
        details = [
            describe_routing(item),
            f"Last sent: {sent_text}. Pending: {pending_counts.get(item.name, 0):,}.",
            *(describe_missing_group(name) for name in item.group_names if name not in groups),
        ]
        if item.last_error:
            details.append(f"FAILING: {item.last_error}")
        if decrypt_url(item.encrypted_url) is None:
            details.append(f"On this host, {describe_missing_key()}")
        lines += [f"{item.name} ({item.service})", *(f"  {detail}" for detail in details)]
    return "\n".join(lines) or "No destinations. Add one with `host notify add URL`."


def _validate_link_url(url: str | None) -> None:
    if url is None:
        return
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url) or not url.isprintable():
        raise InputError("--link must be the web UI's http or https URL, without login or query.")
