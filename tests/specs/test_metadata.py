"""The Python package and the C++ library, each held to the cases of specs/metadata.md."""

import argparse
import collections
import json
import pathlib

import assemble
import pytest
from support import cli
from support.package import ckpt
from support.runs import TINY, step_file, train

torch = cli.need_module("torch")
from support.torch_models import assert_same, np  # noqa: E402

pytestmark = pytest.mark.frameworks
CASES = cli.json_lines((cli.ROOT / "specs/conformance/values.jsonl").read_text())
MODULES = {"argparse": argparse, "collections": collections, "pathlib": pathlib, "numpy": np, "torch": torch}


def manifest_of(path):
    data = path.read_bytes()
    return json.loads(data[40 : 40 + int.from_bytes(data[16:24], "little")])


@pytest.mark.parametrize("case", CASES, ids=[case["python"] for case in CASES])
def test_a_value_has_its_two_encodings_and_comes_back_from_both(tmp_path, case):
    value, exported = (eval(text, dict(MODULES)) for text in (case["python"], case.get("exported", case["python"])))
    ours, theirs, converted = (tmp_path / name for name in ("ours.ckpt", "theirs.pt", "converted.ckpt"))
    ckpt.save(ours, {"x": value})
    torch.save({"x": exported}, theirs)
    cli.ckpt("convert", theirs, converted)
    assert manifest_of(ours)["metadata"] == ["map", "tree", ["map", "x", case["package"]]]
    assert manifest_of(converted)["metadata"] == ["map", "torch", ["map", "x", case["pickle"]]]
    assert_same(ckpt.load(ours)["x"], exported if "TorchVersion" in case["python"] else value)
    for path in (ours, converted):
        cli.ckpt("convert", path, tmp_path / "back.pt", "--force")
        assert_same(torch.load(tmp_path / "back.pt", weights_only=False)["x"], exported)
    for path in (theirs, converted, tmp_path / "back.pt"):
        assert_same(ckpt.load(path, tree=True)["x"], exported)


def test_the_cases_and_the_page_have_every_tag_that_the_package_writes():
    from ckpt._tree import BUILDERS

    page = (cli.ROOT / "specs/metadata.md").read_text()
    for tag in BUILDERS.keys() - {"detached"}:  # which is in no file
        assert f"`{tag}(" in page
        assert tag == "torch.Parameter" or f'"tagged", "{tag}"' in json.dumps(CASES)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, lambda items: collections.defaultdict(list, items)])
@pytest.mark.parametrize("save", [ckpt.save, lambda path, tree: torch.save(tree, path)], ids=["package", "pickle"])
def test_both_languages_see_into_every_kind_of_dict(tmp_path, kind, save):
    saved, fresh = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    save(tmp_path / "file", kind({"losses": torch.ones(4), "net": kind(saved.state_dict().items())}))
    roles = {one["name"]: one["role"] for one in cli.inspect(tmp_path / "file")["storages"]}
    assert roles == {"weight": "frozen", "bias": "frozen", "losses": "state"}
    ckpt.load(tmp_path / "file", fresh)
    assert_same(fresh.state_dict(), saved.state_dict())


TREE = ["map", "w", ["ref", "w"]]


@pytest.mark.parametrize(
    ("metadata", "origin"),
    [
        (["map", "torch", TREE], "torch"),
        (["map", "extra", 1, "tree", TREE], "tree"),
        (["map", "reset_moments", ["list"], "hf", ["map", "a.bin", ["map", "torch", TREE]]], "hf"),
        (["map", "safetensors", None], "safetensors"),
        (["map", "trainer", None, "model", ["map", "arch", "gpt2"]], "trainer"),
        (["map", "padded_vocab_size", 128], "llmc"),
        (["map", "torch", "2.5", "general.architecture", "llama"], "gguf"),
        (["map", "torch", "2.5"], "other"),
        (["map", "tree", ["map", "depth", 3]], "other"),
        (["map", "hf", True, "epoch", 3], "other"),
        (["map", "safetensors", "0.4"], "other"),
        (7, "other"),
    ],
)
def test_an_origin_follows_from_the_form_and_not_from_the_first_key(tmp_path, metadata, origin):
    (tmp_path / "a.ckpt").write_bytes(assemble.checkpoint(assemble.manifest(assemble.storage(), metadata=metadata)))
    assert ckpt._native.open(tmp_path / "a.ckpt", True, None, None)[0].origin == origin
    if origin == "other":
        cli.ckpt("convert", tmp_path / "a.ckpt", tmp_path / "a.pt")
        assert torch.load(tmp_path / "a.pt")["model"]["w"].shape == (3,)


def test_a_feature_bit_is_set_only_where_it_is_needed(tmp_path, text):
    model = torch.nn.Linear(2, 3)
    tree = {"model": model.state_dict(), "optimizer": torch.optim.Adam(model.parameters()).state_dict()}
    for content, expected in ((tree, 2), (tree["model"], 0), (model, 0)):
        ckpt.save(tmp_path / "a.ckpt", content)
        assert cli.features(tmp_path / "a.ckpt") == expected
    train(tmp_path / "run", *TINY, "--train", text, "--steps", 1, env={"CKPT_ISA": "baseline"})
    assert cli.features(step_file(tmp_path / "run", 1)) == 4
