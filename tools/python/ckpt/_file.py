"""Reading any checkpoint into NumPy, and judging one."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt import _native
from ckpt._arguments import WantedStep, wanted_step
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._manifest import DATA, FIRST_MOMENT, SECOND_MOMENT, Storage

Path = str | os.PathLike[str]

NUMPY_DTYPES = {f"{kind}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
NUMPY_DTYPES |= {f"f{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)}
NUMPY_DTYPES |= {"bool": np.dtype("?"), "c64": np.dtype("<c8"), "c128": np.dtype("<c16")}


def absolute(path: Path) -> str:
    """A URL stays as it is."""
    return os.fsdecode(path if _native.is_url(path) else os.path.abspath(path))


def check_local(path: Path, what: str) -> None:
    """A framework would take s3://bucket for a local folder named "s3:"."""
    if _native.is_url(path):
        why = f"{what} must be a local or mounted folder. `ckpt copy` copies from there to a bucket."
        raise Error("Unsupported", why, path=os.fsdecode(path))


def open_checkpoint(
    path: Path, *, verify: bool = False, step: WantedStep = None, ranks: _native.Ranks | None = None
) -> _native.Checkpoint:
    checkpoint, skipped = _native.open(path, verify, wanted_step(step), ranks)
    for message in skipped:
        warnings.warn(message, CheckpointWarning, stacklevel=3)
    return checkpoint


class File(Mapping[str, NDArray[Any]]):
    """A checkpoint's tensors by name or alias. Each is read, and verified, when it is asked for."""

    def __init__(self, path: Path, step: WantedStep = None) -> None:
        self._checkpoint: _native.Checkpoint | None = open_checkpoint(path, step=step)
        manifest = self._checkpoint.manifest()
        self._storages = manifest.storages
        self._index = manifest.index()
        # The configs of a saved model are not among its tensors, although they can be read by name.
        from_python = (
            self._checkpoint.origin == "other"
            and isinstance(manifest.metadata, dict)
            and "hf_folders" in manifest.metadata
        )
        self._names = [name for name, i in self._index.items() if not (from_python and self._storages[i].attachment)]
        self._decoded: _native.Checkpoint | None = None
        self.path: str = self._checkpoint.path
        self.format: str = self._checkpoint.format
        self.pairing: str = self._checkpoint.pairing
        pairings = zip(manifest.optimizers, self._checkpoint.optimizer_pairings(), strict=True)
        guessed = [group for one, pairing in pairings if pairing == "inferred" for group in one.groups]
        self._inferred = {self._index.get(member.name) for group in guessed for member in group.members}
        self.step: int | None = manifest.step
        self.metadata: Any = manifest.metadata
        self.groups: list[dict[Any, Any]] = [group.options for one in manifest.optimizers for group in one.groups]

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._checkpoint = self._decoded = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __getitem__(self, name: str) -> NDArray[Any]:
        """NumPy has no bf16, which comes as float32, exactly; nor the smaller floats, which come as their bytes."""
        dtype = self.info(name).dtype
        if dtype == "bf16":
            wide = self._read(name, DATA, np.dtype("<u2")).astype(np.uint32)
            wide <<= 16
            return wide.view(np.float32)
        return self._read(name, DATA, np.dtype("<2f2") if dtype == "c32" else NUMPY_DTYPES.get(dtype, np.dtype("u1")))

    def dequantize(self, name: str) -> NDArray[Any]:
        """The values of a GGUF file's quantised tensor, as float32. Any other tensor comes as file[name] gives it."""
        if not self.info(name).block_type or self._checkpoint is None:
            return self[name]
        array = np.empty(self._checkpoint.decoded_shape(self._index[name]), "<f4")
        self._decoded = self._decoded or self._checkpoint.dequantized()
        self._decoded.read([(self._index[name], DATA, (0,), (array.size,), 0, array.ctypes.data, array.nbytes)])
        return array

    def info(self, name: str) -> Storage:
        """Its `role`, `dtype`, `shape`, `aliases` and `step`, without reading it."""
        return self._storages[self._index[name]]

    def moments(self, name: str) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """AdamW's first and second moment. It warns if it is only inferred that they are this weight's."""
        if self._checkpoint is not None and self.info(name).role != "trainable":
            self._checkpoint.check_paired()
        if self._index[name] in self._inferred:
            why = "PyTorch stored the moments by position, and their names are only inferred from their shapes."
            way_out = "`ckpt convert --param-names FILE` makes them certain."
            warnings.warn(f"{printable(self.path)}: {why} {way_out}", CheckpointWarning, stacklevel=2)
        return self._read(name, FIRST_MOMENT, np.dtype("<f4")), self._read(name, SECOND_MOMENT, np.dtype("<f4"))

    def _read(self, name: str, kind: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        if self._checkpoint is None:
            raise Error("BadUsage", f"the file is closed, so {printable(name)} cannot be read.", path=self.path)
        shape = self.info(name).shape
        array = np.empty(shape, dtype)
        self._checkpoint.read([(self._index[name], kind, [0] * len(shape), shape, 0, array.ctypes.data, array.nbytes)])
        return array


def open(path: Path, *, step: WantedStep = None) -> File:
    """Opens a checkpoint in any format that the command reads. Of a run it is `step`, or the newest usable one."""
    return File(path, step)


def validate(path: Path) -> dict[str, Any]:
    """The report of `ckpt validate --json`: look at "ok", "integrity" and "problems". Damage raises nothing.

    A folder with several steps gets a report that sums them up, with each one's own under "steps". Its "step" is the
    newest that is ok, which is the one that a resume takes.
    """
    reports: list[dict[str, Any]] = [json.loads(line) for line in _native.validate(path)]
    if len(reports) == 1 and reports[0]["path"] == os.fspath(path):
        return reports[0]
    return reports[-1] | {
        "path": os.fspath(path),
        "step": next((report["step"] for report in reversed(reports) if report["ok"]), None),
        "ok": all(report["ok"] for report in reports),
        "integrity": min((report["integrity"] for report in reports), key=["damaged", "unchecked", "verified"].index),
        "problems": [problem for report in reports for problem in report["problems"]],
        "warnings": [warning for report in reports for warning in report["warnings"]],
        "steps": reports,
    }


def sync_folder(path: Path) -> None:
    """Makes the names in it durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
