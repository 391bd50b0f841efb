from typing import Any

import numpy as np
from numpy.typing import NDArray

LIMITS: dict[str, int]
EDGE_DTYPE: np.dtype[np.void]
CANDIDATE_DTYPE: np.dtype[np.void]

class Canceller:
    def __init__(
        self,
        tables: Any,
        search_length: int,
        taps: NDArray[np.float32],
        leakage: float,
        min_roughness: float,
    ) -> None: ...
    def align_snippets(self, snippets: NDArray[np.float32]) -> NDArray[np.float64]: ...
    def fit_snippets(self, snippets: NDArray[np.float32], sigma: float) -> NDArray[np.float64]: ...
    def start_run(self, index: int, code_bytes: int, rail_code: int) -> None: ...
    def append_codes(self, codes: NDArray[np.integer]) -> tuple[int, NDArray[Any]]: ...
    def end_run(self) -> NDArray[Any]: ...
    def take_records(self) -> tuple[NDArray[np.void], NDArray[np.void]]: ...
