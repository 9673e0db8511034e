"""The built-in tasks and recipes have no power that a user's script lacks."""

import ast
import dataclasses
import inspect
from pathlib import Path

import pytest

import gptbert as gb
from gptbert.builtin import OBJECTIVES, TASKS

PACKAGE = Path(gb.__file__).parent
NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def foreign_members(source):
    """The private members of other objects that a module reads, though none of its own classes has them."""
    nodes = list(ast.walk(ast.parse(source)))
    private = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    on_self = [node for node in private if ast.unparse(node.value) in ("self", "cls")]
    own = {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    for member in (member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body):
        own.add(ast.unparse(member.target) if isinstance(member, ast.AnnAssign) else getattr(member, "name", ""))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")]
    by_name = {ast.unparse(call.args[1]).strip("'") for call in calls}
    return ({node.attr for node in private if node not in on_self} | set(filter(is_private, by_name))) - own


def is_private(name):
    return name.startswith("_") and not name.startswith(("__", "_abc")) and name not in NAMED_TUPLES


def test_the_search_finds_a_private_member():
    source = "class A:\n def _own(self, b): return self._x, b._own, b._replace, b.c._far, getattr(b, '_named')"
    assert foreign_members(source) == {"_far", "_named"}


@pytest.mark.parametrize("folder", ["tasks/objectives", "tasks/supervised", "baselines"])
def test_no_built_in_reaches_a_private_member(folder):
    found = {path.name: foreign_members(path.read_text()) for path in (PACKAGE / folder).glob("*.py")}
    assert found and {name: members for name, members in found.items() if members} == {}


@pytest.mark.parametrize("task", [*OBJECTIVES.values(), *TASKS.values()])
def test_a_built_in_task_overrides_and_uses_no_private_member_of_a_public_base(task):
    bases = [getattr(gb, name) for name in ("Task", "Objective", "Supervised", "TaskWithHead")]
    hidden = {name for base in bases if issubclass(task, base) for name in vars(base) if is_private(name)}
    for kind in (each for each in task.__mro__ if dataclasses.is_dataclass(each) and each not in bases):
        used = {node.attr for node in ast.walk(ast.parse(inspect.getsource(kind))) if isinstance(node, ast.Attribute)}
        assert not hidden & (used | vars(kind).keys())
