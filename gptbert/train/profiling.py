"""A JAX trace of a few steps."""

import tempfile
from pathlib import Path

import jax

from gptbert.console import note
from gptbert.store.files import PathLike, as_folder, write_whole

_UNTRACED, _TRACED = 5, 3  # the first steps warm up


class Tracer:
    """Each host writes its own trace under `out`; without one, nothing is traced."""

    def __init__(self, out: PathLike | None, remaining: range) -> None:
        self._out, self._steps = out, remaining[: _UNTRACED + _TRACED][-_TRACED:] if out else range(0)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def switches_at(self, done: int) -> bool:
        return bool(self._steps) and done in (self._steps.start, self._steps.stop)

    def switch(self) -> None:
        if self._scratch:
            return self.close()
        self._scratch = tempfile.TemporaryDirectory()
        jax.profiler.start_trace(self._scratch.name)

    def close(self) -> None:
        if not (self._out and self._scratch):
            return
        jax.profiler.stop_trace()
        folder, scratch, self._scratch = as_folder(self._out) / "profile", self._scratch, None
        with scratch:
            for file in filter(Path.is_file, Path(scratch.name).rglob("*")):
                write_whole(folder / file.relative_to(scratch.name), file.read_bytes())
        note(f"A trace from step {self._steps.start + 1} on is in {folder}; open it with XProf or Perfetto.")
