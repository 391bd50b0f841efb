"""The implementation and console output of `host deploy` and `host rotate-key`."""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from edge.formats.bundle import BaseManifest, Task
from edge.formats.bundle_loader import load_bundle
from edge.formats.messages import build_topic
from edge.formats.releases import KeyChain
from edge.formats.signing import get_public_key_hex, is_signed_by, sign_release
from edge.uplink.connection import BrokerConnection
from host.bundles import find_newest_bundle
from host.config import lock_host_directory, resolve_broker, save_broker
from host.credentials import keys
from host.rollout import plan as planning
from host.rollout.discovery import FleetSnapshot, discover_fleet
from host.rollout.groups import load_groups
from host.rollout.publisher import RetainedPublisher
from host.rollout.rollout import RESPONSE_TOPIC_FILTER, Rollout
from host.rollout.stages import FAILED_EXIT_STATUS, print_device_message, report_events


@dataclass(frozen=True)
class DeployRequest:
    """The arguments of `host deploy`."""

    bundle_path: Path | None
    devices: Sequence[str] = ()
    groups: Sequence[str] = ()
    canary_count: int = 1
    force: bool = False
    rollback: bool = False
    dry_run: bool = False


def deploy_bundle(request: DeployRequest, url: str | None) -> int:
    """Run `request` through the broker at `url`, or the saved one, and return the exit status."""
    path = request.bundle_path or (None if request.rollback else find_newest_bundle())
    manifest, content = (load_bundle(path).manifest, path.read_bytes()) if path else (None, b"")
    if manifest and not request.rollback:
        planning.check_model_quality(manifest, request.force)
    broker = resolve_broker(url)
    # A rollback must not wait for the deployment that it is meant to stop.
    is_exclusive = not (request.rollback or request.dry_run)
    lock = _lock_deployments(manifest.task) if manifest and is_exclusive else nullcontext()
    with lock, closing(BrokerConnection(broker)) as connection:
        selection = request.devices, request.groups, load_groups(request.groups)
        fleet = discover_fleet(connection, planning.list_named_devices(*selection))
        devices = planning.select_devices(fleet, *selection)
        if manifest is None or request.rollback:
            plan = planning.plan_rollback(fleet, devices, manifest, content)
            print(f"Rolling back the {plan.task} bundle {plan.sha256[:12]} through {broker.url}")
        else:
            plan = planning.plan_rollout(
                fleet, devices, manifest.task, content, request.canary_count
            )
            print(f"Deploying {manifest.name} from {path} through {broker.url}")
            if (manifest.task, manifest.origin) == ("aging", "simulated"):
                print("This model was trained only on simulated data. It scores no measured input.")
        if request.dry_run:
            return _print_dry_run(fleet, plan, None if plan.rollback else manifest, request.force)
        save_broker(broker)
        if plan.stages.canaries and len(devices) > len(plan.stages.canaries):
            print(f"Canary: {', '.join(plan.stages.canaries)}")
        with closing(RetainedPublisher(broker, connection, [RESPONSE_TOPIC_FILTER])) as publisher:
            events = Rollout(publisher, fleet, plan, force=request.force).run(content)
            action = "Rolled back" if plan.rollback else "Installed"
            return report_events(events, action, request.devices)


@contextmanager
def _lock_deployments(task: Task) -> Iterator[None]:
    """Run this user's deployments for `task` in turn, so that none supersedes another."""
    with lock_host_directory() as directory:
        path = directory / f"deploy-{task}.lock"
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another deployment of the {task} model.", flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _print_dry_run(
    fleet: FleetSnapshot, plan: planning.RolloutPlan, manifest: BaseManifest | None, force: bool
) -> int:
    host_keys, exit_status = keys.get_host_public_keys(), 0
    for index, devices in enumerate([plan.stages.canaries, *plan.stages.waves]):
        stage = f"wave {index}" if index else "canary"
        for device in devices:
            status = fleet.statuses[device]
            message = f"{stage}: has {planning.get_model_name(status, plan.task)}"
            reason = manifest and planning.predict_rejection(status, manifest, host_keys, force)
            if reason:
                message += f", and would reject the bundle: {reason}"
                exit_status = FAILED_EXIT_STATUS
            print_device_message(device, message)
    for device in plan.stages.offline:
        print_device_message(device, "offline: would update on reconnection")
    print("This was a dry run. Nothing was sent.")
    return exit_status


def rotate_key(url: str | None) -> None:
    """Replace the signing key, and publish the rotation to every appliance at the broker."""
    broker = resolve_broker(url)
    with closing(BrokerConnection(broker)) as connection:
        fleet = discover_fleet(connection)
        retired_key = get_public_key_hex(keys.get_signing_key())
        keys.rotate_signing_key()
        key, successions = keys.get_signing_key(), keys.read_successions()
        payloads = {}
        # Sign retained offers again. Otherwise an offline appliance would reject them later.
        for topic, offer, command in fleet.iter_commands():
            if is_signed_by(offer, [retired_key], type(command)):
                payloads[topic] = sign_release(command, key, successions).model_dump_json()
        # The key chain is last, so that no download completes under an offer from a retired key.
        key_chain = KeyChain(successions=successions).model_dump_json()
        payloads |= {build_topic(device, "command/keys"): key_chain for device in fleet.statuses}
        with closing(RetainedPublisher(broker, connection)) as publisher:
            publisher.publish_messages(payloads)
    print(f"The signing key is now {get_public_key_hex(key)}.")
    print(f"Each of the {len(fleet.statuses)} appliances retires the old key once it is connected.")
