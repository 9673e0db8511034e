"""Parallel text, as records with a column for each language."""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gptbert.data.io.files import format_of, read_lines
from gptbert.data.io.records import Record
from gptbert.data.io.source import Source
from gptbert.data.io.table_settings import table_options
from gptbert.errors import require

# Each language's name, and then the codes that files and columns go by.
_LANGUAGES = [
    ("English", "en", "eng"), ("French", "fr", "fra", "fre"), ("German", "de", "deu", "ger"), ("Spanish", "es", "spa"),
    ("Italian", "it", "ita"), ("Portuguese", "pt", "por"), ("Dutch", "nl", "nld"), ("Romanian", "ro", "ron"),
    ("Czech", "cs", "ces", "cze"), ("Russian", "ru", "rus"), ("Finnish", "fi", "fin"), ("Turkish", "tr", "tur"),
    ("Polish", "pl", "pol"), ("Hindi", "hi", "hin"), ("Arabic", "ar", "ara"), ("Chinese", "zh", "zho", "cmn"),
    ("Japanese", "ja", "jpn"), ("Korean", "ko", "kor"), ("Vietnamese", "vi", "vie"),
]  # fmt: skip


def language_codes() -> list[str]:
    return [code for names in _LANGUAGES for code in names]


def language_name(code: str) -> str | None:
    return next((names[0] for names in _LANGUAGES if code.casefold() in map(str.casefold, names)), None)


def aligned_files(source: Source) -> dict[str, Path]:
    """By the ending that names their language, if the source is two files with a sentence on each line."""
    files = source.files(any_format=True) if source.is_files and not table_options(source) else []
    if len(files) != 2 or any(format_of(path) != "text" for path in files):
        return {}
    endings = [next(filter(language_name, reversed(_parts(path))), path.stem) for path in files]
    return dict(zip(endings if len(set(endings)) == 2 else ["source", "target"], files, strict=True))


def parallel_records(source: Source, expected: Sequence[str], positional: Sequence[str]) -> Iterator[Record]:
    if not (files := aligned_files(source)):
        for record in source.records(expected, positional):
            nested = record.fields.get("translation")  # Hugging Face's layout
            yield record._replace(fields=record.fields | nested) if isinstance(nested, dict) else record
        return
    paths = list(files.values())
    one, other = (sum(1 for _ in _segments(path, source.encoding)) for path in paths)
    require(
        one == other, f"{paths[0]} has {one:,} lines and {paths[1]} has {other:,}; they must be aligned line by line."
    )
    for number, pair in enumerate(zip(*(_segments(path, source.encoding) for path in paths), strict=True), 1):
        if any(pair) or not source.labelled:
            yield Record(f"{paths[0]}, line {number},", dict(zip(files, pair, strict=True)))


def translation_records(source: Source) -> list[Record]:
    expected = [*language_codes(), *source.text, source.label or "", "source", "target"]
    expected = expected if source.labelled else ["source", *expected]  # the name of a plain line of text
    return source.take(parallel_records(source, expected, ["source", "target"]))


def translation_columns(source: Source, record: Record, languages: Sequence[str]) -> list[str]:
    """From and to. Text that is only to be translated needs no second column, and may get an empty name."""
    if source.text or source.label:
        require(
            len(source.text) == 1 and (source.label or not source.labelled),
            "Name the source's column with text, and the target's with label.",
        )
        return [record.column(source.text[0]), record.column(source.label) if source.label else ""]
    if (files := aligned_files(source)) and not all(map(language_name, files)):
        return _from_and_to(files, languages, is_ordered=len(source.locations) == 2)
    if record.find("source") and (record.find("target") or not source.labelled):
        return [record.column("source"), record.find("target") or ""]
    named = {language_name(column): column for column in record.fields if language_name(column)}
    wanted = [language_name(language) for language in languages] or list(named) * (len(source.locations) == 2)
    if not source.labelled and wanted and wanted[0] in named:
        return [named[wanted[0]], ""]
    require(
        len(set(wanted)) == len(wanted) == 2 and set(wanted) <= named.keys(),
        f"{record.where} has {', '.join(record.fields)}; say from which to which with --languages, "
        "or with --text and --label.",
    )
    return [named[language] for language in wanted]


def _from_and_to(files: dict[str, Path], languages: Sequence[str], is_ordered: bool) -> list[str]:
    """By the parts in which the files' names differ. The alphabetical order of a folder or a glob means nothing."""

    def plain(name: str) -> str:
        return language_name(name) or name.casefold()

    one, other = files.values()
    pairs = zip(map(plain, _parts(one)), map(plain, _parts(other)), strict=False)
    differing = [(first, second) for first, second in pairs if first != second]
    asked = [list(map(plain, languages))] * (len(languages) == 2)
    for origin, goal in [*asked, ["source", "target"], ["src", "tgt"]]:
        forward = sum((origin == first) + (goal == second) for first, second in differing)
        backward = sum((origin == second) + (goal == first) for first, second in differing)
        if forward != backward:
            # The shell puts test.ref before test.src.
            require(
                forward > backward or not is_ordered or [origin, goal] in asked,
                f"{one.name} comes first, but {other.name} is named as the source; give the source first, "
                f"or --languages {' '.join(differing[-1])}.",
            )
            return list(files) if forward > backward else list(files)[::-1]
    require(
        is_ordered,
        f"The names {one.name} and {other.name} do not say from which to which; give the two files, the source first, "
        "or their endings with --languages.",
    )
    return list(files)


def _parts(path: Path) -> list[str]:
    return re.split(r"[._-]", path.name)


def _segments(path: Path, encoding: str) -> Iterator[str]:
    """Without blank lines at the end."""
    if re.match(r"\s*<(src|ref|tst)set\b", next(read_lines(path, encoding), "")):
        yield from _wmt_segments(path, encoding)
        return
    blank = 0
    for line in read_lines(path, encoding):
        if line.strip():
            yield from [*[""] * blank, line.replace("\r", " ").strip()]
        blank = 0 if line.strip() else blank + 1


def _wmt_segments(path: Path, encoding: str) -> Iterator[str]:
    """WMT's test sets are SGML."""
    matches = (re.fullmatch("<seg[^>]*>(.*)</seg>", line.strip()) for line in read_lines(path, encoding))
    return (html.unescape(match[1]).strip() for match in matches if match)
