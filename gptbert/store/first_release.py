"""The fingerprint of format 1. Never change what it computes: stored runs and sweeps hold its hashes."""

import argparse
import dataclasses
import inspect
import sys
import types
from typing import Any

from gptbert.store.code import PLAIN, Unfolding, examine, is_later_default, package_of
from gptbert.store.functions import captured_by, imports_in, names_in


class FirstReleaseUnfolding(Unfolding):
    _SPECIAL = ("__call__", "__post_init__", "__getitem__", "__len__")

    def whole(self, value: Any) -> Any:
        return self(value)

    def _of_items(self, value: Any) -> Any:
        return list(map(self, value if isinstance(value, tuple) else sorted(value, key=examine)))

    def _of_function(self, value: Any, function: Any) -> Any:
        if not self._is_users(function):
            return function.__qualname__
        referred = self._referred_to(function, sorted(set(names_in(function.__code__))))
        return self([function.__code__, function.__defaults__, function.__kwdefaults__, referred])

    def _of_object(self, value: Any) -> Any:
        if isinstance(value, list | dict):
            return list(map(self, value.items() if isinstance(value, dict) else value))
        if hasattr(type(value), "fingerprint"):
            return self(value.fingerprint)
        if hasattr(value, "__array__"):
            return self._of_array(value)
        if dataclasses.is_dataclass(value):
            known = [each for each in dataclasses.fields(value) if each.metadata.get("in first release", True)]
            held = {each.name: getattr(value, each.name, None) for each in known if not is_later_default(value, each)}
            if held.get("by_length", False) is None and package_of(value) == "gptbert":  # its default was True
                held["by_length"] = True
            return self([type(value), held])
        whole = self._is_users(type(value)) or isinstance(value, argparse.Namespace | types.SimpleNamespace)
        public = {name: each for name, each in getattr(value, "__dict__", {}).items() if name[0] != "_"}
        return self([type(value), {name: each for name, each in public.items() if whole or isinstance(each, PLAIN)}])

    def _members(self, cls: type) -> dict[str, Any]:
        special = self._SPECIAL if dataclasses.is_dataclass(cls) else (*self._SPECIAL, "__init__")
        return {
            name: each
            for name, each in vars(cls).items()
            if name in special or name[0] != "_" or (name[:2] != "__" and (inspect.isfunction(each) or name.isupper()))
        }

    def _referred_to(self, function: Any, names: list[str]) -> dict[str, Any]:
        found = {name: function.__globals__[name] for name in names if name in function.__globals__}
        found |= captured_by(function)
        waiting = [*found.values(), *map(sys.modules.get, imports_in(function.__code__))]
        for module in waiting:
            if inspect.ismodule(module) and self._is_users(module):
                more = {f"{module.__name__}.{name}": vars(module)[name] for name in names if name in vars(module)}
                waiting += [each for name, each in more.items() if name not in found]
                found |= more
        return found
