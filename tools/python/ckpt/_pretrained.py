"""What save_pretrained would write of a transformers or PEFT model, as the record of specs/metadata.md.

It needs neither library until it meets one of their models.
"""

import contextlib
import importlib
import json
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckpt._boxes import is_distributed, memory_of
from ckpt._errors import CheckpointWarning, printable
from ckpt._model import ModelView, class_names, class_of, view_model
from ckpt._tensors import identity

ADAPTER_CONFIG = "adapter_config.json"

# Where a published tensor comes from: a key; that, its shape, and a part's offset, shape and strides; or values.
Origin = str | list[Any] | Tensor
_cuts: weakref.WeakKeyDictionary[nn.Module, tuple[Any, dict[str, Origin]]] = weakref.WeakKeyDictionary()


@dataclass
class Folder:
    files: dict[str, str] = field(default_factory=dict)  # the text of each config
    weights: dict[str, dict[str, Any]] = field(default_factory=dict)  # the record of each file of weights
    adapted: set[str] = field(default_factory=set)  # what the adapters have, whether they are in training or not
    trained: list[str] = field(default_factory=list)  # what no adapter has, although it is trained


def has_adapters(module: nn.Module) -> bool:
    return "PeftModel" in class_names(module) or bool(vars(module).get("peft_config"))


def pretrained_modules(view: ModelView) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are such models, by name."""
    outer: str | None = None
    for path, module in view.modules.items():
        if outer is not None and (not outer or path.startswith(f"{outer}.")):
            continue
        if has_adapters(module) or "PreTrainedModel" in class_names(module):
            outer = path
            yield view.name_of(path), module


def _json(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"


class _WithoutCopies(TorchFunctionMode):
    """Keeps a part of a tensor a view of it, so that its place can be read off."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone, torch.clone) else func(*args, **kwargs or {})


def _trace_conversion(model: nn.Module, shapes: dict[str, torch.Size]) -> dict[str, Origin]:
    revert = importlib.import_module("transformers.core_model_loading").revert_weight_conversion
    with torch.inference_mode(False):
        inputs = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        keys = {id(tensor): key for key, tensor in inputs.items()}
        with _WithoutCopies():
            outputs = revert(model, dict(inputs))
    origins: dict[str, Origin] = {}
    for name, part in outputs.items():
        key = keys[id(part if part._base is None else part._base)]
        whole = part.shape == shapes[key] and part.is_contiguous()
        origins[name] = (
            key if whole else [key, list(shapes[key]), part.storage_offset(), list(part.shape), list(part.stride())]
        )
    return {name: origin for name, origin in origins.items() if origin != name}


def published_origins(model: nn.Module, shapes: dict[str, torch.Size]) -> dict[str, Origin]:
    """The tensors that are published otherwise than the model has them, as transformers 5 does with experts.

    None if they are more than parts of its own. from_pretrained takes a model's own names too.
    """
    if model not in _cuts or _cuts[model][0] != shapes:
        try:
            _cuts[model] = shapes, _trace_conversion(model, shapes)
        except Exception:  # also that of a transformers without conversions
            _cuts[model] = shapes, {}
    return _cuts[model][1]


def _model_folder(model: Any, view: ModelView) -> Folder:
    settings = json.loads(model.config.to_json_string()) | {"architectures": [class_of(model).__name__]}
    settings["torch_dtype" if "torch_dtype" in settings else "dtype"] = str(model.dtype).removeprefix("torch.")
    folder = Folder({"config.json": _json(settings)})
    if model.can_generate() and model.generation_config is not None:
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)
        folder.files["generation_config.json"] = _json(generation)
    weights = {name: weight for weight in view.weights for name in weight.names}
    declared = getattr(model, "all_tied_weights_keys", {}).items()
    ties = {alias: owner for alias, owner in declared if alias in weights and weights[alias] is weights.get(owner)}
    origins = published_origins(model, {name: one.tensor.shape for name, one in weights.items() if name not in ties})
    folder.weights["model.safetensors"] = {"tensors": origins, "ties": ties, "others": True}
    return folder


def adapter_folders(model: Any) -> dict[str, str]:
    """By each adapter's name, what its files start with. The default one, or else the first, is at the top."""
    top = "default" if "default" in model.peft_config else next(iter(model.peft_config))
    return {name: "" if name == top else f"{name}/" for name in model.peft_config}


def _adapter_settings(model: Any, name: str) -> dict[str, Any]:
    config = model.peft_config[name]
    base = model.get_base_model() if "PeftModel" in class_names(model) else model
    settings: dict[str, Any] = config.to_dict() | {"inference_mode": True}
    settings["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    if config.task_type is None:
        settings["auto_mapping"] = {
            "base_model_class": class_of(base).__name__,
            "parent_library": class_of(base).__module__,
        }
    return settings


def _has_new_tokens(model: Any, name: str) -> bool:
    """Whether the vocabulary is no longer the base's. PEFT would ask the hub, and a save must not wait for that."""
    config, base = getattr(model, "config", None), model.peft_config[name].base_model_name_or_path
    if not base or not hasattr(config, "from_pretrained") or getattr(config, "vocab_size", None) is None:
        return False
    try:
        original, _ = type(config).get_config_dict(base, local_files_only=True)  # type: ignore[union-attr]
    except (OSError, ValueError):
        return False
    return bool(original.get("vocab_size", config.vocab_size) != config.vocab_size)  # type: ignore[union-attr]


def _adapts_embeddings(model: Any, name: str) -> bool:
    """PEFT then saves the tables themselves too, since their rows are often set by hand."""
    config = model.peft_config[name]
    if getattr(config, "trainable_token_indices", None) is not None or config.peft_type == "TRAINABLE_TOKENS":
        return False
    tables = [one for path, one in model.named_modules() if path.rpartition(".")[2] in ("embed_tokens", "lm_head")]
    return any(hasattr(one, "base_layer") and name in one._all_available_adapter_names() for one in tables)


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """A prompt is computed, and its dropout would draw from the generators."""
    modes = [(one, one.training) for one in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for one, training in modes:
            one.training = training


def adapter_origins(model: Any, view: ModelView, name: str) -> dict[str, Origin]:
    gather = importlib.import_module("peft").get_peft_model_state_dict
    # PEFT would gather each DTensor, by a collective. Only the names are wanted of it.
    sharded = {key: one for key, one in view.state_dict.items() if is_distributed(one)}
    blanks = {key: torch.empty(one.shape, dtype=one.dtype, device="meta") for key, one in sharded.items()}
    with _evaluating(getattr(model, "prompt_encoder", nn.Module())), torch.no_grad():
        with_tables = _adapts_embeddings(model, name) or _has_new_tokens(model, name)
        tensors = gather(model, dict(view.state_dict) | blanks, name, save_embedding_layers=with_tables)
    originals = {memory_of(blank): sharded[key] for key, blank in blanks.items()}
    tensors = {key: originals.get(memory_of(one), one) if sharded else one for key, one in tensors.items()}
    prefix = "" if "PeftModel" in class_names(model) else "base_model.model."
    weights = {key: view.by_identity.get(identity(tensor)) for key, tensor in tensors.items()}
    return {prefix + view.name_of(key): one.names[0] if one else tensors[key] for key, one in sorted(weights.items())}


def _adapter_folder(model: Any, view: ModelView) -> Folder:
    folder = Folder()
    for name, start in adapter_folders(model).items():
        origins = adapter_origins(model, view, name)
        if any(isinstance(origin, Tensor) and origin.is_meta for origin in origins.values()):
            raise ValueError("PEFT would compute an adapter from sharded weights")
        folder.files[start + ADAPTER_CONFIG] = _json(_adapter_settings(model, name))
        folder.weights[f"{start}adapter_model.safetensors"] = {"tensors": origins}
        folder.adapted |= {origin for origin in origins.values() if isinstance(origin, str)}
    trained = (weight.names[0] for weight in view.weights if weight.tensor.requires_grad)
    folder.trained = [one for one in trained if one not in folder.adapted and not one.startswith("prompt_encoder.")]
    return folder


def folders_of(view: ModelView) -> Iterator[tuple[str, Folder]]:
    """One for each such model among the modules, by name. A save goes on without one that cannot be described."""
    for name, module in pretrained_modules(view):
        own = view if module is view.model else view_model(module)
        try:
            folder = (_adapter_folder if has_adapters(module) else _model_folder)(module, own)
        except Exception as error:
            why = f"the config of {name or 'the model'} is not saved, since {type(error).__name__}: {error}"
            warnings.warn(printable(why), CheckpointWarning, stacklevel=2)
        else:
            yield name, folder
