"""Any sharding writes the file of one process, and loads what any other has written."""

import contextlib
import importlib
import itertools
import signal
import time

import pytest
from support.cli import need_module
from support.package import ckpt

torch = need_module("torch")
pytestmark = pytest.mark.frameworks

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from support import sharded  # noqa: E402
from support.jobs import on_ranks, refusal  # noqa: E402
from support.sharded import TOPOLOGIES, build, differences, gathered, trained  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict  # noqa: E402
from torch.distributed.tensor import DTensor, Partial, Shard  # noqa: E402

VARIANTS = {
    "untied": {"tied": False},
    "tied": {},
    "bf16": {"dtype": torch.bfloat16, "amsgrad": True},
    "sgd": {"kind": torch.optim.SGD, "momentum": 0.9},
}


def saved_alone(path, state, **options):
    model, optimizer = build("whole", **options)
    sharded.set_whole(model, optimizer, state)
    ckpt.save(path, model, optimizer, extra={"epoch": 3})
    return path.read_bytes()


def cases(size):
    pairs = itertools.product(TOPOLOGIES[size], VARIANTS)
    return [(topology, variant) for topology, variant in pairs if variant == "untied" or "pipeline" not in topology]


def save_and_load_each(folder):
    states = {}
    for topology, variant in cases(dist.get_world_size()):
        path = folder / f"{topology}-{variant}.ckpt"
        model, optimizer = trained(topology, **VARIANTS[variant])
        ckpt.save(path, model, optimizer, extra={"epoch": 3})
        states[topology, variant] = gathered(model, optimizer)
    for topology, variant in states:
        for (writer, kind), state in states.items():
            if kind == variant and (variant == "untied" or writer == "fsdp"):
                model, optimizer = build(topology, seed=1, **VARIANTS[variant] | {"lr": 5.0})
                extra = ckpt.load(folder / f"{writer}-{variant}.ckpt", model, optimizer, one_pass=writer == "tp")
                assert differences(gathered(model, optimizer), state) == [], (writer, topology, variant)
                assert extra == {"epoch": 3} and optimizer.param_groups[0]["lr"] == 0.01
        reference = trained(topology, **VARIANTS[variant])
        ckpt.load(folder / f"{topology}-{variant}.ckpt", model, optimizer)
        for pair in (reference, (model, optimizer)):
            sharded.update(*pair, 2)
        assert differences(gathered(model, optimizer), gathered(*reference)) == [], (topology, variant)
    return states if dist.get_rank() == 0 else None


@pytest.mark.slow
@pytest.mark.parametrize("size", TOPOLOGIES)
def test_every_topology_writes_the_file_of_one_process_and_loads_every_others(tmp_path, size):
    for (topology, variant), state in on_ranks(size, save_and_load_each, tmp_path)[0].items():
        path = tmp_path / f"{topology}-{variant}.ckpt"
        alone = saved_alone(tmp_path / "alone.ckpt", state, **VARIANTS[variant])
        assert path.read_bytes() == alone, (topology, variant)
        model, optimizer = build("whole", seed=1, **VARIANTS[variant])
        ckpt.load(path, model, optimizer)
        assert differences(gathered(model, optimizer), state) == []


def load_from_other_formats(folder):
    state = gathered(*trained("fsdp", tied=False))
    model, optimizer = trained("fsdp", tied=False)
    for name, flat in (("nested", False), ("flat", True)):
        parts = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
        dcp.save(dict(zip(("model", "optimizer"), parts, strict=True)), checkpoint_id=folder / name)
    for topology in ("fsdp", "tp", "pipeline", "strided"):
        for name in ("nested", "flat"):
            model, optimizer = build(topology, tied=False, seed=1, weight_decay=0.5)
            ckpt.load(folder / name, model, optimizer)
            assert differences(gathered(model, optimizer), state) == [], topology
            assert optimizer.param_groups[0]["weight_decay"] == 0.1
        model, _ = build(topology, tied=False, seed=1)
        ckpt.load(folder / "weights.safetensors", model)
        assert differences(gathered(model), torch.load(folder / "weights.pt")) == [], topology
    model, _ = build("fsdp", tied=False, dtype=torch.bfloat16)
    ckpt.load(folder / "weights.pt", model, cast=True)
    narrow = {name: one.bfloat16() for name, one in torch.load(folder / "weights.pt").items()}
    assert differences(gathered(model), narrow) == []


@pytest.mark.slow
def test_a_sharded_model_loads_straight_from_safetensors_and_dcp(tmp_path):
    weights = sharded.whole_model(tied=False, seed=7).state_dict()
    need_module("safetensors.torch").save_file(weights, tmp_path / "weights.safetensors")
    torch.save(weights, tmp_path / "weights.pt")
    on_ranks(3, load_from_other_formats, tmp_path)


def loss_of(model):
    tokens = torch.arange(5) + dist.get_rank()
    return nn.functional.cross_entropy(model(tokens), tokens)


def load_in_awkward_states(path):
    model, optimizer = trained("fsdp")
    state = gathered(model, optimizer)
    with torch.no_grad():
        expected = loss_of(model)  # which leaves the outermost weights gathered
    ckpt.save(path, model, optimizer)
    for prepare in ("forward", "meta", "to_empty", "hook", "checkpointed"):
        with torch.device("meta" if prepare in ("meta", "to_empty") else "cpu"):
            model = sharded.whole_model(seed=1)
        if prepare == "checkpointed":
            from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

            model.a = checkpoint_wrapper(model.a)
        sharded.with_fsdp(model)
        if prepare == "to_empty":
            model.to_empty(device="cpu")
        optimizer, seen = sharded.optimizer_of(model, "fsdp"), []
        if prepare == "hook":
            model.b.register_load_state_dict_pre_hook(
                lambda _, state, *__, seen=seen: seen.append(state["b.wide.bias"])
            )
        if prepare == "forward":
            with torch.no_grad():
                loss_of(model)
        ckpt.load(path, model, optimizer)
        assert all(isinstance(one, DTensor) for one in seen) and len(seen) == (prepare == "hook")
        loaded = {
            name.replace("_checkpoint_wrapped_module.", ""): one for name, one in gathered(model, optimizer).items()
        }
        assert differences(loaded, state) == [], prepare
        loss = loss_of(model)
        assert torch.equal(loss, expected), prepare
        loss.backward()
        optimizer.step()


def test_fsdp_loads_on_the_meta_device_after_a_forward_pass_and_through_hooks(tmp_path):
    on_ranks(2, load_in_awkward_states, tmp_path / "a.ckpt")


def load_damaged(folder):
    outcomes = []
    for topology in ("fsdp", "pipeline"):
        model, optimizer = trained(topology, tied=False, seed=1)
        before = gathered(model, optimizer)
        for path in sorted(folder.glob("damaged*")):
            error = refusal(ckpt.load, path, model, optimizer)
            outcomes.append((error.code, error.name, error.field, error.offset, error.rank))
        if dist.get_rank() == 1:
            next(model.children()).register_buffer("more", torch.zeros(1))
        if topology == "fsdp":
            error = refusal(ckpt.load, folder / "intact", model, optimizer)
            assert (error.code, error.rank) == ("PlanMismatch", 1) and "more" in error.message
        assert {name.rpartition(".")[2] for name in differences(gathered(model, optimizer), before)} == {"more"}
    return outcomes


@pytest.mark.slow
def test_a_damaged_piece_or_one_ranks_mismatch_changes_no_tensor_on_any_rank(tmp_path):
    ckpt.save(tmp_path / "intact", *trained("whole", tied=False))
    intact = (tmp_path / "intact").read_bytes()
    for number in range(1, 8):
        damaged = bytearray(intact)
        damaged[len(intact) * number // 8] ^= 4
        (tmp_path / f"damaged{number}").write_bytes(damaged)
    first, *others = on_ranks(3, load_damaged, tmp_path)
    assert others == [first, first]
    assert {one[0] for one in first} == {"DigestMismatch"} and {one[4] for one in first} == {0, 1, 2}
    assert all(name and field and offset for _, name, field, offset, _ in first)


def save_drifted(folder):
    outcomes = {}
    for topology, name in (("hsdp", "table.weight"), ("tp", "b.scale"), ("ddp", "module.a.wide.bias")):
        for key in ("data", "exp_avg", "exp_avg_sq"):
            model, optimizer = trained(topology)
            weight = model.get_parameter(name)
            with ckpt.Run(folder / f"{topology}-{key}") as run:
                run.save(1, model, optimizer)
                if dist.get_rank() == 3:
                    sharded.flip_a_bit(weight if key == "data" else optimizer.state[weight][key])
                run.save(2, model, optimizer)
                error = refusal(run.wait)
            outcomes[topology, key] = (error.code, error.name, error.field, error.rank, error.message)
            assert [step.step for step in ckpt.steps(folder / f"{topology}-{key}")] == [1]
        with ckpt.Run(folder / topology, check_replicas=False) as run:
            run.save(1, model, optimizer)
        if topology != "ddp":
            assert refusal(ckpt.save, folder / "a.ckpt", model, optimizer).code == "ReplicaMismatch"
            assert not (folder / "a.ckpt").exists()
            ckpt.save(folder / "b.ckpt", model, optimizer, check_replicas=False)
    return outcomes


@pytest.mark.slow
def test_one_flipped_bit_in_one_replica_fails_the_save_by_name(tmp_path):
    first, *others = on_ranks(4, save_drifted, tmp_path)
    fields = {"data": "data", "exp_avg": "first-moment", "exp_avg_sq": "second-moment"}
    names = {"hsdp": "table.weight", "tp": "b.scale", "ddp": "a.wide.bias"}
    for (topology, key), (*facts, message) in first.items():
        assert facts == ["ReplicaMismatch", names[topology], fields[key], 3]
        assert f"on rank 3 differs from its replica on {'rank 1' if topology == 'hsdp' else 'ranks 0, 1, 2'}" in message
        assert all(list(one[topology, key][:4]) == facts for one in others)
    assert not list(tmp_path.glob("**/*.tmp*"))


def save_what_has_no_boxes(path):
    mesh, rank = sharded.mesh_of(2), dist.get_rank()
    odd = {
        "partial": DTensor.from_local(torch.ones(3), mesh, [Partial()]),
        "ragged": DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,)),
    }
    for name, tensor in odd.items():
        error = refusal(ckpt.save, path, {"outer": {name: tensor}})
        assert (error.code, error.name) == ("Unsupported", f"outer.{name}")
    half = DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)])
    error = refusal(ckpt.save, path, {"both": half} | ({"one": half.clone()} if rank else {}))
    assert (error.code, error.name) == ("MissingShard", "one") and "[0, 0]" in error.message
    assert "different files" in refusal(ckpt.save, f"{path}{rank}", {"both": half}).message
    model = dist.fsdp.FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    assert "fully_shard" in refusal(ckpt.save, path, model).message


def test_what_is_not_boxes_and_a_hole_are_refused_by_name(tmp_path):
    on_ranks(2, save_what_has_no_boxes, tmp_path / "a.ckpt", environment={"CKPT_TIMEOUT": "20"})
    assert not list(tmp_path.iterdir())


def tree_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}


def save_trees(path):
    model, optimizer = trained("fsdp")
    ckpt.save(path, tree_of(model, optimizer))
    other, its_optimizer = trained("tp", seed=1)
    target = tree_of(other, its_optimizer) | {"epoch": 0}
    ckpt.load(path, target)
    assert differences(gathered(other, its_optimizer), gathered(model, optimizer)) == [] and target["epoch"] == 3
    with pytest.warns(ckpt.CheckpointWarning, match="differ in count, rng"):
        ckpt.save(f"{path}2", {"w": model.table.weight, "count": dist.get_rank(), "rng": torch.tensor(dist.get_rank())})
    return gathered(model, optimizer)


def test_a_dict_with_dtensors_is_saved_and_filled_as_in_one_process(tmp_path):
    state = on_ranks(2, save_trees, tmp_path / "a.ckpt")[0]
    model, optimizer = build("whole")
    sharded.set_whole(model, optimizer, state)
    ckpt.save(tmp_path / "alone.ckpt", tree_of(model, optimizer))
    assert (tmp_path / "a.ckpt").read_bytes() == (tmp_path / "alone.ckpt").read_bytes()


def with_frozen_table(topology, seed=0):
    model = sharded.whole_model(seed=seed)
    model.table.weight.requires_grad_(False)
    return sharded.shard(model, topology)


def save_without_base(path):
    ckpt.save(path, with_frozen_table("fsdp"), frozen=False)
    model = with_frozen_table("strided")
    model.table.weight.requires_grad_(False)
    ckpt.load(path, model)
    assert refusal(ckpt.load, path, with_frozen_table("fsdp", seed=1)).code == "PlanMismatch"


def test_a_sharded_base_that_is_left_out_is_known_by_the_digest_of_the_whole(tmp_path):
    on_ranks(2, save_without_base, tmp_path / "a.ckpt")
    ckpt.save(tmp_path / "alone.ckpt", with_frozen_table("whole"), frozen=False)
    assert (tmp_path / "a.ckpt").read_bytes() == (tmp_path / "alone.ckpt").read_bytes()


def save_on_some_ranks(folder):
    rank, model = dist.get_rank(), sharded.shard(sharded.whole_model(), "ddp")
    ckpt.save(folder / "all.ckpt", model)
    if rank == 1:
        sharded.flip_a_bit(model.module.a.scale)
    assert refusal(ckpt.save, folder / "all.ckpt", model).code == "ReplicaMismatch"
    if rank == 0:
        ckpt.save(folder / "ddp.ckpt", model)
        ckpt.save(folder / "inner.ckpt", model.module)
        ckpt.load(folder / "ddp.ckpt", model)
    (folder / str(rank)).mkdir()
    dist.barrier()
    with contextlib.chdir(folder / str(rank)):  # one path, and a disk for each
        ckpt.save("/proc/self/cwd/own.ckpt", nn.Sequential(sharded.whole_model()))


def test_replicas_are_compared_if_all_save_them_and_one_rank_still_saves_alone(tmp_path):
    on_ranks(2, save_on_some_ranks, tmp_path)
    assert len({(tmp_path / f"{name}.ckpt").read_bytes() for name in ("ddp", "inner", "all")}) == 1
    assert (tmp_path / "0/own.ckpt").read_bytes() == (tmp_path / "1/own.ckpt").read_bytes()


def save_after_one_was_late(folder):
    rank, model = dist.get_rank(), sharded.shard(sharded.whole_model(), "ddp")
    for turn in range(2):
        if rank == turn:
            ckpt.save(folder / "a.ckpt", model)
        dist.barrier()
    if rank == 1:
        sharded.flip_a_bit(model.module.a.scale)
        time.sleep(0.1)
    assert refusal(ckpt.save, folder / "a.ckpt", model).code == "ReplicaMismatch"
    endless = []
    endless += [endless, endless]
    assert "contains itself" in refusal(ckpt.save, folder / "b.ckpt", endless).message


@pytest.mark.slow
def test_replicas_that_have_once_missed_each_other_are_compared_again(tmp_path):
    on_ranks(2, save_after_one_was_late, tmp_path)


def save_stages(folder):
    rank, meeting = dist.get_rank(), importlib.import_module("ckpt._meeting")
    stage = sharded.shard(sharded.whole_model(tied=False), "pipeline")
    ckpt.save(folder / "dicts.ckpt", {"model": stage.state_dict()})
    other = sharded.shard(sharded.whole_model(tied=False, seed=1), "pipeline")
    ckpt.load(folder / "dicts.ckpt", {"model": other.state_dict()})
    assert differences(other.state_dict(), stage.state_dict()) == []
    renumbered = nn.Sequential(nn.Linear(2, 2))
    nn.init.constant_(renumbered[0].bias, rank)
    assert "two stages of a pipeline" in refusal(ckpt.save, folder / "none.ckpt", renumbered).message

    meeting._PLAIN_SECONDS = 0.3
    ckpt.save(folder / f"stage{rank}.ckpt", stage)
    dist.barrier()
    ckpt.save(folder / "stages.ckpt", stage)
    ckpt.save(folder / f"stage{rank}.ckpt", stage)
    late = stage[:1]
    if rank == 0:
        ckpt.save(folder / "late.ckpt", late)
        assert "has these names and more" in refusal(ckpt.save, folder / "stage0.ckpt", late).message
    dist.barrier()
    if rank == 1:
        assert "dist.barrier()" in refusal(ckpt.save, folder / "late.ckpt", late).message
    dist.barrier()
    ckpt.save(folder / "late.ckpt", late)


@pytest.mark.slow
def test_no_stage_of_a_pipeline_is_lost_without_a_word(tmp_path):
    on_ranks(2, save_stages, tmp_path)
    names = [set(ckpt.open(tmp_path / f"{name}.ckpt")) for name in ("stage0", "stage1", "stages", "dicts", "late")]
    assert names[0].isdisjoint(names[1]) and names[0] | names[1] == names[2] == names[3]
    assert {"table.weight", "b.scale"} <= names[4]


def save_stages_that_differ(folder):
    rank = dist.get_rank()

    def make():
        stage = sharded.shard(sharded.whole_model(tied=False), "pipeline")
        optimizer = sharded.optimizer_of(stage, "pipeline")
        optimizer.param_groups[0]["lr"] /= 1 + rank
        return stage, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5)

    for _ in range(2):
        stage, optimizer, scheduler = make()
        with ckpt.Run(folder / "run") as run:
            run.save(run.resume(stage, optimizer, scheduler=scheduler) + 1, stage, optimizer, scheduler=scheduler)
    ckpt.save(folder / "adapter.ckpt", stage.requires_grad_(rank == 1), frozen=False)
    model, optimizer = trained("zero")
    model.module.a.requires_grad_(False)
    ckpt.save(folder / "zero.ckpt", model, optimizer, frozen=False)


def test_stages_may_differ_in_their_groups_and_in_what_they_train(tmp_path):
    on_ranks(2, save_stages_that_differ, tmp_path)
    assert set(ckpt.open(tmp_path / "adapter.ckpt")) >= {"b.scale"} and ckpt.validate(tmp_path / "zero.ckpt")["ok"]
    model = sharded.whole_model(tied=False)
    parts = [[model.table.weight, model.a.scale], [model.b.scale], [model.a.wide.bias, model.b.wide.bias]]
    optimizer = torch.optim.AdamW([{"params": part} for part in parts])
    with pytest.warns(ckpt.PartialLoadWarning) as caught:
        ckpt.load(tmp_path / "run", model, optimizer, strict=False)
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.005, 0.01] and not caught[0].message.reshaped


def interrupt_a_save(folder):
    model, _ = sharded.build("fsdp")
    ckpt.save(folder / "a.ckpt", model)
    hook = model.register_state_dict_pre_hook(lambda *_: dist.get_rank() and signal.raise_signal(signal.SIGINT))
    with hook, pytest.raises(KeyboardInterrupt if dist.get_rank() else ckpt.Error):
        ckpt.save(folder / "b.ckpt", model)
    ckpt.save(folder / "rescued.ckpt", model)


def test_ctrl_c_on_one_rank_fails_the_save_on_all_and_the_next_one_works(tmp_path):
    on_ranks(2, interrupt_a_save, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.ckpt", "rescued.ckpt"]


def tiny_experts(seed):
    transformers = need_module("transformers")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 31}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def with_lora():
    peft = need_module("peft")
    return peft.get_peft_model(tiny_experts(0), peft.LoraConfig(r=1, target_modules=["q_proj"]))


def load_experts(folder):
    from torch.distributed.fsdp import fully_shard

    for axis in (0, 1):
        place = lambda weight, axis=axis: Shard(axis if weight.dim() == 3 else 0)  # noqa: E731
        model = fully_shard(tiny_experts(1), mesh=sharded.mesh_of(2), shard_placement_fn=place)
        ckpt.load(folder / "published", model)
        ckpt.save(folder / f"sharded{axis}.ckpt", model)
    ckpt.save(folder / "sharded-lora.ckpt", fully_shard(with_lora(), mesh=sharded.mesh_of(2)), frozen=False)


@pytest.mark.slow
def test_a_model_of_transformers_loads_its_published_experts_into_shards_and_saves_as_in_one_process(tmp_path):
    model = tiny_experts(0)
    ckpt.save(tmp_path / "alone.ckpt", model)
    model.save_pretrained(tmp_path / "published")
    on_ranks(2, load_experts, tmp_path)
    ckpt.save(tmp_path / "lora.ckpt", with_lora(), frozen=False)
    assert (tmp_path / "sharded-lora.ckpt").read_bytes() == (tmp_path / "lora.ckpt").read_bytes()
    for axis in (0, 1):
        assert (tmp_path / f"sharded{axis}.ckpt").read_bytes() == (tmp_path / "alone.ckpt").read_bytes()
