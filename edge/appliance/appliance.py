"""The appliance's pipeline. The acquisition thread measures, and never blocks on a worker."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from edge.appliance.recording import RecordingSession
from edge.appliance.window_processor import WindowProcessor
from edge.backup.marker import raise_if_incomplete
from edge.common.threads import BoundedQueue, Worker
from edge.config.appliance import Config
from edge.formats.chunk import Chunk
from edge.formats.reading import Context, Reading
from edge.health.checks import check_health
from edge.health.watchdog import Watchdog
from edge.measurement.measurement import Measurement
from edge.measurement.meter import Meter
from edge.models.edge_models import add_edge_models
from edge.models.manager import ModelRegistry
from edge.models.settings_manager import SettingsManager
from edge.outputs.state import OutputState
from edge.storage.database import CorruptDatabaseError, DiskFullError, quarantine_history
from edge.storage.history import History
from edge.storage.lock import acquire_exclusive_lock
from edge.storage.scope_state import ScopeStateWriter
from edge.uplink.context import ContextSubscriber
from edge.uplink.uplink import Uplink

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 80_000_000
"""The storage queue holds over a hundred typical windows while a slow disk catches up."""
_PATTERN_BYTES = 262_144
_MAX_QUEUED_READINGS = 1000
"""If `on_reading` blocks, further readings are stored but are not passed to it."""
_DISPLAY_JOIN_TIMEOUT_S = 1.0
_UPLINK_JOIN_TIMEOUT_S = 4.0
_CLOCK_TOLERANCE_S = 2.0
"""Timestamps follow the sample clock until it differs from the system clock by this much."""


class Appliance:
    """Measures, evaluates, stores and publishes a stream of samples.

    `on_reading` is called with each stored reading, in a separate thread. With `settings`, the
    appliance accepts remote changes, and its run ends when they need a restart. `outputs` receives
    the progress and the results, for Modbus and the relays.
    """

    def __init__(
        self,
        config: Config,
        on_reading: Callable[[Reading], None],
        settings: SettingsManager | None = None,
        outputs: OutputState | None = None,
    ) -> None:
        self._config, self._on_reading, self._settings = config, on_reading, settings
        self._outputs = outputs
        self._is_stopping = False
        self._context = ContextSubscriber(config.device, config.context)
        self._watchdog = Watchdog()
        self._source_epoch_s = -math.inf
        self._windows: BoundedQueue[tuple[Measurement, float, Context, float]]
        self._workers: list[Worker]
        self._scope_writer: ScopeStateWriter

    def stop(self) -> None:
        """Request shutdown. This acquires no lock, so a signal handler may call it."""
        self._is_stopping = True

    def run(self, chunks: Generator[Chunk], recording: RecordingSession | None = None) -> None:
        """Run until `stop` is called or `chunks` ends, and store every queued window.

        A corrupt history is quarantined once, and the run continues with a new history.
        """
        with closing(chunks), acquire_exclusive_lock(self._config.directory):
            self.run_with_lock_held(chunks, recording)

    def run_with_lock_held(
        self, chunks: Generator[Chunk], recording: RecordingSession | None
    ) -> None:
        """Do the work of `run` for a caller that holds the history's lock."""
        with closing(chunks):
            raise_if_incomplete(self._config.directory)
            try:
                self._run_pipeline(chunks, recording)
            except CorruptDatabaseError as error:
                directory = quarantine_history(self._config.directory)
                log.warning("%s It is now in %s.", error, directory)
                self._run_pipeline(chunks, recording=None, recover_from=directory)

    def _run_pipeline(
        self,
        chunks: Generator[Chunk],
        recording: RecordingSession | None,
        recover_from: Path | None = None,
    ) -> None:
        config = self._config
        self._windows, self._workers = BoundedQueue(MAX_QUEUED_BYTES), []
        history = History(config.directory, config.device, create=True)
        with closing(history), ExitStack() as cleanup:
            history.start_run()
            if recover_from:
                history.recover_state(recover_from)
            uplink_status = f"connecting to {config.broker.url}" if config.broker else None
            with suppress(DiskFullError):
                history.set_uplink_status(uplink_status)
            models = ModelRegistry(config.directory)
            if self._outputs:
                self._outputs.start_pipeline(config.meter)
            self._start_workers(history, models, recording, cleanup)
            log.info(
                f"{config.device} scores {config.meter.window_s:g} s windows with "
                f"{models.aging.model.name}, and stores its history in {config.directory}"
            )
            for segment in recording.split_stream(chunks) if recording else [chunks]:
                self._measure_chunks(segment)
                if self._is_stopping:
                    break
        for worker in self._workers:
            worker.raise_if_failed()

    def _start_workers(
        self,
        history: History,
        models: ModelRegistry,
        recording: RecordingSession | None,
        cleanup: ExitStack,
    ) -> None:
        """Start the workers. They stop in reverse order, so the last window is still published."""
        config, watchdog, windows = self._config, self._watchdog, self._windows
        processor = WindowProcessor(config, history, models)
        readings: BoundedQueue[Reading] = BoundedQueue(_MAX_QUEUED_READINGS)

        def start_worker(
            name: str, target: Callable[[], None], stop: Callable[[], None], timeout_s: float | None
        ) -> None:
            self._workers.append(worker := Worker(name, target))
            cleanup.callback(worker.join, timeout_s)
            cleanup.callback(stop)

        def display_readings() -> None:
            for reading in readings:
                self._on_reading(reading)

        def store_windows() -> None:
            for measurement, wall_s, context, end_s in windows:
                watchdog.mark_busy("storage")
                processor.record_lost_windows(windows.rejected_count)
                if reading := processor.process_window(measurement, wall_s, context):
                    if self._outputs:
                        faults = check_health(config, history).faults
                        alarms = history.alarms.list_active()
                        self._outputs.record_reading(reading, end_s, alarms, faults)
                    readings.offer(reading)
                    if self._settings:
                        self._settings.observe_reading(reading)
                watchdog.mark_idle("storage")
            processor.record_lost_windows(windows.rejected_count)

        uplink = config.broker and Uplink(
            config,
            config.broker,
            models,
            self._context,
            watchdog,
            lambda: processor.is_disk_full,
            settings=self._settings,
        )
        self._capture = uplink.capture if uplink else None
        if recording:
            recording.open(add_edge_models(config))
            start_worker("recording", recording.write_chunks, recording.close, timeout_s=None)
        self._scope_writer = scope_writer = ScopeStateWriter(config.directory)
        start_worker("scope", scope_writer.run, scope_writer.stop_event.set, timeout_s=None)
        start_worker("display", display_readings, readings.close, _DISPLAY_JOIN_TIMEOUT_S)
        if uplink:
            start_worker("uplink", uplink.run, uplink.stop_event.set, _UPLINK_JOIN_TIMEOUT_S)
        start_worker("storage", store_windows, windows.close, timeout_s=None)

    def _measure_chunks(self, chunks: Iterator[Chunk]) -> None:
        meter = Meter(add_edge_models(self._config))
        for chunk in chunks:
            epoch_s = time.time() - (chunk.first_index + len(chunk)) / chunk.sample_rate_hz
            if abs(epoch_s - self._source_epoch_s) > _CLOCK_TOLERANCE_S:
                self._source_epoch_s = epoch_s
            self._enqueue_windows(meter.process_chunk(chunk))
            if self._capture:
                self._capture.add_chunk(chunk)
            for worker in self._workers:
                worker.raise_if_failed()
            self._scope_writer.state = chunk.scope_state
            self._watchdog.ping()
            if self._outputs:
                self._outputs.record_progress(chunk.sensors, chunk.origin)
            if self._settings and self._settings.needs_restart:
                if self._outputs:
                    self._outputs.announce_restart()
                self.stop()
            if self._is_stopping:
                break
        self._enqueue_windows(meter.flush_windows())

    def _enqueue_windows(self, measurements: list[Measurement]) -> None:
        for measurement in measurements:
            wall_s = self._source_epoch_s + measurement.start_s
            size_bytes = _PATTERN_BYTES + measurement.nbytes
            window = measurement, wall_s, self._context.get_context(), time.monotonic()
            self._windows.offer(window, size_bytes)
