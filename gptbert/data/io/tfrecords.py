"""The framing of a TFRecord file. Each record is its length, that length's checksum, its bytes, and their checksum."""

import struct
from collections.abc import Iterator
from pathlib import Path

from gptbert.data.io.files import open_bytes
from gptbert.errors import UsageError

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")


def read_tfrecords(path: Path, skip: int, take: int) -> Iterator[bytes]:
    """Exactly `take` records, after the first `skip`."""
    from google_crc32c import value as crc32c

    def checksum(content: bytes) -> int:
        plain = crc32c(content)
        return (((plain >> 15) | (plain << 17)) + 0xA282EAD8) % 2**32  # the format stores it rotated and offset

    def damaged(number: int) -> UsageError:
        return UsageError(f"{path} is damaged or cut short at record {number:,}; copy or prepare the data set again.")

    with open_bytes(path) as file:
        for number in range(1, skip + take + 1):
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or _HEADER.unpack(header)[1] != checksum(header[:8]):
                raise damaged(number)
            content = file.read(_HEADER.unpack(header)[0])
            if file.read(_CHECKSUM.size) != _CHECKSUM.pack(checksum(content)):
                raise damaged(number)
            if number > skip:
                yield content
