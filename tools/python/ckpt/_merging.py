"""The ranks' manifests as one. A name means the same tensor on every rank that has it."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt._errors import Error, printable
from ckpt._manifest import Group, Manifest, Omitted, Optimizer, Storage, Tagged
from ckpt._tensors import Place
from ckpt._tree import child_key


@dataclass
class Known:
    """A storage as the lowest rank that has it describes it."""

    storage: Storage
    place: Place
    rank: int
    optimizer: str = ""  # of a slot, whose number may be another in the end
    digest: str = ""  # of one that may differ between ranks
    number: float | None = None  # the value of a scalar


def is_same(a: Any, b: Any) -> bool:
    """For trees, in which NaN equals NaN and 1 is not True."""
    return a is b or repr(a) == repr(b)


def drifted(name: str, what: str, rank: int) -> Error:
    return Error(
        "ReplicaMismatch", f"rank {rank} differs from its replicas in {what} {printable(name)}.", name, rank=rank
    )


def union(lower: Any, upper: Any, path: str, conflicts: list[str]) -> Any:
    """The tree with the keys of both. Where they differ otherwise, it is the lower one, and the path is a conflict."""
    if isinstance(lower, dict) and isinstance(upper, dict):
        both = {
            key: union(one, upper[key], child_key(path, key), conflicts) for key, one in lower.items() if key in upper
        }
        return lower | upper | both
    if isinstance(lower, Tagged) and isinstance(upper, Tagged) and lower.tag == upper.tag:
        if len(lower.items) == len(upper.items):
            return Tagged(
                lower.tag, [union(*pair, path, conflicts) for pair in zip(lower.items, upper.items, strict=True)]
            )
    elif isinstance(lower, list | tuple) and type(lower) is type(upper) and len(lower) == len(upper):
        pairs = enumerate(zip(lower, upper, strict=True))
        return type(lower)(union(*pair, child_key(path, place), conflicts) for place, pair in pairs)
    if not is_same(lower, upper):
        conflicts.append(path)
    return lower


@dataclass
class Outline:
    """The manifest of a run of ranks, of which `rank` is the first."""

    rank: int
    check_replicas: bool
    trains: bool
    storages: dict[str, Known]  # by first name
    omitted: dict[str, Omitted]
    optimizers: dict[str, Optimizer]
    metadata: dict[str, Any]
    objects: dict[str, str]  # the digests of the trees that all these ranks have alike
    conflicts: list[str] = field(default_factory=list)  # the paths in the metadata at which they differ

    def by_name(self) -> dict[str, Known]:
        return {name: one for one in self.storages.values() for name in (one.storage.name, *one.storage.aliases)}

    def manifest(self, step: int | None) -> Manifest:
        numbers = {name: number for number, name in enumerate(self.optimizers)}
        storages = []
        for one in sorted(self.storages.values(), key=lambda one: one.place):
            if one.storage.slot:
                one.storage.slot.optimizer = numbers[one.optimizer]
            storages.append(one.storage)
        # Under ZeRO, a weight that was frozen later on is stored by the one rank that has its state.
        omitted = [one for name, one in self.omitted.items() if name not in self.storages]
        return Manifest(step, storages, omitted, list(self.optimizers.values()), self.metadata)

    def join(self, upper: "Outline") -> "Outline":
        self.check_replicas &= upper.check_replicas
        self.trains |= upper.trains
        known = self.by_name()
        for theirs in upper.storages.values():
            self._join_storage(theirs, known)
        for name, omitted in upper.omitted.items():
            if self.omitted.setdefault(name, omitted).digest != omitted.digest:
                self._drifted(name, "the values of", upper.rank)
        for name, optimizer in upper.optimizers.items():
            ours = self.optimizers.setdefault(name, Optimizer(name, optimizer.class_name, []))
            if ours.class_name != optimizer.class_name:
                why = (
                    f"{name} is {ours.class_name} on rank {self.rank}, but {optimizer.class_name} on rank {upper.rank}."
                )
                way_out = "Give each in a dict, under a key of its own."
                raise Error("BadUsage", printable(f"{why} {way_out}"), name, rank=upper.rank)
            self._join_groups(ours, optimizer.groups, upper.rank)
        self.conflicts += upper.conflicts
        self.metadata = union(self.metadata, upper.metadata, "", self.conflicts)
        self.objects = {name: one for name, one in self.objects.items() if upper.objects.get(name) == one}
        return self

    def _drifted(self, name: str, what: str, rank: int) -> None:
        if self.check_replicas:
            raise drifted(name, what, rank)

    def _join_storage(self, theirs: Known, known: dict[str, Known]) -> None:
        new = theirs.storage
        ours = known.get(new.name)
        aliases = [alias for alias in new.aliases if alias not in known]
        if ours is None:
            self.storages[new.name] = replace(theirs, storage=replace(new, aliases=aliases))
            return
        old = ours.storage
        old.aliases += aliases
        if theirs.digest:  # a rank whose tensor is another will store it for itself
            return
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            why = f"{old.dtype} {old.shape} on rank {ours.rank}, but {new.dtype} {new.shape} on rank {theirs.rank}"
            way_out = "Shards must be DTensors, and a pipeline's stages must keep the names that the whole model has."
            raise Error("ShapeMismatch", f"{printable(new.name)} is {why}. {way_out}", new.name, rank=theirs.rank)
        if None not in (old.step, new.step) and old.step != new.step:
            self._drifted(new.name, "the count of updates of", theirs.rank)
        # Under ZeRO just one of the ranks that have a weight has its moments.
        old.step = new.step if old.step is None else old.step
        if new.role == "trainable":
            old.role, old.moment_dtype = new.role, new.moment_dtype

    def _join_groups(self, optimizer: Optimizer, groups: list[Group], rank: int) -> None:
        """A group joins the one that has some of its members or, if none has, the next one with its options.

        Each rank's groups stay in their order, by which its scheduler knows them.
        """
        homes = {member.name: (group, member) for group in optimizer.groups for member in group.members}
        later = list(optimizer.groups)  # than the last group's home
        for place, group in enumerate(groups):
            home = next((homes[member.name][0] for member in group.members if member.name in homes), None)
            home = home or next((one for one in later if is_same(one.options, group.options)), None)
            later = list(itertools.dropwhile(lambda one, home=home: one is not home, later))[1:]  # type: ignore[misc]
            if home is None:
                optimizer.groups.append(group)
                continue
            if not is_same(home.options, group.options):
                self._drifted(f"{optimizer.name}.param_groups.{place}", "the options of", rank)
            for member in group.members:
                if member.name not in homes:
                    home.members.append(member)
                elif not (twin := homes[member.name][1]).state:
                    twin.state = member.state
                elif member.state and not is_same(twin.state, member.state):
                    self._drifted(member.name, "the optimizer's state for", rank)
