import re
import struct

import pytest
from support.cli import ROOT, cat, ckpt, flip, inspect, validate
from support.runs import marker, step_file, steps


def test_every_command_has_examples():
    names = re.findall(r"^  (\w+) ", ckpt("--help").stdout.split("Commands:")[1].split("\n\n")[0], re.M)
    assert {"layout", "inspect", "validate", "cat", "latest", "rollback", "train", "bench"} <= set(names)
    for name in names:
        assert f"ckpt {name} " in ckpt(name, "--help").stdout.split("Examples:")[1]
    lines = r"ckpt \d+\.\d+\.\d+\nformat version: 1\ninstruction set: baseline\nMPI: .+\nS3: libcurl \d.+\n"
    assert re.fullmatch(lines, ckpt("--version", env={"CKPT_ISA": "baseline"}).stdout)


@pytest.mark.parametrize("arguments", [[], ["frobnicate"], ["inspect"], ["cat", "a", "b", "--field", "third"]])
def test_wrong_usage_exits_2(arguments):
    assert ckpt(*arguments, code=2).stderr


def test_the_specification_lists_every_code_once_with_its_exit_status():
    status = {"rejected": "1", "usage": "2", "system": "3"}
    declared = re.findall(r"X\((\w+), (\w+)\)", (ROOT / "format/base/error.h").read_text())
    listed = re.findall(r"^\| `(\w+)` \| (\d) \|", (ROOT / "specs/codes.md").read_text(), re.M)
    assert sorted(listed) == sorted((code, status[fault]) for code, fault in declared)


def test_inspect_has_the_keys_that_scripts_rely_on(finished):
    summary = inspect(finished)
    assert (summary["format"], summary["step"], summary["groups"][0]["lr"]) == ("ckpt", 30, 3e-4)
    expected = {"name": "wte.weight", "role": "trainable", "dtype": "f32", "shape": [257, 48]}
    assert (
        summary["storages"][0].items() >= (expected | {"aliases": ["lm_head.weight"], "step": 30, "group": 0}).items()
    )


def test_inspect_gives_totals_first_and_folds_layers(finished):
    shown = ckpt("inspect", finished).stdout
    assert re.search(r"step 30.*trainable +28 tensors.*h\.\{0-1\}\.attn\.c_attn\.weight +2 .*\[144, 48\]", shown, re.S)
    assert "h.1.attn.c_attn.weight" in ckpt("inspect", finished, "--all").stdout


def test_cat_gives_a_field_by_name_or_alias(finished):
    weights = cat(finished, "lm_head.weight")
    assert len(weights) == 257 * 48 * 4
    assert weights == cat(finished, "wte.weight") != cat(finished, "wte.weight", "first-moment")
    assert min(struct.unpack("<48f", cat(finished, "ln_f.bias", "second-moment"))) > 0
    assert "NoSuchField" in ckpt("cat", finished, "wte", code=1).stderr


def test_a_damaged_field_is_named_and_never_handed_out(run):
    path = step_file(run, 30)
    offset = path.read_bytes().index(cat(path, "h.1.mlp.c_fc.weight", "second-moment"))
    flip(path, offset + 100)
    *older, report = validate(run, code=1)
    assert [(r["ok"], r["integrity"]) for r in [*older, report]] == [(True, "verified")] * 2 + [(False, "damaged")]
    [problem] = report["problems"]
    expected = {"code": "DigestMismatch", "name": "h.1.mlp.c_fc.weight", "field": "second-moment", "offset": offset}
    assert problem.items() >= expected.items()
    assert ckpt("cat", path, "h.1.mlp.c_fc.weight", "--field", "second-moment", code=1).stdout == ""
    assert len(cat(path, "h.1.mlp.c_fc.weight")) == 4 * 48 * 48 * 4
    shown = ckpt("validate", run, code=1).stdout
    assert "The other 83 fields are intact" in shown
    assert "Step 20 is the newest that verifies" in shown
    assert ckpt("latest", run).stdout == f"{step_file(run, 20)}\n"


def test_validate_reports_every_path_and_exits_with_the_highest_code(run, tmp_path):
    whole = step_file(run, 10).read_bytes()
    cases = {
        "Truncated": whole[:-1],
        "TrailingBytes": whole + b"\0",
        "EmptyFile": b"",
        "LfsPointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        "HtmlPage": b"\n<!DOCTYPE HTML>\n<title>Sign in</title>",
    }
    for code, data in cases.items():
        (tmp_path / code).write_bytes(data)
    paths = [tmp_path / code for code in cases]
    assert [report["problems"][0]["code"] for report in validate(*paths, code=1)] == list(cases)
    assert [report["ok"] for report in validate(tmp_path / "absent", paths[0], run, code=3)] == [False] * 2 + [True] * 3


def test_a_format_without_checksums_is_never_called_verified(shared):
    [report] = validate(shared / "llmc/model.bin")
    assert (report["ok"], report["integrity"]) == (True, "unchecked")


def test_a_whole_step_without_its_marker_counts_for_readers_as_for_a_resume(run):
    marker(run, 30).rename(run / "DONE_30.tmp")
    assert inspect(run)["step"] == 30
    assert ckpt("latest", run).stdout == f"{step_file(run, 30)}\n"
    assert [report["step"] for report in validate(run)] == [10, 20, 30]
    flip(step_file(run, 30), 50_000)
    assert inspect(run)["step"] == 20
    *_, last = validate(run)
    assert (last["step"], last["warnings"][0]["code"]) == (20, "DigestMismatch")


def test_rollback_refuses_a_step_that_is_absent_or_damaged(run):
    assert "10, 20, 30" in ckpt("rollback", run, 15, code=1).stderr
    flip(step_file(run, 10), 50_000)
    assert "DigestMismatch" in ckpt("rollback", run, 10, code=1).stderr
    assert steps(run) == [10, 20, 30]
