# The C++ library. Every long call lets go of the GIL, answers Ctrl-C, and raises ckpt.Error.
# A field is a storage's number and a kind: DATA, FIRST_MOMENT or SECOND_MOMENT.

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, TypeAlias

from ckpt._errors import Error
from ckpt._manifest import Manifest

VERSION: str
MAGIC: bytes  # with which a .ckpt file starts
MODEL_KEYS: list[str]  # under which a tree usually has its model's state dict, the likeliest first
MOMENTS: tuple[str, str]  # their keys in an optimizer's state

# A box is a storage's number, a kind of field, an origin and a size. A box with one axis is of the flattened tensor.
_Axes: TypeAlias = Sequence[int]
# One of: an address and a size; a function (start, view) that fills the view with the box's bytes from there on, and
# 0; a function (start, size) that returns them in a tensor in main memory, and the size to ask it for.
_Provider: TypeAlias = tuple[int | Callable[..., Any], int]

class Memory:
    def __init__(
        self, manifest: Manifest, boxes: Sequence[tuple[int, int, _Axes, _Axes, int, _Provider]], owners: object, /
    ) -> None:
        """Each box comes with TRUSTED, COMPARED or FIRST for its replicas. `owners` keeps the addresses valid."""

class Shard: ...

class Checkpoint:
    @property
    def path(self) -> str: ...
    @property
    def format(self) -> str: ...
    @property
    def pairing(self) -> str:
        """How its optimizer state got its names: "none", "named", "inferred" or "unpaired"."""
    @property
    def origin(self) -> str:
        """Whose metadata it has, by the names of specs/metadata.md."""
    def with_state_dicts(self) -> Checkpoint:
        """The same, with each optimizer of its tree as a state dict of plain tensors."""
    def as_torch_tree(self) -> Checkpoint:
        """The same for any checkpoint, whose tree under "torch" is then what a conversion to torch.save would hold."""
    def translated(self, shapes: dict[str, list[int]], /) -> Checkpoint:
        """With a model that the trainer knows under the usual names and shapes most like these, and dequantised."""
    def dequantized(self) -> Checkpoint: ...
    def decoded_shape(self, storage: int, /) -> list[int]:
        """Of the values that a quantised storage stands for. It raises if they cannot be decoded."""
    def object_names(self) -> list[str]:
        """Of the modules that were saved beside the model."""
    def module(self, name: str, /) -> tuple[str, Any, str]:
        """Such a module or a submodule: a state dict's path and tree, and the prefix of the keys that are meant."""
    def optimizer_pairings(self) -> list[str]:
        """As `pairing`, for each optimizer of the manifest."""
    def manifest(self) -> Manifest: ...
    def model_storages(self) -> list[int]:
        """The numbers of the model's weights and buffers or, in a tree, of every module's."""
    def check_paired(self) -> None:
        """Raises unless its optimizer state is bound to its weights."""
    def verify_rest(self) -> None:
        """Raises at any damage outside the fields, which each read verifies."""
    def read(self, targets: Sequence[tuple[int, int, _Axes, _Axes, int, int, int]], /) -> None:
        """After each box come the first of its elements that is wanted, an address and a size. On all threads."""
    def verify(self, boxes: Sequence[tuple[int, int, _Axes, _Axes]], /) -> None:
        """Raises what read() would."""
    @property
    def identity(self) -> str:
        """Equal on ranks that have opened the same checkpoint."""
    def omitted_names(self) -> list[str]: ...
    def digest(self, storage: int, /) -> str:
        """What stands for the storage if it is omitted."""

def open(
    path: str | PathLike[str], verify: bool, step: int | str | None, ranks: Ranks | None, /
) -> tuple[Checkpoint, list[str]]:
    """With a message for each newer step of a run folder that was passed over. `verify` raises at any damage."""

def from_memory(memory: Memory, /) -> Checkpoint: ...
def adopt_tree(scalars: Memory, /) -> tuple[Manifest, list[tuple[int, int, int]]]:
    """For a tree of plain tensors, of which it reads only scalars: finds its model and optimizers as in a torch.save
    file. Each field of the new manifest comes with the number of the storage that has its values."""

def has_weights_shape(slot: str, /) -> bool:
    """Whether torch.optim's state of this name has the shape of its weight."""

def validate(path: str | PathLike[str], /) -> list[str]:
    """A line of JSON for each checkpoint."""

def inventory(folder: str | PathLike[str], /) -> str:
    """What `ckpt list --json` prints of a run."""

def commits(folder: str, /) -> list[tuple[int, str]]:
    """The steps that are marked healthy, each with its root digest. A folder that is absent has none."""

def is_url(path: str | PathLike[str], /) -> bool: ...
def has_finished(folder: str, /) -> bool: ...

class Hold:
    def release(self) -> None: ...

def hold(folder: str, step: int, /) -> Hold:
    """Keeps the step from being pruned, and verifies it. It raises NotFound if it is too late."""

class SignalCount:
    """From any thread: while it lives, the signals are counted and handed on to their handlers, if any."""

    def __init__(self, numbers: list[int], /) -> None: ...
    def any(self) -> bool: ...

def can_count(signal: int, /) -> bool: ...
def heed_only_from(signal: int, process: int, /) -> None:
    """The signal ends this process with success if it comes from that one, and else does nothing."""

_Messages: TypeAlias = list[tuple[int, bytearray]]

class Ranks:
    """Every call is collective. Once `carry` has failed, all of them raise."""

    def __init__(self, rank: int, size: int, carry: Callable[[_Messages, _Messages, int], str], /) -> None:
        """`carry` sends the first bytes to their ranks and fills the second from theirs, on channel 0, or on 1 for a
        save in the background. It returns why it has failed, or nothing."""
    def all_reduce(self, mine: bytes, combine: Callable[[bytes, bytes], bytes], /) -> bytes: ...
    def shard(self, memory: Memory, destination: str | PathLike[str], /) -> Shard:
        """Plans a save. All ranks have the same manifest."""
    def save(self, shard: Shard, path: str | PathLike[str], allow_unhealthy: bool, /) -> str | None:
        """Returns why the state is unhealthy, if it is."""
    def digests(self, memory: Memory, /) -> list[str]:
        """As Checkpoint.digest() for each field."""
    def agree(self, error: Error | None, /) -> None:
        """Raises the error of the lowest rank that has one."""

class Policy: ...

def policy(
    keep: int, keep_every: int, keep_best: int, best: str, maximize: bool, interval: str, spare_bytes: int | None, /
) -> Policy: ...

class Folder:
    """Opening, survey(), resume(), start(), has_ended() and due() are collective. Only rank 0 logs."""

    def __init__(
        self, ranks: Ranks, path: str | PathLike[str], policy: Policy, mirror: str | PathLike[str] | None, /
    ) -> None: ...
    def survey(self, step: int | str | None, /) -> Checkpoint | None:
        """That step or the newest usable one, verified in full. It changes nothing."""
    def resume(self) -> None:
        """Takes the folder back to what survey() found."""
    def start(self, shard: Shard, stalled: float, /) -> bool:
        """Starts a commit, unless the last one has yet to be collected."""
    def released(self, milliseconds: int, /) -> bool:
        """Waits up to this long until the commit's memory may change."""
    def cancel(self) -> None:
        """Gives up a commit that has not been released, and returns once its memory may change."""
    def collect(self, milliseconds: int, /) -> bool:
        """Waits up to this long until no commit is under way, and raises the failure of the last."""
    def has_ended(self) -> bool:
        """Whether no rank has a commit under way."""
    def log(self, line: str, /) -> None: ...
    def due(self, step: int, insists: bool, /) -> bool: ...
    def settle(self) -> bool:
        """Makes the log durable and prunes by its scores, unless a commit has yet to be collected."""
    def await_mirror(self) -> None:
        """Until it has all steps, has failed once more, or a signal's handler raises."""
    def end(self, stopped: bool, failure: str, /) -> None:
        """Records how the run has ended."""
    def events(self) -> list[tuple[str, bool]]:
        """Those since the last call, as JSON, each with whether it is a warning."""
    def close(self) -> None: ...
