"""For PyTorch Lightning: `Trainer(plugins=[ckpt.lightning.CheckpointIO()])`."""

import pathlib
from typing import Any

from lightning.pytorch import plugins

from ckpt._errors import Error
from ckpt._file import Path
from ckpt._io import load, save


class CheckpointIO(plugins.CheckpointIO):
    """Writes Lightning's checkpoints as verified files on a local or mounted disk, and reads them back."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path):
            raise Error("BadUsage", "checkpoints go to a local or mounted folder, and take no storage options.")
        pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
        save(path, checkpoint)

    def load_checkpoint(self, path: Path, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """The tensors come in main memory, from where Lightning moves them. Nothing in a file is ever run."""
        checkpoint = load(path)
        if "pytorch-lightning_version" not in checkpoint:
            why = "this was not saved by ckpt's CheckpointIO. Rewrite it with ckpt.save(path, torch.load(path))."
            raise Error("Unsupported", why, path=str(path))
        return dict(checkpoint)

    def remove_checkpoint(self, path: Path) -> None:
        pathlib.Path(path).unlink(missing_ok=True)
