"""For PyTorch Lightning: `Trainer(plugins=[ckpt.lightning.CheckpointIO()])`."""

import pathlib
import warnings
from typing import Any

from lightning.pytorch import plugins

from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import Path, validate
from ckpt._io import load
from ckpt._ranks import Ranks
from ckpt._saving import draft_tree
from ckpt._sharing import shard_of
from ckpt._tree import State


class CheckpointIO(plugins.CheckpointIO):
    """Writes Lightning's checkpoints as verified files on a local or mounted disk, and reads them back."""

    _last_was_unhealthy = False

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path):
            raise Error("BadUsage", "checkpoints go to a local or mounted folder, and take no storage options.")
        pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
        tree = {key: value if key == "hyper_parameters" else State(value) for key, value in checkpoint.items()}
        alone = Ranks()
        unhealthy = alone.native.save(shard_of(alone, draft_tree(tree)), path, False)
        self._last_was_unhealthy = bool(unhealthy)
        if unhealthy:
            warnings.warn(f"{printable(str(path))}: {unhealthy}", CheckpointWarning, stacklevel=2)

    def load_checkpoint(self, path: Path, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """The tensors come in main memory, from where Lightning moves them. Nothing in a file is ever run."""
        checkpoint = load(path)
        if "pytorch-lightning_version" not in checkpoint:
            why = "this was not saved by ckpt's CheckpointIO. Rewrite it with ckpt.save(path, torch.load(path))."
            raise Error("Unsupported", why, path=str(path))
        return dict(checkpoint)

    def remove_checkpoint(self, path: Path) -> None:
        """Lightning drops a file once it has saved a newer one, but an unhealthy file takes no healthy one's place."""
        if self._last_was_unhealthy and validate(path)["ok"]:
            return
        pathlib.Path(path).unlink(missing_ok=True)
