"""Select the appliances of a rollout, and the order in which they are updated."""

import difflib
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from edge.errors import InputError
from edge.formats.aging_bundle import AgingManifest
from edge.formats.bundle import BaseManifest, Task
from edge.formats.messages import DEVICE_NAME_PATTERN, Status
from edge.formats.releases import is_origin_downgrade
from host.rollout.changes import is_host_trusted
from host.rollout.discovery import FleetSnapshot
from host.rollout.stages import Stages


@dataclass(frozen=True)
class RolloutPlan:
    """The bundle to install or roll back, and the target devices by stage."""

    task: Task
    sha256: str
    size_bytes: int
    stages: Stages
    rollback: bool = False


def select_devices(
    fleet: FleetSnapshot,
    devices: Sequence[str],
    groups: Sequence[str],
    group_members: Mapping[str, list[str]],
) -> list[str]:
    """Return `devices` and the members of `groups`, or the whole fleet if both are empty.

    Unlike one of `devices`, a group member does not need a status at the broker.
    """
    for name in devices:
        _validate_name(name, fleet.statuses, "an appliance at this broker")
    for name in groups:
        _validate_name(name, group_members, "a group under [groups] in host.toml")
    if not devices and not groups:
        return sorted(fleet.statuses)
    if not (selected := set(devices).union(*(group_members[group] for group in groups))):
        raise InputError(f"the group {groups[0]} is empty. List its appliances in host.toml.")
    return sorted(selected)


def list_named_devices(
    devices: Sequence[str], groups: Sequence[str], group_members: Mapping[str, list[str]]
) -> set[str]:
    """Return the valid names among `devices` and the members of `groups`, before discovery."""
    names = set(devices).union(*(group_members.get(group, []) for group in groups))
    return set(filter(DEVICE_NAME_PATTERN.fullmatch, names))


def _validate_name(name: str, valid_names: Collection[str], description: str) -> None:
    if name not in valid_names:
        matches = difflib.get_close_matches(name, valid_names, n=3)
        hint = f"Did you mean {' or '.join(matches)}?" if matches else "Check the name."
        raise InputError(f"{name} is not {description}. {hint}")


def check_model_quality(manifest: BaseManifest, force: bool) -> None:
    """Raise `InputError` for an aging model that does not outperform a constant, unless `force`."""
    if isinstance(manifest, AgingManifest) and manifest.is_uninformative and not force:
        relation = "worse" if (manifest.error_ratio or 0) > 1 else "no better"
        raise InputError(
            f"{manifest.name} is {relation} than a constant prediction: its held-out error is "
            f"{manifest.error_ratio:.2f} times that of a constant. Train on specimens whose "
            "patterns change with age, or deploy it with --force."
        )


def plan_rollout(
    fleet: FleetSnapshot, devices: list[str], task: Task, content: bytes, canary_count: int
) -> RolloutPlan:
    """Plan the installation of the bundle `content` on `devices`."""
    sha256 = hashlib.sha256(content).hexdigest()
    stages = Stages.plan(fleet, devices, canary_count, partial(_rate_canary, task=task))
    return RolloutPlan(task, sha256, len(content), stages)


def _rate_canary(status: Status, task: Task) -> float:
    """Rate how likely the appliance is to run a new model. Without pulses, it is not positive."""
    if (outputs := status.latest_outputs) is None:
        return 1
    if task in outputs:
        return 3
    # A new aging model may score pulses that the present one does not.
    if "source" in outputs or "aging" in outputs:
        return 2
    return 0 if "pattern" in outputs else -1


def plan_rollback(
    fleet: FleetSnapshot, devices: list[str], manifest: BaseManifest | None, content: bytes
) -> RolloutPlan:
    """Plan the rollback of a bundle on those of `devices` that may have received it.

    The bundle is `content`, or the most recently offered one if `manifest` is None.
    """
    releases = [release for _, release in fleet.offers if release.device in devices]
    targets = set()
    if manifest:
        task, sha256, size_bytes = manifest.task, hashlib.sha256(content).hexdigest(), len(content)
        statuses = [fleet.statuses[device] for device in devices if device in fleet.statuses]
        targets = {s.device for s in statuses if get_model_name(s, task) == manifest.name}
    elif releases:
        latest = max(releases, key=lambda release: release.order)
        task, sha256, size_bytes = latest.task, latest.sha256, latest.size_bytes
    else:
        raise InputError("the broker retains no deployment. Specify the BUNDLE to roll back.")
    targets |= {release.device for release in releases if release.sha256 == sha256}
    if not targets:
        raise InputError(f"no selected appliance has or was offered the bundle {sha256[:12]}.")
    return RolloutPlan(task, sha256, size_bytes, Stages.plan(fleet, targets, 0), rollback=True)


def get_model_name(status: Status, task: Task) -> str | None:
    """Return the name of the active model for `task`."""
    return status.model if task == "aging" else status.source_model


def predict_rejection(
    status: Status, manifest: BaseManifest, host_keys: set[str], force: bool
) -> str | None:
    """Return why an appliance would reject a bundle, as far as its `status` shows."""
    if not is_host_trusted(status, host_keys):
        return "it does not trust this host's key"
    origin = status.model_origin if manifest.task == "aging" else status.source_model_origin
    if is_origin_downgrade(origin, manifest.origin) and not force:
        return "its model was trained on measurements, so this needs --force"
    return None
