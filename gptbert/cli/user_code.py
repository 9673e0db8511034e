"""Importing the file that --code names, and finding in it the classes that a model was trained with."""

import dataclasses
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from gptbert.errors import UsageError, require
from gptbert.nn.config import as_tuples
from gptbert.saved import UserCode
from gptbert.store.code import is_plain
from gptbert.store.records import describe, differences

_MODULE = "_user_code"  # not the file's own name, which could replace a module that is already imported


@contextmanager
def imported(file: str) -> Iterator[ModuleType]:
    """As in `python FILE`, it can import the modules beside it. Its `if __name__ == "__main__"` part does not run."""
    path = Path(file).expanduser().absolute()
    spec = importlib.util.spec_from_file_location(_MODULE, path) if path.is_file() and path.suffix == ".py" else None
    if spec is None or spec.loader is None:
        raise UsageError(f"--code {file} is not a Python file; give the .py file that defines your classes.")
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        try:
            with redirect_stdout(sys.stderr):  # stdout holds only the command's result
                spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:  # a user's file can raise anything
            lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
            raise UsageError(
                f"Importing {file} failed{f' at line {lines[-1]}' if lines else ''} ({type(error).__name__}: {error}). "
                'Fix the error, or move the code that runs your experiment under `if __name__ == "__main__":`.'
            ) from error
        yield module
    finally:
        sys.path.remove(str(path.parent))
        sys.modules.pop(_MODULE, None)


def load_arguments(module: ModuleType, wanted: dict[str, UserCode]) -> dict[str, Any]:
    """The `block`, `backbone`, `task` and `config` to pass to `load`."""
    found: dict[str, Any] = {role: _class_named(module, role, code.name) for role, code in wanted.items()}
    if "task" in found:
        found["task"] = _task(module, found["task"], wanted["task"].fields)
    if "config" in found:
        found["config"] = _config(module, found["config"], wanted["config"].fields)
    return found


def _class_named(module: ModuleType, role: str, name: str) -> type:
    nested: Any = module
    for part in name.split("."):
        nested = getattr(nested, part, None)
    for each in (nested, *vars(module).values(), *map(type, vars(module).values())):
        if isinstance(each, type) and each.__qualname__ == name:
            return each
    raise UsageError(
        f"The model was trained with the {role} {name}, but {module.__file__} does not define or import it; "
        "give --code a file that does."
    )


def _instances(module: ModuleType, cls: type) -> list[Any]:
    return [each for each in vars(module).values() if type(each) is cls]


def _task(module: ModuleType, cls: type, recorded: dict[str, Any]) -> Any:
    """Built from the recorded fields. One that is not stored, such as a teacher, comes from an instance in the file."""
    fields = [each.name for each in dataclasses.fields(cls) if each.init] if dataclasses.is_dataclass(cls) else []
    stored = {name: value for name in fields if name in recorded and is_plain(value := as_tuples(recorded[name]))}
    candidates = [dataclasses.replace(each, **stored) if stored else each for each in _instances(module, cls)]
    try:
        candidates.insert(0, cls(**stored))
    except TypeError as error:
        require(
            candidates,
            f"The task {cls.__qualname__} needs a value that is not stored with the model ({error}). "
            f"Create the task at the top level of {module.__file__}, as in `task = {cls.__qualname__}(...)`.",
        )
    return min(candidates, key=lambda each: len(differences(recorded, describe(each))))


def _config(module: ModuleType, cls: type, recorded: dict[str, Any]) -> Any:
    """A field that holds a function or a class is not stored. It comes from the class's default or from an instance."""
    held = {name: value for name, value in recorded.items() if isinstance(value, dict)}
    for candidate in (cls, *_instances(module, cls)):
        found = (
            describe(candidate) if candidate is not cls else describe({name: getattr(cls, name, None) for name in held})
        )
        found = {name: found.get(name) for name in held}
        if not differences(held, found):
            return candidate
    raise UsageError(
        f"The configuration's {', '.join(held)} cannot be stored with the model. Create the configuration that was "
        f"trained at the top level of {module.__file__}, as in `config = {cls.__qualname__}(...)`."
    )
