"""Runs the alarm evaluator on a channel's state in the history, and stores the result."""

import logging
from collections.abc import Callable
from dataclasses import replace

from edge.alarms.asset_change import find_previous_baseline, track_motor
from edge.alarms.baseline import Baseline
from edge.alarms.evaluator import AlarmEvaluator, Evaluation
from edge.alarms.state import EvaluatorState
from edge.alarms.stored_state import StateKey, load_evaluator_state
from edge.config.alarms import AlarmSettings
from edge.formats.checks import Check
from edge.formats.dead_sensor import withhold_dead_sensor_values
from edge.formats.pattern import Pattern
from edge.formats.reading import Condition, Reading
from edge.formats.waveforms import WaveformSet
from edge.storage.history import History
from edge.storage.record_exchange import load_exchange_state
from edge.storage.retention import RetentionPolicy

log = logging.getLogger(__name__)


def load_baseline(history: History, reading: Reading) -> Baseline:
    """Return the baseline that applies to `reading`, or an empty one if none is stored.

    Raises
    ------
    InvalidStateError
        If the stored baseline fails validation.
    """
    key = StateKey.from_reading(reading).build_row_key("baseline")
    return _restore_supply_frequency(
        history, history.channel_states.load_state(*key, Baseline) or Baseline()
    )


def get_baseline_seq(history: History, baseline: Baseline) -> int | None:
    """Return the `seq` of the baseline's reference reading.

    Return None if the baseline is incomplete, or if that reading is in another history.
    """
    stream, seq = baseline.reference_reading or (None, 0)
    is_stored = seq in history.lineage.get_seq_range(stream)
    return seq if is_stored and baseline.overall.is_complete else None


def evaluate_and_store_reading(
    history: History,
    settings: AlarmSettings,
    reading: Reading,
    pattern: Pattern | None,
    monotonic_s: float,
    retention: RetentionPolicy,
    select_waveforms: Callable[[], WaveformSet | None] = lambda: None,
) -> Reading:
    """Evaluate a window, and store its reading, alarms and channel state in one transaction.

    `reading` to `retention` are the parameters of `History.append`. `select_waveforms` is called
    only if the window is evidence. Return the reading as stored.
    """
    with history.transaction():
        reading = history.assign_identity(reading)
        key, motor_names = StateKey.from_reading(reading), track_motor(history, reading)
        baseline, state = load_baseline(history, reading), load_evaluator_state(history, key)
        evaluator = AlarmEvaluator(settings, baseline, state)
        if not baseline.overall.is_complete:
            if previous := find_previous_baseline(history, reading, motor_names):
                evaluator.previous_baseline = _restore_supply_frequency(history, previous[1])
            evaluator.active_alarms = history.alarms.list_for_channel(reading)
        result = evaluator.evaluate(reading, pattern, monotonic_s)
        result = _withhold_until_fleet_answers(history, reading, baseline, state, result)
        baseline_seq = get_baseline_seq(history, baseline)
        alarms = history.alarms.update(reading, result.confirmed, result.cleared, baseline_seq)
        evidence_seqs = {baseline_seq, *(seq for alarm in alarms for seq in alarm.evidence)}
        if waveforms := select_waveforms() if reading.seq in evidence_seqs else None:
            history.waveforms.add(reading.seq, waveforms)
        fields = {
            "has_waveforms": waveforms is not None,
            "condition": result.get_condition(alarms),
            "alarms": [alarm.message for alarm in alarms],
            "baseline_seq": baseline_seq,
            "faults": result.faults,
            "checks": result.checks,
        }
        reading = withhold_dead_sensor_values(reading.model_copy(update=fields))
        pattern = None if "pattern" in reading.withheld else pattern
        reading = history.append(reading, pattern, monotonic_s, retention)
        history.channel_states.save_state(*key.build_row_key("baseline"), baseline)
        history.channel_states.save_state(*key.build_row_key("recent"), state)
        if baseline_seq == reading.seq:
            history.retain_as_evidence([reading.seq])
        for alarm in alarms:
            if reading.seq in alarm.evidence:
                history.retain_as_evidence(alarm.evidence)
                log.warning("alarm %d on channel %s: %s", alarm.id, alarm.channel, alarm.message)
    return reading


def _restore_supply_frequency(history: History, baseline: Baseline) -> Baseline:
    """Migrate a baseline that was stored without its frequency, from its reference reading."""
    if baseline.supply_hz is None and (seq := get_baseline_seq(history, baseline)):
        reference = history.get_reading(seq)
        baseline.supply_hz = reference.supply_hz if reference else None
    return baseline


def _withhold_until_fleet_answers(
    history: History,
    reading: Reading,
    baseline: Baseline,
    state: EvaluatorState,
    result: Evaluation,
) -> Evaluation:
    """Replace `ok` with `unknown` while the fleet may still return another baseline.

    This lasts for the baseline's first day at most, because the fleet may never answer.
    """
    if baseline.overall.is_complete and not state.is_baseline_provisional:
        return result
    exchange = load_exchange_state(history)
    receipts = exchange.list_receipts(history.stream, reading.asset)
    state.is_baseline_provisional = all(receipt.origin != reading.origin for receipt in receipts)
    expects_fleet = history.get_uplink_status() is not None and not exchange.is_fleet_absent
    is_waiting = state.is_baseline_provisional and expects_fleet and not baseline.day_count
    if not is_waiting or result.window_condition.state != "ok":
        return result
    reason = "the baseline is new, and the fleet has not yet said whether it has an earlier one"
    return replace(
        result,
        checks=result.checks | {"baseline": Check(status="not_evaluable", reason="awaiting_fleet")},
        window_condition=Condition(state="unknown", reason=reason),
    )
