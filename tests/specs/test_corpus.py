import hashlib
import re
import subprocess
import sys

import generate
import pytest
from support.cli import CKPT, ROOT, json_lines

SPECS = ROOT / "specs"
CORPUS = SPECS / "conformance"
CASES = json_lines((CORPUS / "cases.jsonl").read_text())


def check(*command):
    return subprocess.run([sys.executable, CORPUS / "check.py", *command], capture_output=True, text=True)


def files_in(folder, *patterns):
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in found}


@pytest.mark.parametrize("command", [[CKPT], [sys.executable, SPECS / "reader.py"]], ids=["ckpt", "second reader"])
def test_a_reader_passes_the_corpus(command):
    done = check(*command)
    assert (done.stdout, done.returncode) == (f"{len(CASES)} of {len(CASES)} cases pass\n", 0)


def test_a_reader_that_accepts_everything_passes_only_the_valid_cases():
    done = check("sh", "-c", """echo '{"ok":true,"problems":[]}'""")
    valid = sum(case["code"] is None for case in CASES)
    assert (done.stdout.splitlines()[-1], done.returncode) == (f"{valid} of {len(CASES)} cases pass", 1)


def test_the_generator_gives_the_committed_files(tmp_path):
    generate.main(tmp_path)
    assert files_in(tmp_path, "**/*") == files_in(CORPUS, "cases.jsonl", "valid/**/*", "invalid/**/*")
    assert len({case["file"] for case in CASES}) == len(CASES)


def test_the_valid_files_are_frozen():
    frozen = dict(reversed(line.split()) for line in (CORPUS / "frozen.sha256").read_text().splitlines())
    assert files_in(CORPUS, "valid/**/*") == frozen


def test_every_rule_has_a_case_with_its_code():
    text = "".join(page.read_text() for page in SPECS.glob("*.md"))
    rules = dict(re.findall(r"^\| ([DFHR]\d+[a-z]?) \| [^|]+ \| ([^|]+) \|", text, re.M))
    invalid = [case for case in CASES if case["code"]]
    assert {case["rule"] for case in invalid} == set(rules)
    for case in invalid:
        assert rules[case["rule"]].startswith((f"`{case['code']}`", "its code")), case
        assert case["file"].startswith(f"invalid/{case['rule']}_")
