import argparse
import collections
import copy
import pathlib

import pytest
from support import cli
from support.package import SCRIPTS, ckpt, python

torch = cli.need_module("torch")
from support.torch_models import Net, assert_same, nn, np, state_of, update  # noqa: E402

pytestmark = pytest.mark.frameworks

OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, lr=0.1),
    "fused": lambda p: torch.optim.AdamW(p, lr=0.1, fused=True),
    "amsgrad": lambda p: torch.optim.Adam(p, lr=torch.tensor(0.1), amsgrad=True),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "NAdam": lambda p: torch.optim.NAdam(p),
    "Adagrad": lambda p: torch.optim.Adagrad(p),
    "Adafactor": lambda p: torch.optim.Adafactor(p),
    "LBFGS": lambda p: torch.optim.LBFGS(p, max_iter=3),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ckpt"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return request.param


def trained(kind="AdamW", **options):
    model = Net(**options)
    optimizer = OPTIMIZERS[kind](model.parameters())
    update(model, optimizer)
    return model, optimizer


def refusal(call, *arguments, **options):
    with pytest.raises(ckpt.Error) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_goes_on_to_the_same_bits(path, kind, dtype, device):
    models = [Net(seed).to(device, dtype) for seed in (0, 1)]
    first, second = [(model, OPTIMIZERS[kind](model.parameters())) for model in models]
    update(*first)
    ckpt.save(path, *first, extra={"epoch": 3})
    assert ckpt.load(path, *second) == {"epoch": 3}
    assert_same(state_of(*second), state_of(*first))
    update(*first)
    update(*second)
    assert_same(state_of(*second), state_of(*first))


def test_the_command_sees_roles_ties_steps_and_moments(path):
    model, optimizer = trained("amsgrad")
    ckpt.save(path, model, optimizer)
    storages = {storage["name"]: storage for storage in cli.inspect(path)["storages"]}
    assert storages["embed.weight"].items() >= {"role": "trainable", "aliases": ["head.weight"], "step": 2}.items()
    assert (storages["unused"]["role"], storages["norm.running_var"]["role"]) == ("frozen", "state")
    assert storages["optimizer.a.bias.max_exp_avg_sq"]["slot"]["owner"] == "a.bias"
    assert cli.cat(path, "b.weight", "second-moment") == optimizer.state[model.b.weight]["exp_avg_sq"].numpy().tobytes()


def test_state_follows_names_when_layers_are_reordered(path):
    saved, loaded = trained(), trained(seed=1, order=("b", "a"))
    ckpt.save(path, *saved)
    ckpt.load(path, *loaded)
    assert_same(state_of(*loaded), state_of(*saved))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_absent_state_stays_absent_and_moments_keep_their_dtype(path):
    saved, loaded = trained(), trained(seed=1)
    del saved[1].state[saved[0].a.bias]
    for key in ("exp_avg", "exp_avg_sq"):
        saved[1].state[saved[0].b.bias][key] = saved[1].state[saved[0].b.bias][key].bfloat16()
    ckpt.save(path, *saved)
    ckpt.load(path, *loaded)
    assert_same(state_of(*loaded), state_of(*saved))


def test_several_optimizers_may_share_a_weight(path):
    def make(seed):
        model = Net(seed)
        return model, torch.optim.AdamW(model.a.parameters()), torch.optim.Adam([model.a.bias, model.b.bias], 0.5)

    saved, loaded = make(0), make(1)
    update(*saved)
    ckpt.save(path, saved[0], {"one": saved[1], "two": saved[2]})
    ckpt.load(path, loaded[0], {"two": loaded[2], "one": loaded[1]})
    assert_same(state_of(*loaded), state_of(*saved))


def test_wrappers_do_not_matter(path):
    saved = trained()
    ckpt.save(path, *saved)
    plain = path.read_bytes()
    wrapped = nn.DataParallel(copy.deepcopy(saved[0])).cpu()
    wrapped.module.a = torch.compile(wrapped.module.a, backend="eager")
    optimizer = OPTIMIZERS["AdamW"](wrapped.parameters())
    ckpt.load(path, wrapped, optimizer)
    ckpt.save(path, wrapped, optimizer)
    assert path.read_bytes() == plain

    ckpt.save(path, wrapped.state_dict())
    model = Net(1)
    ckpt.load(path, model)
    assert_same(state_of(model), state_of(saved[0]))


def test_channels_last_goes_on_under_a_fused_optimizer(path, device):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Conv2d(300, 200, 3).to(device, memory_format=torch.channels_last)  # several pieces
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def step(model, optimizer):
        for weight in model.parameters():
            weight.grad = weight.detach().sin()
        optimizer.step()

    saved, loaded = make(0), make(1)
    step(*saved)
    ckpt.save(path, *saved)
    assert cli.cat(path, "weight") == saved[0].weight.detach().cpu().contiguous().numpy().tobytes()
    ckpt.load(path, *loaded)
    step(*saved)
    step(*loaded)
    assert_same(state_of(*loaded), state_of(*saved))


def test_a_tree_comes_back_with_its_types(path):
    base = torch.randn(5, 700, 300)
    tree = {
        "state": Net().state_dict(),
        "views": [base.permute(2, 0, 1), base[1:, ::2], base[0, 0, 0], base[:0], torch.ones(1).expand(3, 4)],
        "dtypes": [torch.arange(3).to(t) for t in (torch.bool, torch.uint16, torch.float8_e4m3fn, torch.cfloat)],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "a.b": torch.zeros(1),
        "a": {"b": nn.Parameter(torch.ones(2)), "": None, 7: (-0.0, float("nan"), -(2**200), b"\xff", "é\n", True)},
        (1, 2): [np.arange(6).reshape(2, 3).T, np.float32(0.1), np.float64(3), np.array(True), {3, 1}, range(4), 1j],
        "more": [collections.Counter([1, 1]), collections.deque([1], 5), collections.defaultdict(list, a=[1])],
        "odd": [torch.Size([2]), torch.bfloat16, torch.device("cpu"), pathlib.Path("a"), argparse.Namespace(lr=1)],
    }
    ckpt.save(path, tree)
    loaded = ckpt.load(path)
    assert_same(loaded, tree)
    assert list(loaded["a"]) == list(tree["a"])
    assert loaded["state"]._metadata == tree["state"]._metadata
    assert loaded["state"]["head.weight"] is loaded["state"]["embed.weight"]
    assert loaded["views"][0].stride() == tree["views"][0].stride()


def test_a_dict_is_filled_in_place(path):
    ckpt.save(path, {"net": {"w": torch.arange(3.0)}, "seen": {"n": torch.tensor(7)}, "epoch": 3})
    weight = torch.zeros(3)
    target = {"net": {"w": weight}, "seen": {"n": torch.tensor(0)}, "epoch": 0}
    ckpt.load(path, target)
    assert target["seen"]["n"] == 7
    assert (weight.tolist(), target["epoch"], target["net"]["w"] is weight) == ([0, 1, 2], 3, True)


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        nn.ReLU(),
        "\ud800",
        np.array(["a"]),
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
        looped(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_by_its_key(path, value):
    error = refusal(ckpt.save, path, Net(), extra={"deep": [0, value]})
    assert (error.code, error.name[:12]) == ("InvalidValue", "extra.deep.1")
    assert not list(path.parent.iterdir())


def test_a_modules_extra_state_is_kept(path):
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    saved, loaded = Counting(1, 1), Counting(1, 1)
    saved.count = 5
    ckpt.save(path, saved)
    ckpt.load(path, loaded)
    assert loaded.count == 5


def test_without_its_frozen_weights_a_checkpoint_insists_on_the_same_base(path):
    def adapter(seed):
        model = Net(seed).requires_grad_(False)
        model.a.requires_grad_(True)
        return model, torch.optim.AdamW(model.parameters())

    saved, loaded, stranger = adapter(0), adapter(0), adapter(0)
    update(*saved)
    ckpt.save(path, *saved, frozen=False)
    assert "embed.weight" in {weight["name"] for weight in cli.inspect(path)["omitted"]}
    ckpt.load(path, *loaded)
    assert_same(state_of(*loaded), state_of(*saved))
    stranger[0].b.weight[0, 0] += 1e-6
    assert refusal(ckpt.load, path, *stranger).reshaped == ["b.weight"]


def test_a_damaged_file_changes_nothing(path):
    saved, loaded = trained(), trained(seed=1)
    ckpt.save(path, *saved)
    cli.flip(path, path.read_bytes().index(cli.cat(path, "norm.bias", "second-moment")))
    before = state_of(*loaded)
    error = refusal(ckpt.load, path, *loaded)
    assert (error.code, error.name, error.field) == ("DigestMismatch", "norm.bias", "second-moment")
    assert_same(state_of(*loaded), before)


def test_a_mismatch_lists_every_name_and_changes_nothing_unless_it_is_allowed(path):
    saved = trained()
    ckpt.save(path, *saved)
    model = Net(1)
    del model.unused
    model.new = nn.Parameter(torch.ones(1))
    model.b = nn.Linear(6, 7)
    optimizer = torch.optim.AdamW(model.parameters())
    before = state_of(model, optimizer)
    error = refusal(ckpt.load, path, model, optimizer)
    expected = (["new"], ["unused"], ["b.weight", "b.bias"])
    assert (error.code, error.missing, error.unexpected, error.reshaped) == ("PlanMismatch", *expected)
    assert_same(state_of(model, optimizer), before)

    with pytest.warns(ckpt.PartialLoadWarning) as caught:
        ckpt.load(path, model, optimizer, strict=False)
    assert (caught[0].message.missing, caught[0].message.unexpected, caught[0].message.reshaped) == expected
    assert_same(state_of(model, optimizer)[0]["a.weight"], state_of(*saved)[0]["a.weight"])
    assert_same(model.b.weight.data, before["model"]["b.weight"])


def test_another_optimizer_or_other_groups_are_refused(path):
    model = Net()
    groups = [{"params": model.a.parameters(), "lr": 0.1}, {"params": model.b.parameters(), "lr": 0.2}]
    ckpt.save(path, model, torch.optim.AdamW(groups))
    both = [*model.a.parameters(), *model.b.parameters()]
    assert "not SGD" in str(refusal(ckpt.load, path, model, torch.optim.SGD(both)))
    assert "different groups" in str(refusal(ckpt.load, path, model, torch.optim.AdamW(both)))
    assert "optimizer.b.bias" in refusal(ckpt.load, path, model, torch.optim.AdamW(model.a.parameters())).unexpected
    swapped = torch.optim.AdamW([{"params": model.b.parameters()}, {"params": model.a.parameters()}])
    ckpt.load(path, model, swapped)
    assert [group["lr"] for group in swapped.param_groups] == [0.2, 0.1]


def test_weights_that_differ_are_never_squeezed_into_a_tie(path):
    untied = Net()
    untied.head.weight = nn.Parameter(torch.ones(9, 6))
    ckpt.save(path, untied)
    assert refusal(ckpt.load, path, Net()).reshaped == ["embed.weight"]


def test_a_torch_save_file_loads_by_name(path):
    saved, loaded = trained(), trained(seed=1, order=("b", "a"))
    named = torch.optim.AdamW(saved[0].named_parameters())
    update(saved[0], named)
    torch.save({"model": saved[0].state_dict(), "optimizer": named.state_dict(), "best": torch.ones(1)}, path)
    ckpt.load(path, *loaded)
    del named.param_groups[0]["param_names"]
    assert_same(state_of(*loaded), state_of(saved[0], named))


def test_long_calls_make_no_copy_let_other_threads_run_and_answer_ctrl_c(path):
    python(SCRIPTS / "manners.py", path)


def test_an_optimizer_in_a_plain_dict_is_checked_and_never_edited_as_weights(path):
    model = Net()
    optimizer = torch.optim.AdamW(model.named_parameters())
    update(model, optimizer)
    tree = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    ckpt.save(path, tree)
    assert_same(ckpt.load(path), tree)
    cli.ckpt("edit", path, path.with_name("b.ckpt"), "--cast", "f16")
    edited = ckpt.load(path.with_name("b.ckpt"))
    assert_same(edited["optimizer"], tree["optimizer"])
    assert edited["model"]["b.bias"].dtype == torch.float16
    cli.ckpt("convert", path, path.with_name("copy.pt"))
    assert (
        cli.cat(path.with_name("copy.pt"), "b.bias", "first-moment")
        == optimizer.state[model.b.bias]["exp_avg"].numpy().tobytes()
    )
    optimizer.state[model.b.bias]["exp_avg_sq"][0] = -1
    with pytest.warns(ckpt.CheckpointWarning, match="negative"):
        ckpt.save(path, tree, allow_unhealthy=True)
    assert ckpt.validate(path)["problems"][0]["code"] == "NegativeSecondMoment"


def test_a_dict_that_fits_in_part_still_gets_its_plain_values(path):
    ckpt.save(path, {"w": torch.ones(2), "step": 70})
    target = {"w": torch.zeros(3), "step": 0}
    with pytest.warns(ckpt.PartialLoadWarning):
        ckpt.load(path, target, strict=False)
    assert_same(target, {"w": torch.zeros(3), "step": 70})


def test_a_save_that_would_leave_out_every_weight_is_refused(path):
    assert "leave out every one" in str(refusal(ckpt.save, path, Net().requires_grad_(False), frozen=False))
    assert not path.exists()


def test_the_habits_of_torch_save_are_pointed_out(path):
    assert "the path comes first" in str(refusal(ckpt.save, Net().state_dict(), path))
    with pytest.warns(ckpt.CheckpointWarning, match="despite its name"):
        ckpt.save(path.with_suffix(".pt"), Net())
    assert set(ckpt.__all__) <= set(dir(ckpt))


@pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("name", ["a.bias", "norm.running_var"])
def test_an_unhealthy_state_is_told_and_replaces_a_healthy_file_only_if_allowed(path, name, as_dict):
    model = Net()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    state = {"model": model.state_dict(), "best": torch.tensor(torch.inf)} if as_dict else model
    ckpt.save(path, state)
    healthy = path.read_bytes()
    model.state_dict()[name][0] = torch.nan
    assert refusal(ckpt.save, path, state).code == "NonFinite"
    assert (path.read_bytes(), list(path.parent.iterdir())) == (healthy, [path])
    for place, options in ((path.with_name("new.ckpt"), {}), (path, {"allow_unhealthy": True})):
        with pytest.warns(ckpt.CheckpointWarning, match=f"{name} holds NaN"):
            ckpt.save(place, state, **options)
    assert path.read_bytes() == path.with_name("new.ckpt").read_bytes()
