"""Writes api.md from the docstrings, and the fine-tuning tutorial's notebook from its page. `make docs` runs it."""

import ast
import functools
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gptbert as gb

DOCS = Path(__file__).parent
INTRODUCTION = """# API reference

This page is generated from the docstrings by `make docs`. The names assume `import gptbert as gb`.
[Reference](reference.md) groups them by purpose. A setting's flag is its name with hyphens, unless another is shown."""


@functools.cache
def parsed(value: Any) -> tuple[Any, list[str]]:
    """Read from the source, because the repr of a type depends on the versions of Python and of the libraries."""
    source = textwrap.dedent(inspect.getsource(value))
    return ast.parse(source).body[0], source.splitlines()


def prose(text: str | None) -> str:
    """Markdown would take <name> outside code for HTML."""
    return re.sub(r"`[^`]*`|<", lambda found: "&lt;" if found[0] == "<" else found[0], text or "")


def signature(name: str, node: ast.FunctionDef) -> str:
    if any("property" in ast.unparse(each) for each in node.decorator_list):
        return f"`{name}: {ast.unparse(node.returns)}`" if node.returns else f"`{name}`"
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    return f"`{name}({arguments}){f' -> {ast.unparse(node.returns)}' if node.returns else ''}`"


def docstring_parts(cls: type) -> tuple[str, dict[str, str]]:
    """The text, and the description of each field that it lists."""
    text, _, fields = (ast.get_docstring(parsed(cls)[0]) or "").partition("\n\nFields:\n")
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", fields, re.MULTILINE)
    return text, {name: " ".join(description.split()) for name, description in entries}


def field_row(owner: type, name: str, node: ast.AnnAssign) -> str:
    """A setting is described by its help text, and any other field by the docstring or a comment."""
    field = getattr(owner, "__dataclass_fields__", {}).get(name)
    metadata, lines, default = field.metadata if field else {}, parsed(owner)[1], node.value
    if isinstance(default, ast.Call) and re.search(r"(setting|field)$", ast.unparse(default.func)):
        keywords = {each.arg: each.value for each in default.keywords}
        factory = keywords.get("default_factory")
        default = default.args[0] if default.args else keywords.get("default", factory and ast.Call(factory, [], []))
    above = itertools.takewhile(lambda line: line.strip().startswith("#"), reversed(lines[: node.lineno - 1]))
    comment = lines[node.end_lineno - 1].partition("  # ")[2] or " ".join(line.strip(" #") for line in [*above][::-1])
    documented = docstring_parts(owner)[1]
    flag = f" (`--{metadata['flag'].replace('_', '-')}`)" if metadata.get("flag") else ""
    cells = [
        f"`{name}`{flag}",
        f"`{ast.unparse(node.annotation)}`",
        f"`{ast.unparse(default)}`" if default else "",
        prose(" ".join(filter(None, map(metadata.get, ("help", "python")))) or documented.get(name) or comment),
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def members(cls: type, public: set[type]) -> dict[str, tuple[type, Any]]:
    """Fields and methods with the class that defines each. What a public base class has is described there."""
    inherited = {base for parent in cls.__mro__[1:] if parent in public for base in parent.__mro__}
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("gptbert") and owner not in inherited:
            for node in parsed(owner)[0].body:
                if isinstance(node, ast.AnnAssign):
                    found[ast.unparse(node.target)] = owner, node
                elif isinstance(node, ast.FunctionDef) and (
                    ast.get_docstring(node) or not any(node.name in vars(base) for base in inherited)
                ):
                    found[node.name] = owner, node
    return found


def class_parts(name: str, cls: type, names: dict[Any, str], pinned: set[str], shown: dict[Any, str]) -> Iterator[str]:
    yield prose(docstring_parts(cls)[0])
    if base := next((names[base] for base in cls.__mro__[1:] if base in names), None):
        yield f"It also has the fields and methods of {link(base)}."
    rows, methods, shared = [], [], {}
    for member, (owner, node) in members(cls, set(names)).items():
        if member == "__init__" and not issubclass(cls, BaseException):
            yield from [signature(name, node).replace(" -> None", ""), prose(ast.get_docstring(node))]
        elif f"{name}.{member}" not in pinned:
            continue
        elif isinstance(node, ast.FunctionDef):
            described = textwrap.indent(prose(ast.get_docstring(node)), "  ")
            methods.append(f"- {signature(member, node)}" + f"\n\n{described}" * bool(described))
        elif (first := shown.setdefault((owner, member), name)) != name:
            shared.setdefault(first, []).append(f"`{member}`")
        else:
            rows.append(field_row(owner, member, node))
    yield from (f"Fields as in {link(first)}: {', '.join(fields)}." for first, fields in shared.items())
    if rows:
        yield "\n".join(["| Field | Type | Default | Description |", "|---|---|---|---|", *rows])
    yield from methods


def link(name: str) -> str:
    return f"[`{name}`](#{name.replace('.', '').lower()})"


def public_names() -> set[str]:
    """As tests/surface.txt pins them, with each argument of a class as `gb.Class.argument`."""
    found, head = set(), ""
    for line in (DOCS.parent / "tests/surface.txt").read_text().splitlines():
        if argument := re.match(r"  \((\w+)", line):
            found.add(f"{head}.{argument[1]}")
        elif not line.startswith(" "):
            found.add(head := line)
    return found


def api() -> str:
    modules = {"gb": gb} | {f"gb.{name}": each for name in gb.__all__ if inspect.ismodule(each := getattr(gb, name))}
    groups: dict[str, dict[Any, str]] = {"Functions": {}, "Classes": {}}
    for prefix, module in modules.items():
        for name in sorted(module.__all__):
            if not inspect.ismodule(value := getattr(module, name)):
                group = f"In {prefix}" if module is not gb else "Classes" if inspect.isclass(value) else "Functions"
                groups.setdefault(group, {})[value] = f"{prefix}.{name}"
    names = {value: name for group in groups.values() for value, name in group.items()}
    parts, pinned, shown = [INTRODUCTION], public_names(), {}
    for title, group in groups.items():
        parts.append(f"## {title}")
        for value, name in group.items():
            parts.append(f"### {name}")
            if inspect.isclass(value):
                parts += class_parts(name, value, names, pinned, shown)
            else:
                parts += [signature(name, node := parsed(value)[0]), prose(ast.get_docstring(node))]
    return "\n\n".join(filter(None, parts)) + "\n"


def notebook(page: str) -> str:
    """A cell for each Python block and for the text between two, without outputs."""
    cells = []
    for index, text in enumerate(re.split(r"```python\n(.*?)```", page, flags=re.DOTALL)):
        kind = {"cell_type": "code", "execution_count": None, "outputs": []} if index % 2 else {"cell_type": "markdown"}
        if source := text.strip().splitlines(keepends=True):
            cells.append(kind | {"id": f"cell-{index}", "metadata": {}, "source": source})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    content = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(content, indent=1, sort_keys=True, ensure_ascii=False) + "\n"


GENERATED = {
    "api.md": api,
    "tutorial_finetuning.ipynb": lambda: notebook((DOCS / "tutorial_finetuning.md").read_text()),
}

if __name__ == "__main__":
    for file, make in GENERATED.items():
        (DOCS / file).write_text(make())
