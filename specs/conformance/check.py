"""Checks a reader against the corpus: `check.py COMMAND...` runs `COMMAND... validate --json FILE` for each case."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SYSTEM_FAULTS = ("NewerVersion", "NewerFeature")


def mistake(command: list[str], case: dict[str, Any]) -> str | None:
    done = subprocess.run([*command, "validate", "--json", str(HERE / case["file"])], capture_output=True, check=False)
    try:
        reports = [json.loads(line) for line in done.stdout.splitlines()]
        codes = [problem["code"] for report in reports for problem in report["problems"]]
        found = (codes[0] if codes else None, bool(reports) and all(report["ok"] for report in reports))
    except (ValueError, KeyError, TypeError):
        return f"{case['file']}: the output is not a report: {done.stdout[:200]!r}"
    code = case["code"]
    status = 0 if code is None else 3 if code in SYSTEM_FAULTS else 1
    if (*found, done.returncode) == (code, code is None, status):
        return None
    return (
        f"{case['file']}: expected {code} and exit {status} by rule {case['rule']}; "
        f"got {found[0]}, ok {found[1]} and exit {done.returncode} {done.stderr.decode(errors='replace')[-200:]}"
    )


def main(command: list[str]) -> int:
    if not command:
        print(__doc__, file=sys.stderr)
        return 2
    cases = [json.loads(line) for line in (HERE / "cases.jsonl").read_text().splitlines()]
    with ThreadPoolExecutor(4) as pool:
        mistakes = [found for found in pool.map(lambda case: mistake(command, case), cases) if found]
    print(*mistakes, f"{len(cases) - len(mistakes)} of {len(cases)} cases pass", sep="\n")
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
