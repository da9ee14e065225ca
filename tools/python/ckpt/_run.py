"""A run folder for any training loop."""

import contextlib
import datetime
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from ckpt import _native
from ckpt._accelerator import unpack
from ckpt._arguments import WantedStep, count, policy_of, wanted_step
from ckpt._continuing import extra_of, plan_start
from ckpt._errors import Error, printable
from ckpt._file import Path, absolute, open_checkpoint
from ckpt._meeting import ranks_for_a_run
from ckpt._monitoring import OnEvent, log_line, tell
from ckpt._optimizer import Optimizers
from ckpt._resuming import Resume, check_storable, draft_step, is_a_step, peers_of, plan_resume
from ckpt._sharing import shard_of
from ckpt._stopping import Signals, StopListener, signal_numbers
from ckpt._stored import Stored
from ckpt._tensors import Draft

_TICK_MS = 20  # how long a wait keeps signals' handlers and other threads from the run


class Run:
    """Steps that survive a kill or a power cut at any instant. It holds the folder's lock until it is closed.

    Any thread may use it, and so may a signal's handler; a forked child may not. Under torchrun every rank makes a Run
    and the same calls on it, due() and `stop_requested` included, except that any rank may call log() or not.

    `keep` is how many of the newest healthy steps stay, 0 or None for all. Beside them stay the multiples of
    `keep_every`, and the `keep_best` steps for which log() has had the lowest number `best`, or with best_mode="max"
    the highest. due() goes by `save_every`, a number of steps or a time such as "10m", and by the signals `stop_on`.
    `on_event` is given each line of events.jsonl as a dict, within the run's own calls. `buffer_bytes` bounds the
    memory for a save in the background; by default it is two thirds of the state, or all of a rank's share of it, or of
    what goes to a bucket. With several ranks, a weight or a moment that differs between its replicas fails the save,
    unless check_replicas=False.

    While the folder has no step, resume() goes on from the checkpoint `continue_from`, such as a file of torch.save.
    `continue_at` is that file's step or the key that has it, such as "epoch"; by default it is the count of updates.

    The folder may be s3://BUCKET/PREFIX. A `mirror`, which is another folder or such a prefix, gets each step in the
    background, and a resume takes the newest usable step of either. Closing the run waits for it.
    """

    def __init__(
        self,
        folder: Path,
        keep: int | None = 0,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best: str | None = None,
        best_mode: str = "min",
        save_every: int | str | datetime.timedelta | None = None,
        stop_on: Signals = signal.SIGTERM,
        on_event: OnEvent | None = None,
        buffer_bytes: int | None = None,
        check_replicas: bool = True,
        continue_from: Path | None = None,
        continue_at: int | str | None = None,
        mirror: Path | None = None,
    ) -> None:
        policy = policy_of(keep, keep_every, keep_best, best, best_mode, save_every, buffer_bytes)
        signals = signal_numbers(() if stop_on is None else stop_on)
        if on_event is not None and not callable(on_event):
            raise Error("BadUsage", f"on_event= is a function, unlike {printable(repr(on_event))}.")
        self._on_event = on_event
        if continue_at is not None and continue_from is None:
            raise Error("BadUsage", "continue_at= is the step of continue_from=, which is not given.")
        self._start = None if continue_from is None else absolute(continue_from)
        self._start_step = continue_at if isinstance(continue_at, str | None) else count("continue_at", continue_at)
        self.extra: Any = None  # of the step that was resumed
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._calls: list[str] = []  # under way on the thread that has the lock; a signal's handler adds to them
        self._saver: int | None = None  # the thread that started the last save
        self._chosen: dict[WantedStep, _native.Checkpoint | None] = {}  # by the last survey, for as long as that holds
        self._resumed = False
        self._closed = False  # to new calls
        self._shut = False  # and the folder is let go of
        self._ranks = self._join_ranks()
        self._destination = folder
        self._check_replicas = bool(check_replicas)
        self._saving = False  # whether a save of several ranks has yet to be collected
        try:
            self._folder = _native.Folder(self._ranks.native, folder, policy, mirror)
        except BaseException:
            self._ranks.close()
            raise
        self._stop = StopListener(signals)
        # Unlike atexit, this also runs when a worker of multiprocessing ends, and never in a fork of this process.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    _join_ranks = staticmethod(ranks_for_a_run)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        try:
            if kind is None and self._ranks.size > 1 and not self._closed and os.getpid() == self._process:
                self.wait()
        finally:
            self._close(error)

    def close(self) -> None:
        """Waits for this rank's save and log, raises their failure, and lets go of the lock and of the signals."""
        self._close(sys.exc_info()[1])

    def _close(self, error: BaseException | None) -> None:
        if os.getpid() != self._process:
            return
        self._closed = True  # first, so that a thread which keeps calling gives way
        with self._lock:
            if self._shut:
                return
            try:
                if "resume" not in self._calls:
                    try:
                        self._flush()
                    finally:
                        if not self._shut:
                            self._folder.await_mirror()
            finally:
                self._shut = True
                self._at_exit.cancel()
                stopped = self._stop.requested
                self._folder.end(stopped, "" if stopped and isinstance(error, SystemExit) else _failure_text(error))
                self._folder.close()
                self._stop.close()
                self._ranks.close()
                self._tell()

    def _close_at_exit(self) -> None:
        """Python would print the failure of the last save, and then report success."""
        try:
            self._close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        except Error as error:
            print(error, file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(3)

    def _check_open(self) -> None:
        if os.getpid() != self._process:
            why = f"the run belongs to process {self._process}, of which this one is a fork. Open a run here."
            raise Error("BadUsage", why)
        if self._closed:
            raise Error("BadUsage", "the run is closed.")

    @contextlib.contextmanager
    def _call(self, name: str) -> Iterator[None]:
        self._check_open()
        with self._lock:
            self._check_open()
            if "resume" in self._calls:
                raise Error("BadUsage", f"{name} was called in the middle of a resume, which has yet to finish.")
            if self._calls and self._ranks.size > 1:
                why = f"{name} was called in the middle of {self._calls[-1]}, and the other ranks would not follow."
                raise Error("BadUsage", why + " In a signal's handler, set a flag for the loop to see.")
            outer = self._calls
            try:
                self._calls = [*outer, name]
                with self._ranks.in_step():
                    yield
            finally:
                self._calls = outer

    @property
    def stop_requested(self) -> bool:
        """Whether any rank has had a signal of `stop_on` since the run was opened. Then save, and leave the loop."""
        if self._ranks.size == 1 or self._closed:
            return self._stop.requested
        with self._call("stop_requested"):
            return self._ranks.meet("run.stop_requested", self._stop.requested)

    def due(self, step: int) -> bool:
        """Whether to save this step: by `save_every` or `keep_every`, or on a request to stop. All ranks agree.

        Unless `save_every` is a number of steps, a step whose logged score is among the best is due too.
        """
        step = count("a step", step)
        with self._call("due"):
            self._ranks.meet("run.due")
            if self._saving and self._folder.has_ended():
                self._collect_together()
            self._keep_up()
            return self._folder.due(step, self._stop.requested)

    def wait(self) -> None:
        """Returns once every save and every line of the log is durable, or raises the failure."""
        with self._call("wait"):
            self._ranks.meet("run.wait")
            self._saving = False
            self._ranks.agree(self._flush)

    def log(self, step: int, **values: Any) -> None:
        """Adds rank 0's line to log.jsonl. A resume keeps the lines of its step and of earlier ones."""
        self._check_open()
        if not self._resumed:
            raise Error("BadUsage", "call resume() before log().")
        if self._ranks.rank == 0:
            self._folder.log(log_line(count("a step", step), values))
        self._keep_up()

    def _keep_up(self) -> None:
        """A thread that only logs must not be the one to hear that a save has failed: the loop would never know."""
        if self._saver == threading.get_ident():
            self._collect(0) if self._ranks.size == 1 else self._tell()

    def _tell(self) -> None:
        tell(self._folder.events(), self._hear)

    def _hear(self, event: dict[str, Any]) -> None:
        if self._on_event:
            self._on_event(event)

    def _collect(self, milliseconds: int) -> bool:
        """Whether no save is under way after up to this long. It raises the failure of one that has ended."""
        if self._shut:
            return True
        try:
            return self._folder.collect(milliseconds)
        finally:
            self._tell()

    def _finish_save(self) -> None:
        while not self._collect(_TICK_MS):
            pass

    def _collect_together(self) -> None:
        self._saving = False
        self._ranks.agree(self._finish_save)

    def _flush(self) -> None:
        self._finish_save()
        while not self._shut and not self._folder.settle():  # a signal's handler has saved meanwhile
            self._finish_save()
        self._tell()

    def _survey(self, step: WantedStep = None) -> _native.Checkpoint | None:
        """That step or the newest usable one, which the ranks have verified between them."""
        if step not in self._chosen:
            self._chosen = {}
            self._collect_together()
            self._chosen = {step: self._folder.survey(step)}
        return self._chosen[step]

    def peek(self) -> Any:
        """The `extra` of the step that resume() will take, or None. It changes nothing."""
        with self._call("resume"):
            self._ranks.meet("run.peek")
            newest = self._survey()
            if newest is None and self._start:
                return extra_of(Stored(self._open_start()))
            return Stored(newest).extra() if newest else None

    def _open_start(self) -> _native.Checkpoint:
        return open_checkpoint(self._start or "", verify=True, ranks=self._ranks.native)

    def _plan(
        self,
        newest: _native.Checkpoint | None,
        model: nn.Module,
        optimizer: Optimizers,
        objects: dict[str, Any],
        *,
        strict: bool,
        elastic: bool,
    ) -> Resume | None:
        ranks = self._ranks
        start = newest or (self._open_start() if self._start else None)
        if start is None:
            ranks.agree(lambda: check_storable(model, optimizer, objects))
            return None
        if not newest and not is_a_step(start):
            plan = partial(plan_start, start, model, optimizer, objects, peers=peers_of(ranks, start, model))
            return ranks.agree(lambda: plan(strict=strict, step=self._start_step))
        if not newest and self._start_step is not None:
            why = "this is a step of a run, which keeps its number: leave continue_at= out."
            raise Error("BadUsage", why, path=start.path)
        return plan_resume(ranks, start, model, optimizer, objects, strict=strict, elastic=elastic)

    def resume(
        self,
        model: Any,
        optimizer: Optimizers = None,
        *,
        step: WantedStep = None,
        strict: bool = True,
        elastic: bool = False,
        **objects: Any,
    ) -> int:
        """Restores the newest step that verifies and is healthy, and returns its number: 0 in a new folder.

        Give the same keywords as to save(). The generators of Python, NumPy and torch are restored too, and the step's
        extra is in `self.extra`. A mismatch raises ckpt.Error and leaves the folder as it was, and the objects too,
        unless only a load hook could find it. With `step`, a number or "best", the run goes back to that step, and the
        later ones move to a new folder under aside/.

        With elastic=True the step may be of another number of ranks. Then generators are derived anew, with a warning,
        and a ResumableLoader goes on with the samples that its epoch has not seen.
        """
        with self._call("resume"):
            self._ranks.meet("run.resume")
            newest = self._survey(wanted_step(step))
            self._chosen = {}
            parts = self._ranks.agree(lambda: unpack(model, optimizer, objects, saving=False))
            plan = self._plan(newest, *parts, strict=strict, elastic=elastic)
            if plan is not None:
                self._ranks.agree(plan.apply)
                self.extra = plan.extra
            self._begin()
            return plan.step if plan else 0

    def _begin(self) -> None:
        self._chosen = {}
        self._folder.resume()
        self._resumed = True
        self._collect(0)

    def save(
        self,
        step: int,
        model: Any,
        optimizer: Optimizers = None,
        *,
        extra: Any = None,
        frozen: bool = True,
        **objects: Any,
    ) -> None:
        """Saves in the background, and returns once the state is safe to change.

        The model is a module, or an Accelerator, which stands for all that it has prepared or registered.
        Each further keyword is a scheduler, a scaler, a ResumableLoader, a generator, or anything with state_dict().
        A failure in the background is raised by the next call, or on leaving the `with` block.
        """
        step = count("a step", step)
        self._save(
            step, lambda: draft_step(step, *unpack(model, optimizer, objects, saving=True), extra=extra, frozen=frozen)
        )

    def _save(self, step: int, make_draft: Callable[[], Draft]) -> None:
        called = time.monotonic()
        with self._call("save"):
            self._ranks.meet(f"run.save for step {step}")
            if not self._resumed:
                self._begin_new_run()
            self._chosen = {}
            self._collect_together()
            shard = shard_of(
                self._ranks, self._ranks.agree(make_draft), self._destination, check_replicas=self._check_replicas
            )
            self._start_save(shard, called)

    def _begin_new_run(self) -> None:
        if self._survey() is not None:
            raise Error("BadUsage", "the folder already has steps: call resume() first, or use another folder.")
        if self._start:
            raise Error("BadUsage", "the run is to go on from continue_from=: call resume() first.")
        self._begin()

    def _start_save(self, shard: _native.Shard, called: float) -> None:
        """Ctrl-C cancels the save, and still comes through only once nothing reads the tensors."""
        folder = self._folder
        try:
            while not folder.start(shard, time.monotonic() - called):
                self._finish_save()  # a signal's handler has saved meanwhile
            self._saver, self._saving = threading.get_ident(), self._ranks.size > 1
            while not folder.released(_TICK_MS):
                pass
        except BaseException:
            folder.cancel()
            raise


def _failure_text(error: BaseException | None) -> str:
    """Leaving by sys.exit() or from a generator is no failure in itself."""
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return ""
    return printable(f"{type(error).__name__}: {error}"[:1000].removesuffix(": "))
