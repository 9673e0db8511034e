"""The hosts that build something together in one folder of the cache."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from gptbert.data.tokens.corpus import Corpus
from gptbert.devices import hosts
from gptbert.errors import require
from gptbert.store.files import locked, refresh
from gptbert.store.records import digest


class Team(NamedTuple):
    folder: Path
    place: int
    size: int

    def exchange(self, value: Any = None) -> list[Any]:
        return hosts.exchange(value) if self.size > 1 else [value]


@contextmanager
def team_for(parent: Path, key: Any, corpora: list[Corpus]) -> Iterator[Team]:
    """Hosts that share `parent` work as one, under the first one's name for the work: their copies' dates differ."""
    name, sizes = digest(key), digest([[portion.size for portion in corpus.portions()] for corpus in corpora])
    names, found = zip(*hosts.exchange([name, sizes]), strict=True)
    require(len(set(found)) == 1, f"The hosts find different files under {corpora[0].name}; give all the same ones.")
    shared = hosts.share(parent)
    team = Team(parent / names[0], hosts.index(), hosts.count()) if shared else Team(parent / name, 0, 1)
    with nullcontext() if team.place else locked(team.folder):
        if shared:  # otherwise a neighbour may be waiting for this lock, and could not answer
            hosts.exchange()
        yield team
    hosts.exchange()
    refresh(team.folder)
