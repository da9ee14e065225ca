"""From each rank's draft to one checkpoint: what the ranks have in common, and what is one's own.

Weights and optimizer state are one for the whole job, and their replicas must be alike. Any other tensor, such as a
buffer, may differ. It is stored as the lowest rank has it, and again for each rank whose values are others.
"""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ckpt import _native
from ckpt._boxes import Box, boxes_of, is_distributed, is_whole, local_of
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import Path
from ckpt._manifest import DATA, OWN_MODULE_STATE, OWN_TENSORS, Manifest, Ref, Storage
from ckpt._merging import Known, Outline, drifted, is_same
from ckpt._ranks import Ranks
from ckpt._tensors import (
    COMPARED,
    EXTRA,
    FIRST,
    OPTIMIZERS,
    TRUSTED,
    WEIGHTS,
    Draft,
    Held,
    Holding,
    digests_of,
    draft_of,
)


def _is_replica(draft: Draft, number: int) -> bool:
    storage, section = draft.manifest.storages[number], draft.places[number][0]
    if "tree" in (draft.manifest.metadata or {}):
        return is_distributed(draft.tensors[number][DATA])
    return (section == WEIGHTS and storage.role != "state") or (section == OPTIMIZERS and storage.slot is not None)


class _Sharing:
    """One rank's side. Making it and divide() are local, so that the ranks can agree on their failures."""

    def __init__(self, ranks: Ranks, draft: Draft, check_replicas: bool, boxes: dict[int, list[Box]]) -> None:
        self.rank, self.draft, self.check_replicas, self.boxes = ranks.rank, draft, check_replicas, boxes
        self.metadata: dict[str, Any] = draft.manifest.metadata or {}
        self.numbers = [  # `extra` is rank 0's
            number
            for number, tensors in enumerate(draft.tensors)
            if not ranks.rank or draft.places[number] != (EXTRA,) or not is_whole(tensors[DATA]) or number in boxes
        ]
        free = {
            draft.manifest.storages[number].name: draft.tensors[number][DATA]
            for number in self.numbers
            if not _is_replica(draft, number) and number not in boxes and self._has_all(draft.tensors[number][DATA])
        }
        self.digests = digests_of(free) if ranks.size > 1 else {}
        self.held: list[tuple[str, int, Box, int]] = []  # by the storage's name
        self.own_storages: list[Storage] = []
        self.own_trees: dict[str, Any] = {}

    @staticmethod
    def _has_all(tensor: Tensor) -> bool:
        return is_whole(tensor) and local_of(tensor).shape == tensor.shape

    def outline(self) -> Outline:
        manifest, storages = self.draft.manifest, {}
        for number in self.numbers:
            storage = manifest.storages[number]
            optimizer = manifest.optimizers[storage.slot.optimizer].name if storage.slot else ""
            known = Known(storage, self.draft.places[number], self.rank, optimizer, self.digests.get(storage.name, ""))
            if "tree" in self.metadata and not storage.shape and storage.dtype in ("f32", "f64"):
                known.number = next((box.tensor.item() for box in self._boxes(number, DATA)), None)
            storages[storage.name] = known
        trees = self.metadata.get("objects", {})
        objects = {name: hashlib.sha256(ascii(tree).encode()).hexdigest() for name, tree in trees.items()}
        metadata: dict[str, Any] = {key: {} if key == "objects" else one for key, one in self.metadata.items()}
        if self.rank:
            metadata.pop("extra", None)
        omitted = {one.name: one for one in manifest.omitted}
        optimizers = {one.name: one for one in manifest.optimizers}
        trains = self.draft.trains
        return Outline(self.rank, self.check_replicas, trains, storages, omitted, optimizers, metadata, objects)

    def _boxes(self, number: int, kind: int) -> list[Box]:
        name, tensor = self.draft.manifest.storages[number].name, self.draft.tensors[number][kind]
        return self.boxes[number] if number in self.boxes else boxes_of(tensor, name)

    def divide(self, outline: Outline) -> None:
        """Finds which of this rank's tensors and values are the job's, and which are its own."""
        known = outline.by_name()
        own_names: dict[str, Ref] = {}
        for number in self.numbers:
            storage, tensors = self.draft.manifest.storages[number], self.draft.tensors[number]
            if storage.name not in self.digests:
                is_replica = number in self.boxes or _is_replica(self.draft, number)
                replicas = FIRST if not is_replica else COMPARED if outline.check_replicas else TRUSTED
                for kind in range(len(tensors)):
                    self.held += [(storage.name, kind, box, replicas) for box in self._boxes(number, kind)]
                continue
            form = (storage.dtype, storage.shape, self.digests[storage.name])
            names = [storage.name, *storage.aliases]
            alike = {
                name for name in names if form == ((one := known[name]).storage.dtype, one.storage.shape, one.digest)
            }
            homes = {known[name].storage.name for name in alike}
            if len(alike) < len(names):
                own = replace(storage, name=f"ranks.{self.rank}.{storage.name}", aliases=[], slot=None)
                if self.draft.places[number] == (WEIGHTS,):
                    own.requires_grad = False  # so it is judged as the buffer that it is
                self.own_storages.append(own)
                own_names |= dict.fromkeys(names, Ref(own.name))
                homes.add(own.name)
            self.held += [(name, DATA, box, TRUSTED) for name in sorted(homes) for box in self._boxes(number, DATA)]
        trees = self.metadata.get("objects", {})
        states, common = self.metadata.get("module_state", {}), outline.metadata.get("module_state", {})
        own_states = {name: tree for name, tree in states.items() if not is_same(tree, common.get(name))}
        self.own_trees = {name: tree for name, tree in trees.items() if name not in outline.objects}
        self.own_trees |= {key: one for key, one in ((OWN_TENSORS, own_names), (OWN_MODULE_STATE, own_states)) if one}

    def holding(self, manifest: Manifest) -> Holding:
        index = manifest.index()
        return Holding(manifest, [Held(index[name], *rest) for name, *rest in self.held if name in index])  # type: ignore[arg-type]


def _outline(ranks: Ranks, make: Callable[[], _Sharing]) -> tuple[_Sharing, Outline]:
    mine, outline = ranks.agree(lambda: (sharing := make(), sharing.outline()))
    outline = ranks.all_reduce(outline, Outline.join)
    ranks.agree(lambda: mine.divide(outline))
    return mine, outline


def _refuse_conflicts(outline: Outline) -> None:
    for path in outline.conflicts:
        key, _, name = path.partition(".")
        if key == "whole_optimizers" or (key == "optimizer_state" and outline.check_replicas):
            why = f"the ranks differ in {printable(name)}, a part of an optimizer's state that belongs to no weight."
            raise Error(
                "ReplicaMismatch", f"{why} If each has its own, give it in a dict under a key of its own.", name
            )


def digests_together(ranks: Ranks, tensors: dict[str, Tensor], check_replicas: bool = True) -> dict[str, str]:
    """Collective. Those of the whole tensors, for the names of every rank."""
    mine, outline = _outline(ranks, lambda: _Sharing(ranks, draft_of(tensors), check_replicas, {}))
    holding = mine.holding(outline.manifest(None))
    digests = ranks.native.digests(ranks.agree(holding.memory))
    return {storage.name: digest for storage, digest in zip(holding.manifest.storages, digests, strict=True)}


def _refuse_nothing_kept(omits: bool, trains: bool) -> None:
    if omits and not trains:
        why = "no parameter needs a gradient, so frozen=False would leave out every one."
        raise Error("BadUsage", f"{why} Call requires_grad_() on those that are to be saved, or give frozen=True.")


def _model_holding(ranks: Ranks, draft: Draft, check_replicas: bool) -> Holding:
    if ranks.size == 1 and not draft.undigested:
        _refuse_nothing_kept(bool(draft.manifest.omitted), draft.trains)
        return draft.holding()
    mine, outline = _outline(ranks, lambda: _Sharing(ranks, draft, check_replicas, {}))
    _refuse_nothing_kept(bool(outline.omitted), outline.trains)
    _refuse_conflicts(outline)
    manifest = outline.manifest(draft.manifest.step)
    if not all(one.digest for one in manifest.omitted):
        digests = digests_together(ranks, draft.undigested, check_replicas)
        manifest.omitted = [replace(one, digest=one.digest or digests[one.name]) for one in manifest.omitted]
    owns = ranks.all_gather((mine.own_storages, mine.own_trees))
    manifest.storages += [storage for storages, _ in owns for storage in storages]
    if "objects" in mine.metadata:
        manifest.metadata["objects"] = {name: mine.metadata["objects"][name] for name in outline.objects}
    if ranks.size > 1 and ("objects" in mine.metadata or any(trees for _, trees in owns)):
        manifest.metadata["ranks"] = [trees for _, trees in owns]
    return mine.holding(manifest)


def _adopted(holding: Holding, outline: Outline, differing: dict[str, int]) -> Holding:
    """With the model and the optimizers that a torch.save file of the tree would be found to have.

    `differing` has a rank for each name that must not turn out to be a trained weight or an optimizer's state.
    """
    scalars = []
    for number, storage in enumerate(holding.manifest.storages):
        if (value := outline.storages[storage.name].number) is not None:
            dtype = torch.float32 if storage.dtype == "f32" else torch.float64
            scalars.append(Held(number, DATA, Box((), torch.tensor(value, dtype=dtype, device="cpu"))))
    manifest, fields = _native.adopt_tree(Holding(holding.manifest, scalars).memory())
    for number, _, origin in fields if differing else ():
        name, found = holding.manifest.storages[origin].name, manifest.storages[number]
        if name in differing and (found.role == "trainable" or found.slot):
            raise drifted(name, "the values of", differing[name])
    held: dict[int, list[Held]] = {}
    for one in holding.held:
        held.setdefault(one.storage, []).append(one)
    return Holding(
        manifest,
        [one._replace(storage=storage, kind=kind) for storage, kind, origin in fields for one in held.get(origin, ())],
    )


def _tree_holding(ranks: Ranks, draft: Draft, check_replicas: bool, boxes: dict[int, list[Box]]) -> Holding:
    """A tree does not tell weights from buffers, nor has it a place for what is one rank's."""
    mine, outline = _outline(ranks, lambda: _Sharing(ranks, draft, check_replicas, boxes))
    own = dict.fromkeys(mine.own_trees.get(OWN_TENSORS, ()), ranks.rank) if check_replicas else {}
    own = ranks.all_reduce(own, lambda lower, upper: upper | lower)
    holding = ranks.agree(lambda: _adopted(mine.holding(outline.manifest(None)), outline, own))
    if check_replicas and (differing := sorted({*own, *(path.removeprefix("tree.") for path in outline.conflicts)})):
        some = printable(", ".join(differing[:8])) + (", ..." if len(differing) > 8 else "")
        why = f"the ranks differ in {some}, and only the values of the first rank that has each are saved."
        warnings.warn(f"{why} Give what is a rank's own a key of its own.", CheckpointWarning, stacklevel=4)
    return holding


def shard_of(
    ranks: Ranks,
    draft: Draft,
    destination: Path,
    *,
    check_replicas: bool = True,
    boxes: dict[int, list[Box]] | None = None,
) -> _native.Shard:
    """Collective. `boxes` has, by a storage's number, what this rank holds in place of the draft's tensor."""
    if "tree" in draft.manifest.metadata:
        holding = _tree_holding(ranks, draft, check_replicas, boxes or {})
    else:
        holding = _model_holding(ranks, draft, check_replicas)
    return ranks.native.shard(ranks.agree(holding.memory), destination)
