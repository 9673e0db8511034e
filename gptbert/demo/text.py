"""English text that ships with Python: the reference manual's topics and the standard library's docstrings."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

_NOT_PROSE = ("test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "lib2to3", "turtledemo")


def _prose(text: str) -> str:
    """The paragraphs that are sentences, not code or tables, each on one line."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    return "\n".join(p for p in paragraphs if ">>>" not in p and len(re.findall("[a-z ]", p)) > max(20, 0.85 * len(p)))


def manual_topics() -> list[str]:
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(line for _, topic in sorted(topics.items()) for line in _prose(topic).splitlines())
    return list(paragraphs)  # topics repeat one another


def docstrings() -> Iterator[tuple[str, str]]:
    """Each different docstring with the name of its package or module. Files are parsed, never imported."""
    library, seen = Path(sysconfig.get_path("stdlib")), {""}
    folders = [path for path in library.iterdir() if path.is_dir() and path.name not in _NOT_PROSE]
    for path in sorted([*library.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]):
        parts = path.relative_to(library).parts
        if set(parts) & set(_NOT_PROSE):
            continue
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
        for docstring in _documented(tree):
            if (text := _prose(docstring)) not in seen:
                seen.add(text)
                yield text, parts[0].removesuffix(".py")


def _documented(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _documented(child)
