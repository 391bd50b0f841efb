"""Run the appliance, and restart its pipeline whenever the settings change remotely."""

from collections.abc import Callable, Generator

from edge.appliance.appliance import Appliance
from edge.appliance.recording import RecordingSession
from edge.config.appliance import Config
from edge.formats.chunk import Chunk
from edge.formats.reading import Reading
from edge.models.settings_manager import SettingsManager
from edge.outputs.service import run_outputs
from edge.outputs.state import OutputState
from edge.storage.lock import acquire_exclusive_lock


class Supervisor:
    """Runs one `Appliance` after another. `local` is the content of edge.toml."""

    def __init__(
        self,
        local: Config,
        open_source: Callable[[Config], tuple[Config, Generator[Chunk]]],
        on_reading: Callable[[Reading], None],
    ) -> None:
        self._local, self._open_source, self._on_reading = local, open_source, on_reading
        self._appliance: Appliance | None = None
        self._is_stopping = False

    def stop(self) -> None:
        """Request shutdown. This acquires no lock, so a signal handler may call it."""
        self._is_stopping = True
        if self._appliance:
            self._appliance.stop()

    def run(
        self,
        recording: RecordingSession | None = None,
        *,
        window_s: float | None = None,
        broker_url: str | None = None,
    ) -> None:
        """Run until `stop` is called or the source ends. The keywords are command-line options."""
        # The outputs span the restarts, so that clients stay connected and no relay moves.
        with acquire_exclusive_lock(self._local.directory), run_outputs(self._local) as outputs:
            settings = SettingsManager(self._local, window_s=window_s, broker_url=broker_url)
            while not self._is_stopping and self._run_appliance(settings, recording, outputs):
                recording = None
                if outputs:
                    outputs.announce_restart()

    def _run_appliance(
        self,
        settings: SettingsManager,
        recording: RecordingSession | None,
        outputs: OutputState | None,
    ) -> bool:
        """Run the pipeline once, and return whether to restart it."""
        config = settings.start_run()
        try:
            config, chunks = self._open_source(config)
            self._appliance = Appliance(config, self._on_reading, settings, outputs)
            if not self._is_stopping:
                self._appliance.run_with_lock_held(chunks, recording)
        except Exception as error:
            if not settings.end_run(error):
                raise
            return True
        return settings.end_run()
