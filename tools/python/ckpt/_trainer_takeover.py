"""The checkpoints of the usual Trainer, from which a run may go on."""

import json
import pathlib
import warnings
from typing import Any

from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import validate
from ckpt._steps import numbered

STATE_FILE = "trainer_state.json"


def state_in(folder: str) -> dict[str, Any]:
    return dict(json.loads(pathlib.Path(folder, STATE_FILE).read_bytes()))


def damage_in(folder: pathlib.Path) -> str:
    """What can be seen of it. Only the files of torch.save have checksums."""
    if (folder / "checkpoint-is-incomplete.txt").exists() or not (folder / STATE_FILE).is_file():
        return "its save has not ended."
    parts = [path for path in folder.iterdir() if path.is_dir() and (path / ".metadata").exists()]
    try:
        state_in(str(folder))
        problems = [problem for path in parts or [folder] for problem in validate(path)["problems"]]
    except Error as error:
        return error.message
    except ValueError:
        return f"its {STATE_FILE} is cut short or damaged."
    return str(problems[0]["message"]) if problems else ""


def _lacks(folder: pathlib.Path) -> str:
    missing = [pattern for pattern in ("optimizer*", "scheduler.pt", "rng_state*.pth") if not any(folder.glob(pattern))]
    return f"it has no {missing[0].replace('*', '')}, so the training would be another." if missing else ""


def newest_whole(output_dir: pathlib.Path) -> str | None:
    """The Trainer writes its state last, so a folder without one is a save that was cut short, or a callback's."""
    folders = [path for _, path in numbered(output_dir, "checkpoint-")]
    reasons = []
    for folder in reversed(folders):
        if not (why := damage_in(folder) or _lacks(folder)):
            break
        reasons.append(printable(f"Skipped {folder.name}: {why}"))
    if len(reasons) == len(folders) and any((folder / STATE_FILE).exists() for folder in folders):
        way_out = "Name one as resume_from_checkpoint to take what it has, or use another output_dir."
        why = f"none of the usual Trainer's checkpoints here is whole. {reasons[0]} {way_out}"
        raise Error("NoUsableStep", why, path=str(output_dir))
    for reason in reasons:
        warnings.warn(reason, CheckpointWarning, stacklevel=2)
    return str(folders[-1 - len(reasons)]) if len(reasons) < len(folders) else None
