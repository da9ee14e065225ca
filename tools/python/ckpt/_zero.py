"""ZeroRedundancyOptimizer, as the optimizer that it stands for. A rank has the state of some parameters, whole."""

from typing import Any

from ckpt._boxes import not_boxes
from ckpt._model import class_names


def is_zero(optimizer: Any) -> bool:
    return "ZeroRedundancyOptimizer" in class_names(optimizer)


def check_zero(name: str, optimizer: Any) -> None:
    if any(kind.startswith("DeepSpeedZero") for kind in class_names(optimizer)):
        raise not_boxes(name, "an optimizer of DeepSpeed with flattened state", "Gather its state first.")
    if is_zero(optimizer) and optimizer._overlap_with_ddp:
        raise not_boxes(name, "a ZeRO optimizer with overlap_with_ddp=True", "Make it without that option.")


def _in_plain_order(group: dict[str, Any], zero: Any) -> dict[str, Any]:
    """A group has its own options, the defaults, and a scheduler's. ZeRO puts the defaults that it was given first."""
    keys = [key for key in group if key != "params"]
    defaults = [*dict.fromkeys([*zero.defaults, *zero.optim.defaults])]
    for count in range(len(keys) + 1):
        own = keys[:count]
        rest = [key for key in defaults if key not in own]
        if keys[count : count + len(rest)] == rest and all(
            group[key] == zero.defaults[key] for key in rest if key in zero.defaults and key != "lr"
        ):
            return {key: group[key] for key in (*own, *zero.optim.defaults, *keys)}
    return {key: group[key] for key in keys}


def state_dict_of_zero(zero: Any) -> dict[str, Any]:
    """What the plain optimizer's would be, with the state of this rank's parameters alone. It sends nothing."""
    state: dict[int, Any] = {}
    groups, position = [], 0
    for group in zero.param_groups:
        positions = list(range(position, position + len(group["params"])))
        held = zip(positions, map(zero.optim.state.get, group["params"]), strict=True)
        state |= {number: one for number, one in held if one}
        groups.append(_in_plain_order(group, zero) | {"params": positions})
        position += len(positions)
    return {"state": state, "param_groups": groups}
