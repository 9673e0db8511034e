"""A run keeps a hash of each training example, so that `evaluate` can count those that it is given again.

The hashes stay in the run's folder. A saved or exported model must not reveal which texts it was trained on.
"""

from pathlib import Path

import numpy as np

from gptbert.store.files import write_whole

_FILE = "trained-on.hashes"


def keep_hashes(run: Path, hashes: np.ndarray, resumed: bool) -> None:
    """A resumed run may have been trained on other examples before."""
    write_whole(run / _FILE, np.union1d(hashes, kept_hashes(run) if resumed else hashes).astype("<u8").tobytes())


def kept_hashes(run: Path) -> np.ndarray:
    file = run / _FILE
    content = file.read_bytes() if file.is_file() else b""
    return np.frombuffer(content, "<u8", len(content) // 8)
