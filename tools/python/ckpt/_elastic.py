"""A resume on another number of ranks: what becomes of all that was a rank's own."""

import hashlib
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpt._errors import CheckpointWarning, printable
from ckpt._loading import Load
from ckpt._manifest import OWN_MODULE_STATE, OWN_TENSORS
from ckpt._objects import GENERATORS, accessors, global_generators, reseed
from ckpt._ranks import Ranks
from ckpt._tree import references

_SEEDERS: dict[str, Callable[[int], object]] = {
    "python": random.seed,
    "numpy": lambda seed: np.random.seed(divmod(seed, 2**32)),
    "torch": torch.default_generator.manual_seed,
    "cuda": torch.cuda.manual_seed_all,
}


def _plain(state: Any) -> Any:
    if isinstance(state, Tensor | np.ndarray):
        return state.tolist()
    if isinstance(state, dict):
        return {key: _plain(one) for key, one in state.items()}
    return list(map(_plain, state)) if isinstance(state, list | tuple) else state


def _hash(*values: Any) -> int:
    return int.from_bytes(hashlib.sha256(ascii(_plain(values)).encode()).digest()[:8], "little")


def find_twins(ranks: Ranks, get_generators: Callable[[], dict[str, Any]]) -> dict[str, int | None]:
    """Collective. For each generator, the first rank on which the script has seeded it as here, or None if all are."""

    def digests() -> dict[str, int]:
        states = {name: accessors(name, one)[0]() for name, one in get_generators().items()}
        states |= {f"{GENERATORS}.{kind}": state for kind, state in global_generators().items()}
        return {name: _hash(state) for name, state in states.items()}

    mine = ranks.agree(digests)
    firsts = ranks.all_reduce({pair: ranks.rank for pair in mine.items()}, lambda lower, upper: upper | lower)
    varied = {name for name, digest in firsts if mine.get(name) != digest}
    return {name: firsts[name, digest] if name in varied else None for name, digest in mine.items()}


@dataclass
class Elastic:
    """Ranks whose generators the script has seeded alike, as those of one tensor-parallel group, still share them."""

    loading: Load
    twins: dict[str, int | None]
    derived: list[str] = field(default_factory=list)

    def trees(self, name: str) -> list[Any]:
        """The object's state on each of the old ranks that had it."""
        source = self.loading.source
        common = source.metadata.get("objects", {})
        return [common[name]] if name in common else [own[name] for own in source.ranks if name in own]

    def is_shared(self, name: str) -> bool:
        """Whether a generator was one for all of the old ranks, and is one for all of the new."""
        source = self.loading.source
        own = {one for rank in source.ranks for one in rank.get(OWN_TENSORS, ())}
        common = source.metadata.get("objects", {})
        return name in common and own.isdisjoint(references(common[name])) and self.twins[name] is None

    def derive(self, name: str, generator: Any) -> None:
        self.derived.append(name)
        self.loading.then(name, partial(reseed, generator, self._seed(name)))

    def derive_global(self) -> None:
        self.derived.append("those of Python, NumPy and torch")
        for kind, seeder in _SEEDERS.items():
            self.loading.then(GENERATORS, partial(seeder, self._seed(f"{GENERATORS}.{kind}")))

    def _seed(self, name: str) -> int:
        return _hash(self.loading.source.checkpoint.identity, name, self.twins[name] or 0)

    def tell(self, generators: set[str]) -> None:
        """`generators` has the names of the objects that are or have some, which are not left to rank 0's values."""
        source = self.loading.source
        own = {name for rank in source.ranks for key in (OWN_TENSORS, OWN_MODULE_STATE) for name in rank.get(key, ())}
        own -= {one for name in generators for one in references(self.trees(name))}
        why = f"the number of ranks was {len(source.ranks)}, and is {source.peers.size}."
        why += f" These generators are derived anew: {', '.join(self.derived)}."
        if names := sorted(name.removeprefix("objects.") for name in own):
            some = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
            why += f" The ranks differed in {some}, for which all get the first rank's values."
        warnings.warn(printable(f"{source.checkpoint.path}: {why}"), CheckpointWarning, stacklevel=6)
