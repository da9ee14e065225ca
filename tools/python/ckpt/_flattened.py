"""An optimizer's state dict as torch.distributed.checkpoint has it with flatten_optimizer_state_dict=True.

Its keys are "state.NAME.KEY" and "param_groups.NAME.OPTION", so that a pipeline's stages do not overwrite each other.
"""

from typing import Any

from ckpt._tree import entries_of


def is_flattened_optimizer(tree: Any) -> bool:
    starts = {key.partition(".")[0] if isinstance(key, str) and key.count(".") > 1 else "" for key in entries_of(tree)}
    return "param_groups" in starts and starts <= {"state", "param_groups"}


def unflattened(tree: Any) -> dict[str, Any]:
    """With names for positions, and one group for each set of options."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in entries_of(tree).items():
        start, _, rest = key.partition(".")
        name, _, last = rest.rpartition(".")
        parts[start].setdefault(name, {})[last] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, options in parts["param_groups"].items():
        options.pop("param_names", None)
        groups.setdefault(repr(sorted(options.items())), options | {"params": []})["params"].append(name)
    return {"state": parts["state"], "param_groups": list(groups.values())}
