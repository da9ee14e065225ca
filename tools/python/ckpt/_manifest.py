"""A manifest as the native module takes and gives it. specs/format.md says what each field means.

A value in a tree is None, a bool, an int, a float, a str, bytes, a Ref, a Tagged, or a list, tuple or dict of values.
"""

from dataclasses import dataclass, field
from typing import Any

DATA, FIRST_MOMENT, SECOND_MOMENT = range(3)
# In a rank's entry of the metadata's "ranks". No keyword can be named so.
OWN_TENSORS, OWN_MODULE_STATE = "own tensors", "own module state"


@dataclass(frozen=True)
class Ref:
    name: str


@dataclass
class Tagged:
    tag: str
    items: list[Any]


@dataclass
class Slot:
    owner: str
    name: str
    optimizer: int


@dataclass
class Storage:
    name: str
    role: str
    dtype: str
    shape: list[int]
    aliases: list[str] = field(default_factory=list)
    init: str = ""
    step: int | None = None
    slot: Slot | None = None
    attachment: bool = False
    maybe_buffer: bool = False
    moment_dtype: str | None = None
    stride_order: list[int] = field(default_factory=list)
    requires_grad: bool | None = None
    block_type: str = ""


@dataclass
class Omitted:
    name: str
    dtype: str
    shape: list[int]
    aliases: list[str]
    digest: str


@dataclass
class Member:
    name: str
    state: dict[Any, Any] = field(default_factory=dict)


@dataclass
class Group:
    options: dict[Any, Any]
    members: list[Member]


@dataclass
class Optimizer:
    name: str
    class_name: str
    groups: list[Group]


@dataclass
class Manifest:
    step: int | None = None
    storages: list[Storage] = field(default_factory=list)
    omitted: list[Omitted] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    metadata: Any = None

    def index(self) -> dict[str, int]:
        """Each name and alias, with the number of its storage."""
        return {name: i for i, storage in enumerate(self.storages) for name in (storage.name, *storage.aliases)}
