"""Which part of a checkpoint a caller means, and which choice would mend a mismatch."""

import collections
import fnmatch
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._mismatches import Mismatches
from ckpt._model import ModelView, bare, match_names
from ckpt._pretrained_load import as_the_model_has_it
from ckpt._stored import Other, Stored, StoredModule
from ckpt._tensors import is_lazy
from ckpt._weights import can_cast, shape_fits

_AVERAGED_COUNT = "n_averaged"  # beside an AveragedModel's copy of the model
_MOST_TRIES = 32
_MOST_PATTERNS = 6


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return printable(", ".join(distinct[:8]) + (", ..." if len(distinct) > 8 else ""))


def _fitting(stored: StoredModule, view: ModelView) -> set[str]:
    """The live names that it has, in their shapes."""
    values = {name: view.state_dict[key] for name, key in view.keys.items()}
    return {
        ours
        for ours, theirs in match_names(values, stored.entries).items()
        if isinstance(entry := stored.entries[theirs], Other)
        or ours in view.others
        or is_lazy(values[ours])
        or shape_fits(entry.shape, values[ours])
    }


def shapes_to_translate_to(source: Stored, view: ModelView) -> dict[str, list[int]]:
    """The live weights' shapes by name, if the stored model does not have them all; else none."""
    fitting = _fitting(source.model(view.keys), view)
    if all(fitting.intersection(weight.names) for weight in view.weights):
        return {}
    return {name: list(one.tensor.shape) for one in view.weights for name in one.names if not is_lazy(one.tensor)}


def _model_alone(source: Stored) -> StoredModule:
    """Without the other state dicts of a tree, whose names a prefix might fit as well."""
    return source.module("") if source.origin in ("torch", "tree") else source.model()


@dataclass
class Choice:
    prefix: str = ""
    object: str = ""
    skip: tuple[str, ...] = ()

    def module(self, source: Stored, view: ModelView | None) -> StoredModule:
        if self.object:
            stored = source.module(self.object)
        else:
            stored = _model_alone(source) if self.prefix else source.model(view.keys if view else ())
        if self.prefix:
            stored = self._below([stored] if self.object else [source.by_paths(), stored], source)
        if view and self.object and _AVERAGED_COUNT in stored.entries.keys() - view.keys.keys():
            stored = replace(stored.below("module."), path=stored.path)
        if view:
            stored = as_the_model_has_it(source, stored, view)
        return self._without_skipped(stored, view, source) if self.skip else stored

    def _below(self, modules: list[StoredModule], source: Stored) -> StoredModule:
        """The model's own names go before the keys that lead to them, and a submodule before a name's first letters."""
        for prefix in (self.prefix.removesuffix(".") + ".", self.prefix):
            for module in reversed(modules):
                if (found := module.below(prefix)).entries:
                    return found
        starts = _some(bare(name).partition(".")[0] for module in modules for name in module.entries)
        why = f"no stored name starts with the prefix {printable(self.prefix)}. They start with {starts}."
        raise Error("BadUsage", why, path=source.checkpoint.path)

    def _without_skipped(self, stored: StoredModule, view: ModelView | None, source: Stored) -> StoredModule:
        live = list(view.keys) if view else []
        keys = [*((name, name) for name in stored.entries), *(view.keys.items() if view else ())]
        skipped: set[str] = set()
        for pattern in self.skip:
            names = {name for name, key in keys if any(_matches(one, pattern) for one in (name, bare(name), key))}
            if not names and not any(_matches(name, pattern) for name in source.peers.names):
                why = f"the pattern {printable(pattern)} of skip= matches no name, in the checkpoint or in the model."
                raise Error("BadUsage", why, path=source.checkpoint.path)
            skipped |= names
        skipped |= {name for pair in match_names(live, stored.entries).items() if skipped & {*pair} for name in pair}
        for weight in view.weights if view else ():
            if (names := skipped.intersection(weight.names)) and (others := set(weight.names) - names):
                why = (
                    f"skip= names {_some(sorted(names))}, which is tied to {_some(sorted(others))} and changes with it."
                )
                warnings.warn(why, CheckpointWarning, stacklevel=2)
        return replace(stored.without(skipped), kept=stored.kept | skipped.intersection(live))

    def advice(self, source: Stored, stored: StoredModule, view: ModelView, mismatches: Mismatches) -> list[str]:
        fitting = _fitting(stored, view)
        sentences = []
        matches, refused = match_names(fitting, stored.entries), set(mismatches.reshaped)
        if any(
            name in refused and can_cast(stored.entries[theirs], view.state_dict[view.keys[name]])
            for name, theirs in matches.items()
            if name not in view.others
        ):
            sentences.append("cast=True converts the stored floats to the model's dtypes, if they are in range.")
        better = [
            argument
            for argument, other in self._alternatives(source, stored, view)
            if len(_fitting(other, view)) > max(len(fitting), len(view.keys) / 2 - 1, 0)
        ]
        if better:
            return [*sentences, f"More of the names fit with {' or '.join(better)}."]
        named = {*mismatches.missing, *mismatches.unexpected, *refused} & {*view.keys, *stored.entries}
        patterns = _patterns(named - fitting, fitting)
        if 0 < len(patterns) <= _MOST_PATTERNS and 2 * len(fitting) >= len(view.keys):
            sentences.append(f"skip={[*self.skip, *patterns]} leaves just these as they are.".replace("'", '"'))
        return sentences

    def _alternatives(
        self, source: Stored, stored: StoredModule, view: ModelView
    ) -> Iterator[tuple[str, StoredModule]]:
        if self.prefix:
            return
        for name in source.checkpoint.object_names()[:_MOST_TRIES] if not self.object else ():
            yield f'object="{name}"', source.module(name)
        live = set(view.keys)
        module = stored if self.object else _model_alone(source)
        prefixes = collections.Counter(
            prefix for name in map(bare, module.entries) for prefix in _prefixes(name) if name[len(prefix) :] in live
        )
        for prefix, _ in prefixes.most_common(4):
            yield f'prefix="{prefix}"', module.below(prefix)


def _prefixes(name: str) -> list[str]:
    return [name[: place + 1] for place, letter in enumerate(name) if letter == "."]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _patterns(misfits: set[str], fitting: set[str]) -> list[str]:
    """For each name, the outermost module in which nothing fits; or else the name itself."""
    mixed = {prefix for name in fitting for prefix in _prefixes(name)}
    return sorted({next((f"{one}*" for one in _prefixes(name) if one not in mixed), name) for name in misfits})
