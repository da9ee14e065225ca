"""ckpt.dcp's writer and reader under torch.distributed.checkpoint's own calls."""

import dataclasses
import fractions

import pytest
from support import cli
from support.package import ckpt

torch = cli.need_module("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from support import sharded  # noqa: E402
from support.jobs import on_ranks  # noqa: E402
from support.sharded import build, differences, gathered, trained  # noqa: E402
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict  # noqa: E402


@dataclasses.dataclass
class App:
    """As DCP's tutorial has it."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    flat: bool = False

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options())
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **parts, options=self.options())

    def options(self):
        return StateDictOptions(flatten_optimizer_state_dict=self.flat)


def save_and_load(folder):
    states = {}
    for topology in ("fsdp", "tp", "ddp", "pipeline"):
        app = App(*trained(topology, tied=False), flat=topology == "pipeline")
        dcp.save({"app": app}, storage_writer=ckpt.dcp.Writer(folder / "new" / topology))
        states[topology] = gathered(app.model, app.optimizer)
    for writer, reader in (("fsdp", "tp"), ("tp", "fsdp"), ("ddp", "fsdp"), ("fsdp", "whole"), ("pipeline", "fsdp")):
        app = App(*build(reader, tied=False, seed=1, lr=5.0), flat=writer == "pipeline")
        dcp.load({"app": app}, storage_reader=ckpt.dcp.Reader(folder / "new" / writer))
        assert differences(gathered(app.model, app.optimizer), states[writer]) == [], (writer, reader)
        assert app.optimizer.param_groups[0]["lr"] == 0.01
    dcp.save({"model": trained("fsdp")[0].state_dict()}, storage_writer=ckpt.dcp.Writer(folder / "tied"))
    return states["fsdp"]


@pytest.mark.slow
def test_one_changed_argument_gives_the_file_of_one_process_which_loads_anywhere(tmp_path):
    state = on_ranks(3, save_and_load, tmp_path)[0]
    app = App(*trained("whole", tied=False))
    sharded.set_whole(app.model, app.optimizer, state)
    dcp.save({"app": app}, storage_writer=ckpt.dcp.Writer(tmp_path / "alone"))
    assert (tmp_path / "new/fsdp").read_bytes() == (tmp_path / "alone").read_bytes()
    assert ckpt.open(tmp_path / "tied").info("table.weight").aliases == ["out.weight"]
    assert ckpt.validate(tmp_path / "new/pipeline")["integrity"] == "verified"
    model, optimizer = build("whole", tied=False, seed=1)
    ckpt.load(tmp_path / "new/fsdp", model, optimizer)
    assert differences(gathered(model, optimizer), state) == []


def save_in_other_ways(folder):
    app = App(*trained("fsdp"))
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    group = dist.new_group([0, 2])
    for number in range(3):
        expected = gathered(app.model, app.optimizer)
        more = {"more": torch.ones(2)} if number == 2 and dist.get_rank() == 1 else {}
        future = dcp.async_save(
            {"app": app, **more}, storage_writer=ckpt.dcp.Writer(folder / f"async{number}"), planner=planner
        )
        sharded.update(app.model, app.optimizer, 5)
        future.result()
        other = App(*build("fsdp", seed=1))
        dcp.load({"app": other}, checkpoint_id=folder / f"async{number}", storage_reader=ckpt.dcp.Reader())
        assert differences(gathered(other.model, other.optimizer), expected) == []
    saves = [
        dcp.async_save({"app": app}, storage_writer=ckpt.dcp.Writer(folder / name), process_group=dist.new_group())
        for name in ("both0", "both1")
    ]
    for future in saves:
        future.result()
    replica = App(*trained("ddp"))
    if dist.get_rank() == 2:
        sharded.flip_a_bit(replica.model.module.a.scale)
    with pytest.raises(dcp.CheckpointException, match="ReplicaMismatch: rank 2 .* app.model.a.scale"):
        dcp.save({"app": replica}, storage_writer=ckpt.dcp.Writer(folder / "drifted"))
    if dist.get_rank() != 1:
        dcp.save(
            {f"rank{dist.get_rank()}": torch.ones(2)},
            storage_writer=ckpt.dcp.Writer(folder / "some"),
            process_group=group,
        )
    if dist.get_rank() == 1:
        dcp.save({"w": torch.ones(2)}, storage_writer=ckpt.dcp.Writer(folder / "one"), no_dist=True)

    model = dist.fsdp.FullyShardedDataParallel(sharded.whole_model(), device_id=torch.device("cpu"))
    with model.state_dict_type(model, dist.fsdp.StateDictType.SHARDED_STATE_DICT):
        dcp.save({"model": model.state_dict()}, storage_writer=ckpt.dcp.Writer(folder / "fsdp1"))


@pytest.mark.slow
def test_it_saves_in_the_background_with_cached_plans_and_in_part_of_a_job(tmp_path):
    on_ranks(3, save_in_other_ways, tmp_path)
    assert (tmp_path / "both0").read_bytes() == (tmp_path / "both1").read_bytes()
    assert "more" in ckpt.load(tmp_path / "async2")
    assert list(ckpt.load(tmp_path / "some")) == ["rank0", "rank2"] and list(ckpt.load(tmp_path / "one")) == ["w"]
    assert differences(ckpt.load(tmp_path / "fsdp1")["model"], sharded.whole_model().state_dict()) == []


def load_damaged(folder):
    app = App(*trained("fsdp", tied=False))
    dcp.save({"app": app}, storage_writer=ckpt.dcp.Writer(folder))
    if dist.get_rank() == 0:
        cli.flip(folder / "state.ckpt", -3000)
    sharded.update(app.model, app.optimizer, 5)
    before = gathered(app.model, app.optimizer)
    with pytest.raises(dcp.CheckpointException, match="DigestMismatch"):
        dcp.load({"app": app}, storage_reader=ckpt.dcp.Reader(folder))
    assert differences(gathered(app.model, app.optimizer), before) == []


def test_a_damaged_piece_changes_no_tensor_on_any_rank(tmp_path):
    on_ranks(2, load_damaged, tmp_path)


def test_values_of_any_kind_come_back_as_from_dcps_own_folder(tmp_path):
    def state(number):
        values = {"step": number, "odd": fractions.Fraction(number, 3), "pair": (torch.tensor(number), "x")}
        return values | {"list": [torch.full((2,), number), {"a": number}, number], "keys": {7: [number]}}

    loaded = [state(0), state(0)]
    plugs = [(ckpt.dcp.Writer, ckpt.dcp.Reader), (dcp.FileSystemWriter, dcp.FileSystemReader)]
    for number, (writer, reader) in enumerate(plugs):
        dcp.save(state(4), storage_writer=writer(tmp_path / str(number)))
        dcp.load(loaded[number], storage_reader=reader(tmp_path / str(number)))
    assert repr(loaded[0]) == repr(loaded[1]) and loaded[0]["odd"] == fractions.Fraction(4, 3)


def test_the_reader_takes_a_file_of_ckpt_save(tmp_path):
    model, optimizer = trained("whole")
    ckpt.save(tmp_path / "a.ckpt", model, optimizer)
    other = sharded.whole_model(seed=1)
    dcp.load({"model": other.state_dict()}, storage_reader=ckpt.dcp.Reader(tmp_path / "a.ckpt"))
    assert differences(other.state_dict(), model.state_dict()) == []
