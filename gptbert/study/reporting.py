"""Runs and sweeps as one HTML page that needs no other file and holds no script."""

import base64
import dataclasses
import html
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptbert.data.io.files import is_location
from gptbert.devices import hosts
from gptbert.errors import require
from gptbert.runs.folder import RunFolder
from gptbert.runs.logs import read_log
from gptbert.runs.spec import Parent
from gptbert.store.files import PathLike, as_folder, as_path, output_file, read_versioned, write_whole
from gptbert.study import plotting
from gptbert.study.cells import GRID
from gptbert.study.outcomes import flat_settings
from gptbert.study.rendering import html_table
from gptbert.study.table import Table, sheet_of

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1280px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5em 0 }
th, td { text-align: left; padding: .25em .9em .25em 0; border-bottom: 1px solid #ddd; white-space: nowrap }
h2 { margin-top: 1.6em; overflow-wrap: anywhere } p { color: #555; margin: .2em 0; overflow-wrap: anywhere }
.wide { overflow-x: auto } img { width: 410px; max-width: 100% } .key { display: inline-block; margin-right: 1.2em }
"""
_UNPLOTTED = ("step", "tokens", "flops", "seconds", "padded_tokens_per_second", "skipped")


@dataclasses.dataclass(frozen=True)
class _Run:
    name: str
    arm: str  # runs of one arm share a colour
    settings: dict[str, str]
    result: dict[str, Any]
    log: list[dict[str, Any]]
    parent: Parent | None

    @classmethod
    def read(cls, folder: Path, name: str, arm: str) -> "_Run":
        result = read_versioned(path, "run") if (path := folder / "result.json").exists() else {}
        if result and (test := RunFolder(folder).test_scores()):
            result["metrics"] |= test["metrics"]
            result["protocol"] += f". Test: {test['protocol']}"
        spec = RunFolder(folder).spec()
        settings = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in flat_settings(spec).items()
        }
        return cls(name, arm, settings, result, read_log(folder), spec.parent)

    def points(self, name: str, runs: Mapping[Path, "_Run"]) -> list[tuple[int, float]]:
        """A branch's curve begins at the last point that its trunk has up to the fork."""
        own = [(entry["step"], entry[name]) for entry in self.log if isinstance(entry.get(name), int | float)]
        if self.parent and (trunk := runs.get(as_path(self.parent.run))):
            others = {folder: run for folder, run in runs.items() if run is not self}
            return [point for point in trunk.points(name, others) if point[0] <= self.parent.step][-1:] + own
        return own


def report(folders: PathLike | Sequence[PathLike], out: PathLike) -> Path:
    """Writes an HTML report of runs and sweeps, with tables, curves and differing settings. Returns its path."""
    file = output_file(out, [".html"])
    given: Any = [folders] if is_location(folders) else folders
    found = list(dict.fromkeys(each for folder in given for each in _studies(as_folder(folder), folder)))
    require(found, "Give a run's or a sweep's folder.")
    sweeps = {folder: Table.read(folder) for folder in found if (folder / GRID).exists()}
    common = len(os.path.commonpath([str(folder.parent).replace("gs://", "/gs_/") for folder in found]))
    names = {folder: str(folder)[common:].lstrip("/") for folder in found}
    runs = {folder: _Run.read(folder, names[folder], names[folder]) for folder in found if folder not in sweeps}
    parts = []
    for folder, table in sweeps.items():
        parts += _sweep_section(names[folder], table)
        for cell in (cell for cell in table.cells if cell.folder):
            arm = (
                ", ".join([names[folder]] * (len(sweeps) > 1) + list(map(" ".join, cell.arm.items()))) or names[folder]
            )
            for run in dict.fromkeys([*map(as_path, cell.runs), *_studies(as_path(cell.folder))]):
                if not (run / "run.json").exists():
                    parts.append(_tagged("p", f"The run in {run} is not there."))
                elif f"{run}/".startswith(f"{cell.folder}/"):
                    inner = str(run)[len(cell.folder) + 1 :]
                    runs[run] = _Run.read(run, ", ".join(filter(None, [arm, f"seed {cell.seed}", inner])), arm)
                elif run not in runs:
                    name = str(run).removeprefix(f"{folder.parent}/")
                    runs[run] = _Run.read(run, name, name)
    for each in (branches := list(runs.values())):  # it grows, since a trunk may be a branch too
        if each.parent and (trunk := as_path(each.parent.run)) not in runs and (trunk / "run.json").exists():
            runs[trunk] = _Run.read(trunk, f"{trunk.name} (trunk)", f"{trunk.name} (trunk)")
            branches.append(runs[trunk])
    kinds: dict[str, list[_Run]] = {}
    for each in runs.values():
        kinds.setdefault(each.settings["task.code"].removeprefix("gptbert."), []).append(each)
    for kind, alike in kinds.items():
        parts += _runs_section(kind, alike, runs)
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
    head += f'<meta name="viewport" content="width=device-width"><title>gptbert report</title><style>{_STYLE}</style>'
    page = "\n".join([f'<!doctype html><html lang="en">{head}<h1>gptbert report</h1>', *parts, "</html>"])
    hosts.by_leader(write_whole, file, page.encode(errors="replace"))
    return file


def _studies(folder: Path, given: PathLike | None = None) -> list[Path]:
    if (folder / "run.json").exists() or (folder / GRID).exists():
        return [folder]
    inside = sorted(each for each in folder.glob("[!.]*") if each.is_dir()) if folder.is_dir() else []
    found = [study for each in inside for study in _studies(each)]
    require(found or given is None, f"{given} holds no run and no sweep; give the --out folder of one.")
    return found


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _sweep_section(name: str, table: Table) -> list[str]:
    sheet = sheet_of(table)
    faults = [
        f"{', '.join([*cell.arm.values(), f'seed {cell.seed}'])} failed. {cell.error}"
        for cell in table.cells
        if cell.error
    ]
    return [_tagged("h2", name), html_table(sheet.lines()), *(_tagged("p", text) for text in sheet.caption() + faults)]


def _runs_section(kind: str, runs: list[_Run], every: Mapping[Path, _Run]) -> list[str]:
    metrics = list(dict.fromkeys(name for run in runs for name in run.result.get("metrics", {})))
    results = [["run", "step", *metrics, ""]]
    for run in runs:
        own, step = run.result.get("metrics", {}), run.result.get("model_step", run.log[-1]["step"] if run.log else 0)
        scores = [f"{math.nan if own[name] is None else own[name]:.4f}" if name in own else "" for name in metrics]
        remark = (
            "predicts a single class" * run.result["details"].get("collapsed", False) if run.result else "unfinished"
        )
        results.append([run.name, f"{step:,}", *scores, remark])
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if len({run.settings.get(name) for run in runs}) > 1]
    settings = [
        ["run", *differing],
        *([run.name, *(run.settings.get(name, "")[:80] for name in differing)] for run in runs),
    ]
    protocols = dict.fromkeys(run.result["protocol"] for run in runs if run.result)
    return [
        _tagged("h2", f"{kind}: {len(runs)} run(s)"),
        *_curves(runs, every),
        _tagged("h3", "Results"),
        html_table(results),
        *(_tagged("p", protocol) for protocol in protocols),
        *([_tagged("h3", "Settings that differ"), html_table(settings)] if differing else []),
    ]


def _curves(runs: list[_Run], every: Mapping[Path, _Run]) -> list[str]:
    arms = list(dict.fromkeys(run.arm for run in runs))
    logged = dict.fromkeys(name for run in runs for entry in run.log for name in entry if name not in _UNPLOTTED)
    keys = "".join(
        f'<span class="key"><b style="color:{plotting.colour(index)}">━━</b> {html.escape(arm)}</span>'
        for index, arm in enumerate(arms)
    )
    parts, drawn = [f"<p>{keys}</p>"], []
    for name in sorted(logged, key=lambda name: (name != "loss", not name.startswith("validation"))):
        curves: dict[int, list[Any]] = {}
        for run in runs:
            if points := run.points(name, every):
                curves.setdefault(arms.index(run.arm), []).append(list(zip(*points, strict=True)))
        if curves and curves not in drawn:  # a loss may be its only term
            drawn.append(curves)
            picture = base64.b64encode(plotting.of_curves(name, curves)).decode()
            parts.append(f'<img alt="{html.escape(name)} by step" src="data:image/svg+xml;base64,{picture}">')
    return parts
