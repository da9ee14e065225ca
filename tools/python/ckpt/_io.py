"""Saving and loading one file."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ckpt import _native
from ckpt._arguments import WantedStep
from ckpt._choice import Choice, shapes_to_translate_to
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import Path, open_checkpoint
from ckpt._held import held_by, within
from ckpt._loading import Load
from ckpt._meeting import LOAD, SAVE, is_whole_here, ranks_for
from ckpt._meta import Materialised, mesh_device
from ckpt._model import ModelView, match_names, view_model
from ckpt._module_load import ModuleLoad
from ckpt._optimizer import Optimizers, TorchOptimizer, unwrapped, view_optimizers
from ckpt._peers import Peers, consult
from ckpt._ranks import Ranks
from ckpt._saving import draft_model, draft_tree
from ckpt._sharing import shard_of
from ckpt._steps import step_name
from ckpt._stored import Stored
from ckpt._tensors import Draft
from ckpt._without_module import bind_dict, saved_value, state_dict_of, stored_by_path, tensors_by_path

Device = torch.device | str | None

_FOREIGN_SUFFIXES = (".safetensors", ".pt", ".pth")  # those by which `ckpt convert` chooses a format


def _check_arguments(path: Path, model: Any, optimizer: Optimizers) -> None:
    if not isinstance(path, str | bytes | os.PathLike):
        raise Error("BadUsage", f"the path comes first, unlike in torch.save, but this is a {type(path).__name__}.")
    if optimizer is not None and model is not None and not isinstance(model, nn.Module):
        why = f"an optimizer's state is bound by the names in a module, but the model is a {type(model).__name__}."
        raise Error("BadUsage", why + " Several modules go in a ModuleDict.")


def _warn(path: Path, message: str) -> None:
    warnings.warn(f"{printable(os.fsdecode(path))}: {message}", CheckpointWarning, stacklevel=3)


def _optimizers_left_out(model: nn.Module, optimizer: Optimizers) -> list[str]:
    """Those with state that the model holds in attributes. They are no part of it, unless its extra state has them."""
    held = [pair for pair in held_by("model", model, set()) if isinstance(pair[1], TorchOptimizer)]
    if not held:
        return []
    view = view_model(model)
    given = [one.optimizer for one in view_optimizers(optimizer, view)]
    return [
        f"{path} ({type(one).__name__})"
        for path, one in held
        if unwrapped(one) not in given and getattr(one, "state", None) and not within(one.state_dict(), view.others)
    ]


def _is_part_of(path: Path, model: Any, choice: Choice) -> bool:
    """Whether the checkpoint has all of the model's names and more, as it has for a pipeline's stage.

    It only glances at the checkpoint, and of a run at the last file, so that no rank is kept from the others.
    """
    last = path
    with contextlib.suppress(Error, IndexError):  # it is no run
        last = os.path.join(path, step_name(_native.commits(os.fsdecode(path))[-1][0]))
    try:
        checkpoint = _native.open(last, False, None, None)[0]
        if isinstance(model, nn.Module):
            view = view_model(model)
            live, stored = list(view.keys), list(choice.module(Stored(checkpoint), view).entries)
        else:
            source = Stored(checkpoint.with_state_dicts() if checkpoint.origin == "tree" else checkpoint)
            live, stored = list(tensors_by_path(model)), list(stored_by_path(source))
    except Error:
        return False
    return 0 < len(match_names(live, stored)) == len(live) < len(stored)


def save(
    path: Path,
    model: Any,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    frozen: bool = True,
    allow_unhealthy: bool = False,
    check_replicas: bool = True,
) -> None:
    """Saves a module with its optimizers (one, a list or a dict of them), or any nested tensors and plain values.

    On return the file is durable; it replaces an older one whole, or not at all. `extra` is what load() returns.
    With frozen=False, parameters that need no gradient are left out, and only their digests are kept.
    An unhealthy state, such as one with NaN, gets a CheckpointWarning, and replaces a healthy file only if allowed.

    With sharded state every rank calls it, and they write the file that one process would. A weight or a moment that
    differs between its replicas fails the save, unless check_replicas=False.
    """
    _check_arguments(path, [model] if model is None else model, optimizer)
    is_module = isinstance(model, nn.Module)

    def make_draft() -> Draft:
        return draft_model(model, optimizer, {"extra": extra}, frozen=frozen) if is_module else draft_tree(model, extra)

    def write(ranks: Ranks) -> str | None:
        shard = shard_of(ranks, ranks.agree(make_draft), path, check_replicas=bool(check_replicas))
        return ranks.native.save(shard, path, bool(allow_unhealthy))

    with ranks_for(SAVE, path, model, optimizer, partial(_is_part_of, path, model, Choice())) as ranks:
        try:
            unhealthy = write(ranks)
        except Error as error:
            if ranks.size == 1 or error.code != "UnfitFileSystem" or not is_whole_here(model, optimizer):
                raise
            unhealthy = write(Ranks())  # each machine's replicas keep a copy on its own disk
    if unhealthy:
        _warn(path, unhealthy)
    if is_module and (left_out := _optimizers_left_out(model, optimizer)):
        _warn(path, f"the state of {printable(', '.join(left_out))} is not in it. Give it as the optimizer.")
    if os.fsdecode(path).endswith(_FOREIGN_SUFFIXES):
        _warn(path, "this is a .ckpt file despite its name. `ckpt convert` writes the format that a name asks for.")


def bind(
    checkpoint: _native.Checkpoint,
    view: ModelView | None,
    optimizer: Optimizers,
    choice: Choice,
    *,
    strict: bool,
    cast: bool = False,
    peers: Peers | None = None,
) -> tuple[Load, ModuleLoad | None]:
    """Plans the load of a module and its optimizers, and changes nothing."""
    source = Stored(checkpoint, peers)
    is_whole = not choice.prefix and not choice.object
    # A folder's optimizer goes by position, which a model under other names would not keep.
    translates = source.origin in ("trainer", "llmc", "gguf") or (source.origin == "hf" and optimizer is None)
    if view and is_whole and translates and (shapes := shapes_to_translate_to(source, view)):
        source = Stored(checkpoint.translated(shapes), peers)
    loading, plan = Load(source, strict=strict), None
    stored = choice.module(source, view) if view else None
    if view and stored:
        plan = loading.bind_model(view, stored, cast=cast)
        loading.mismatches.advise = lambda: choice.advice(source, stored, view, loading.mismatches)
    if optimizers := view_optimizers(optimizer, view):
        if is_whole and not (source.origin == "hf" and source.checkpoint.object_names()):
            loading.bind_optimizers(optimizers)
        else:
            loading.bind_some_optimizers(optimizers, by_key=isinstance(optimizer, Mapping))
    return loading, plan


def _plan_values(
    checkpoint: _native.Checkpoint, target: Any, choice: Choice, peers: Peers, *, strict: bool, device: Device
) -> tuple[Load, Any]:
    if checkpoint.origin == "tree" and choice == Choice():
        checkpoint = checkpoint.with_state_dicts()
    loading = Load(Stored(checkpoint, peers), strict=strict)
    loading.source.unpacker.device = device or "cpu"
    if target is not None:
        bind_dict(loading, target)
        result = loading.source.extra()
    elif choice == Choice():
        loading.mismatches.advise = lambda: ["tree=True gives all that the file holds."]
        result = saved_value(loading)
    else:
        result = state_dict_of(loading, choice.module(loading.source, None))
    loading.mismatches.settle()
    return loading, result


def _plan_module(
    bind_to: Callable[[ModelView | None], tuple[Load, ModuleLoad | None]],
    model: Any,
    undo: contextlib.ExitStack,
    *,
    device: Device,
) -> tuple[Load, Any]:
    """What was on the meta device has memory from here on, unless `undo` is left by an exception."""
    device = device if device is not None or not isinstance(model, nn.Module) else mesh_device(model)
    memory = (
        undo.enter_context(Materialised(model, device)) if device is not None and isinstance(model, nn.Module) else None
    )
    view = None if model is None else view_model(model)
    loading, plan = bind_to(view)
    extra = loading.source.extra()
    loading.mismatches.settle()
    if memory and view and plan:
        memory.refuse_new({one.names[0]: one.tensor for one in view.weights if one.names[0] in plan.base})
        loaded = plan.bound.keys() | (plan.undecided if loading.mismatches.strict else set())
        memory.initialise_all_but({id(weight.tensor) for weight in view.weights if weight.names[0] in loaded})
    return loading, extra


def _check_options(model: Any, optimizer: Optimizers, choice: Choice, *, cast: bool, tree: bool) -> None:
    if not all(isinstance(text, str) for text in (choice.prefix, choice.object, *choice.skip)):
        raise Error("BadUsage", "prefix= and object= are strings, and skip= is a list of them.")
    if tree and (model is not None or optimizer is not None or choice != Choice()):
        raise Error("BadUsage", "tree=True returns all of the file, so it takes no model and no choice of a part.")
    chooses = choice != Choice() and (model is not None or optimizer is not None)
    if (cast or chooses) and not isinstance(model, nn.Module):
        raise Error("BadUsage", "cast=, prefix=, object= and skip= say how to fill a module, and none is given.")


def load(
    path: Path,
    model: Any = None,
    optimizer: Optimizers = None,
    *,
    step: WantedStep = None,
    prefix: str = "",
    object: str = "",
    skip: Iterable[str] = (),
    cast: bool = False,
    device: Device = None,
    tree: bool = False,
    strict: bool = True,
    one_pass: bool = False,
) -> Any:
    """Fills a module and its optimizers through their load_state_dict, and returns the `extra` saved with them.

    A run's folder means its newest usable step, unless `step` is a number or "best".

    `prefix` takes one submodule of the stored model, and `object` a module that was saved beside it. The names that
    match a pattern of `skip` stay as they are. `cast` converts floats to the module's dtypes. `device` is where the
    tensors go that have no memory yet: those on the meta device, and those that are returned.

    A first pass verifies and a second copies, so damage or a mismatch raises ckpt.Error and changes nothing, unless
    only a hook can find the mismatch. With strict=False what fits is loaded, and a PartialLoadWarning lists the rest.
    With one_pass=True each piece is verified as it lands. That is faster, but after damage the tensors hold anything.

    Without a model it returns what ckpt.save was given or, of any other checkpoint, the state dict. With tree=True it
    returns all of the file as torch.load would, but runs none of its code. A dict as the model has its tensors filled
    in place and its other values replaced.

    With sharded state every rank calls it. Each reads what it holds, and none changes a tensor until all agree.
    """
    _check_arguments(path, model, optimizer)
    choice = Choice(prefix or "", object or "", (skip,) if isinstance(skip, str) else tuple(skip or ()))
    _check_options(model, optimizer, choice, cast=cast, tree=tree)
    is_part = partial(_is_part_of, path, model, choice) if model is not None else bool
    with ranks_for(LOAD, path, model, optimizer, is_part) as ranks, contextlib.ExitStack() as undo:
        checkpoint = open_checkpoint(path, verify=not one_pass, step=step, ranks=ranks.native)
        if one_pass:
            ranks.agree(lambda: None if ranks.rank else checkpoint.verify_rest())
        if tree:
            source = Stored(checkpoint.dequantized().as_torch_tree())
            source.unpacker.device = device or "cpu"
            return source.unpacker.unpack(source.metadata["torch"], lenient=True)
        if optimizer is None and (model is None or isinstance(model, MutableMapping)):
            peers = consult(ranks, checkpoint, lambda: tensors_by_path(dict(model or {})))
            plan = partial(_plan_values, checkpoint, model, choice, peers, strict=strict, device=device)
        else:
            peers = consult(ranks, checkpoint, lambda: {} if model is None else view_model(model).named_state_dict())
            planner = partial(
                bind, checkpoint, optimizer=optimizer, choice=choice, strict=strict, cast=cast, peers=peers
            )
            plan = partial(_plan_module, planner, model, undo, device=device)
        loading, result = ranks.agree(plan)
        ranks.agree(loading.apply)
    return result
