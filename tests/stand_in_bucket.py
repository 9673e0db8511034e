"""A bucket over a folder, in gcsfs's place: flat names, whole objects, and no append, rename or memory map."""

import contextlib
import io
import os
from pathlib import Path

import fsspec


def backing(url):
    return Path(os.environ["STAND_IN_BUCKETS"], StandIn._strip_protocol(str(url)))


class _Upload(io.BytesIO):
    def __init__(self, name):
        super().__init__()
        self.object = name

    def close(self):
        if not self.closed:
            file, hidden = backing(self.object), backing(f".upload-{os.getpid()}-{id(self)}")
            file.parent.mkdir(parents=True, exist_ok=True)
            StandIn.written.append((self.object, hidden.write_bytes(self.getvalue())))
            hidden.replace(file)
        super().close()


class StandIn(fsspec.AbstractFileSystem):
    protocol = ("gs", "gcs")
    written = []  # noqa: RUF012 (names and sizes)
    read = []  # noqa: RUF012
    looked_up = []  # noqa: RUF012 (the other requests: for one name, or for a listing)

    def __init__(self, **options):
        assert options.get("use_listings_cache") is False, "gcsfs would not see what other hosts write"
        super().__init__(**options)

    def info(self, path, **options):
        StandIn.looked_up.append(path)
        return self._info(path)

    def _info(self, path):
        name, file = self._strip_protocol(path), backing(path)
        if file.is_file():
            return {"name": name, "type": "file", "size": file.stat().st_size, "generation": file.stat().st_mtime_ns}
        if file.is_dir() and ("/" not in name or any(files for _, _, files in os.walk(file))):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=False, **options):
        found = [self.info(path)]
        if backing(path).is_dir():
            folder, found = found[0]["name"], []
            for child in os.listdir(backing(path)):
                with contextlib.suppress(FileNotFoundError):
                    found.append(self._info(f"{folder}/{child}"))
        return found if detail else [each["name"] for each in found]

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb"), f"A bucket cannot open {path} with {mode}"
        if mode == "wb":
            return _Upload(path)
        StandIn.read.append((path, len(content := backing(path).read_bytes())))
        return io.BytesIO(content)

    def cat_file(self, path, start=None, end=None, **options):
        with backing(path).open("rb") as file:
            file.seek(start or 0)
            content = file.read(-1 if end is None else end - (start or 0))
        StandIn.read.append((path, len(content)))
        return content

    def rm_file(self, path):
        backing(path).unlink()

    def mv(self, *args, **options):
        raise AssertionError("A bucket cannot rename")


def register():
    """From here on, no test can reach Google through fsspec."""
    for protocol in StandIn.protocol:
        fsspec.register_implementation(protocol, StandIn, clobber=True)


def keep_orbax_away(assign=setattr):
    """Given gs://, Orbax would open Google's own client; it gets the folder behind the stand-in."""
    from etils import epath

    from gptbert.store import checkpoints

    assign(checkpoints, "orbax_path", lambda path: epath.Path(backing(path) if "://" in str(path) else path))
