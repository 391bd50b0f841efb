"""The stage before a channel's pulse finder: probe for a drive, and cancel its edges."""

import math
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from cext.edges import NO_CANDIDATES, NO_EDGES, EdgeCanceller
from cext.pulses import PulseFinder
from edge.formats.chunk import Codes, Trace
from edge.formats.inverter import EdgeModel
from edge.measurement.inverter import recognition
from edge.measurement.inverter.training import Excerpt, build_canceller, fit_edge_model

SCREENING_S = 0.04
"""The samples that are held back to test for a steady pulse rate: 60 edges at the least."""
TRAINING_RANGE_S = (0.1, 0.4)
"""The samples that are held back if there is one, which cover a cycle of the fundamental."""
_TRAINING_EDGE_COUNT = 6000
_MAX_HELD_SAMPLES = 2**25
MIN_EXPLAINED_FRACTION = 0.5
"""A model that explains fewer of the edges is replaced."""
_MIN_PROBE_INTERVAL_S = 5.0
"""This bounds the cost of edges to which no model can be fitted."""


class EdgeRecords(NamedTuple):
    """The output of the canceller for one window, with times in seconds and input units."""

    time_s: NDArray[np.float64]
    amplitude: NDArray[np.float32]
    limit: NDArray[np.float32]
    misfit: NDArray[np.float32]
    class_index: NDArray[np.int32]


class CandidateRecords(NamedTuple):
    """The intervals in which the canceller has passed on a pulse."""

    start_s: NDArray[np.float64]
    stop_s: NDArray[np.float64]
    amplitude: NDArray[np.float32]
    ratio: NDArray[np.float32]
    roughness: NDArray[np.float32]
    added_fraction: NDArray[np.float32]
    is_on_edge: NDArray[np.bool_]


class _Queue[Records: (EdgeRecords, CandidateRecords)]:
    """Columns of records in the order of the time in their first column."""

    def __init__(self, empty: Records) -> None:
        self._parts: list[Records] = [empty]

    def append_records(self, records: Records) -> None:
        if len(records[0]):
            self._parts.append(records)

    def get_time_s(self, index: int) -> float:
        for part in self._parts:
            if index < len(part[0]):
                return float(part[0][index])
            index -= len(part[0])
        return math.inf

    def take_records(self, stop_s: float) -> Records:
        make_records = type(self._parts[0])._make
        columns = [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]
        count = np.searchsorted(columns[0], stop_s)
        self._parts = [make_records(column[count:].copy() for column in columns)]
        return make_records(column[:count] for column in columns)


class EdgeSuppressor:
    """Feeds a `PulseFinder`, with the edges of a drive cancelled once they have been recognized.

    A probe holds samples back until it has decided, so that the first window of a stream is
    cancelled from its first sample on. Without a drive, the samples then pass unchanged.
    """

    def __init__(self, finder: PulseFinder, stored_model: EdgeModel | None) -> None:
        self._finder, self._stored_model = finder, stored_model
        self.model: EdgeModel | None = None
        self.model_start_s = 0.0
        """The time from which `model` has been cancelling edges."""
        self._canceller: EdgeCanceller | None = None
        self._trace = Trace(np.zeros(0, np.int8), 1.0, 0)
        self._rate_hz, self._index = 1.0, 0
        self._held: list[Codes] = []
        self._held_count = self._hold_limit = 0
        self._is_screening = False
        self._is_probe_due, self._next_probe_s = True, -math.inf
        self.edges = _Queue(self._convert_edges(NO_EDGES))
        self.candidates = _Queue(self._convert_candidates(NO_CANDIDATES))

    @property
    def model_origin(self) -> Literal["commissioned", "learned"] | None:
        if self.model is None:
            return None
        return "commissioned" if self.model is self._stored_model else "learned"

    def start_run(self, index: int, sample_rate_hz: float, trace: Trace) -> None:
        """Start a contiguous run at sample `index`, with the code format of `trace`."""
        self._index, self._rate_hz = index, sample_rate_hz
        self._trace = Trace(trace.codes[:0].copy(), trace.unit_per_code, trace.rail_code)
        if self.model and self.model.sample_rate_hz != sample_rate_hz:
            self.model, self._is_probe_due = None, True
        self._hold_limit = 0
        if self._is_probe_due:
            self._is_probe_due = False
            self._start_probe()
        elif self.model:
            self._canceller = self._start_canceller(self.model, index)

    def feed_codes(self, codes: Codes) -> None:
        """Process the next `codes` of the run."""
        while self._hold_limit and len(codes):
            part, codes = np.split(codes, [self._hold_limit - self._held_count])
            self._held.append(part.copy())
            self._held_count += len(part)
            if self._held_count == self._hold_limit and not self._extend_probe():
                self._finish_probe()
        self._pass_codes(codes)

    def end_run(self) -> None:
        """Pass all remaining samples on, and flush the finder."""
        if self._hold_limit:
            self._finish_probe()
        self._stop_canceller()
        self._finder.flush()

    def collect_records(self) -> None:
        """Move the canceller's new records to `edges` and `candidates`."""
        if self._canceller:
            edges, candidates = self._canceller.take_records()
            self.edges.append_records(self._convert_edges(edges))
            self.candidates.append_records(self._convert_candidates(candidates))

    def request_probe(self, evidence_start_s: float) -> None:
        """Look for a model again, because of a window that started at `evidence_start_s`."""
        now_s = self._index / self._rate_hz
        is_outdated = self.model is not None and evidence_start_s < self.model_start_s
        if not self._hold_limit and not is_outdated and now_s >= self._next_probe_s:
            # If a gap cuts this probe short, the next run repeats it.
            self._is_probe_due, self._next_probe_s = True, now_s + _MIN_PROBE_INTERVAL_S
            self._stop_canceller()
            self._start_probe()

    def discard_model(self) -> None:
        """Stop cancelling, because the drive is gone."""
        self._stop_canceller()
        self.model = None

    def _pass_codes(self, codes: Codes) -> None:
        self._index += len(codes)
        if self._canceller is None:
            self._finder.feed(codes)
        else:
            for output in self._canceller.cancel_edges(codes):
                self._finder.feed(output)

    def _start_canceller(self, model: EdgeModel, index: int) -> EdgeCanceller:
        canceller = build_canceller(model, self._trace.unit_per_code)
        canceller.start_run(index, self._trace.codes.itemsize, self._trace.rail_code)
        return canceller

    def _stop_canceller(self) -> None:
        if self._canceller:
            self._finder.feed(self._canceller.end_run())
            self.collect_records()
            self._canceller = None

    def _start_probe(self) -> None:
        self._is_screening = True
        self._hold_limit = min(math.ceil(SCREENING_S * self._rate_hz), _MAX_HELD_SAMPLES)

    def _find_held_pulses(self) -> tuple[NDArray[np.float64], NDArray[np.float32], float]:
        """Return the times and amplitudes of the held pulses, and the noise, in codes."""
        finder = PulseFinder("off")
        finder.start(self._rate_hz, self._trace.codes.dtype)
        for codes in self._held:
            finder.feed(codes)
        finder.flush()
        pulses, noise = finder.take_pulses(), np.sort(finder.take_frames()["noise"])
        return pulses.time_s, pulses.amplitude, float(noise[len(noise) // 2])

    def _extend_probe(self) -> bool:
        """After the screening, hold more samples if they may have edges. Return whether so."""
        if not self._is_screening:
            return False
        time_s, amplitude, _ = self._find_held_pulses()
        self._is_screening, edge_count = False, recognition.count_likely_edges(time_s, amplitude)
        if not edge_count:
            self._release_samples()
            return True
        duration_s = np.clip(SCREENING_S * _TRAINING_EDGE_COUNT / edge_count, *TRAINING_RANGE_S)
        self._hold_limit = min(math.ceil(duration_s * self._rate_hz), _MAX_HELD_SAMPLES)
        return self._hold_limit > self._held_count

    def _finish_probe(self) -> None:
        if self._held_count and (model := self._choose_model()) and model is not self.model:
            self.model, self.model_start_s = model, self._index / self._rate_hz
        self._release_samples()

    def _release_samples(self) -> None:
        self._is_probe_due &= self._held_count < self._hold_limit
        held, self._held, self._held_count, self._hold_limit = self._held, [], 0, 0
        self._canceller = self._start_canceller(self.model, self._index) if self.model else None
        for codes in held:
            self._pass_codes(codes)

    def _choose_model(self) -> EdgeModel | None:
        """Return the stored model if it fits the held samples, or else a new one."""
        time_s, amplitude, sigma = self._find_held_pulses()
        if (switching := recognition.recognize_switching(time_s, amplitude)) is None:
            return None
        peaks, all_peaks = (
            np.rint(time_s[recognition.select_edges(time_s, amplitude, x)] * self._rate_hz)
            for x in (switching.min_magnitude, 0)
        )
        stored = self._stored_model
        if stored and stored.sample_rate_hz == self._rate_hz:
            explained_count = self._count_explained_edges(stored)
            if explained_count >= MIN_EXPLAINED_FRACTION * len(peaks):
                return stored
        self._held = [cast(Codes, np.concatenate(self._held))]
        indices = peaks.astype(np.intp), np.setdiff1d(all_peaks, peaks).astype(np.intp)
        step, carrier_hz = self._trace.unit_per_code, switching.carrier_hz
        return fit_edge_model(
            Excerpt(self._held[0], self._rate_hz, step, sigma, *indices, carrier_hz)
        )

    def _count_explained_edges(self, model: EdgeModel) -> int:
        canceller = self._start_canceller(model, 0)
        for codes in self._held:
            for _ in canceller.cancel_edges(codes):
                pass
        canceller.end_run()
        return int(np.count_nonzero(canceller.take_records()[0]["class_index"] >= 0))

    def _convert_edges(self, records: NDArray[np.void]) -> EdgeRecords:
        step = np.float32(self._trace.unit_per_code)
        return EdgeRecords(
            records["index"] / self._rate_hz,
            records["amplitude"] * step,
            records["limit"] * abs(step),
            records["misfit"].copy(),
            records["class_index"].copy(),
        )

    def _convert_candidates(self, records: NDArray[np.void]) -> CandidateRecords:
        return CandidateRecords(
            (records["start"] - 1) / self._rate_hz,
            records["stop"] / self._rate_hz,
            records["amplitude"] * np.float32(self._trace.unit_per_code),
            records["ratio"].copy(),
            records["roughness"].copy(),
            records["added_fraction"].copy(),
            records["is_on_edge"] > 0,
        )
