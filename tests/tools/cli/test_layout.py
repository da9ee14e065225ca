import json
import math
import random

import pytest
from support.cli import ckpt, json_lines

WIDTHS = {"u8": 1, "bf16": 2, "f32": 4, "f64": 8, "c128": 16}
PLAN = {"storages": [{"name": "w", "role": "trainable", "dtype": "f32", "shape": [3, 5]}]}


def derive(plans):
    done = ckpt("layout", "-", "--json", input="\n".join(map(json.dumps, plans)), code=None)
    results = json_lines(done.stdout)
    assert done.returncode == (0 if all(result["accepted"] for result in results) else 1), done.stderr
    return results


def reference(plan):
    """The derivation in unbounded integers: the extent, or the stage, code and ordinal."""

    def align(offset):
        return -(-offset // 64) * 64

    cursor = plan["cursor"]
    for ordinal, storage in enumerate(plan["storages"]):
        elements = math.prod(storage["shape"])
        size = elements * WIDTHS[storage["dtype"]]
        checks = [("ElementCount", elements), ("Alignment", align(cursor)), ("ByteCount", size)]
        cursor = align(cursor) + size
        for name, value in [*checks, ("ParameterExtent", cursor)]:
            if value >= 2**64:
                return "parameters", name + "Overflow", ordinal
    for ordinal, storage in enumerate(s for s in plan["storages"] if s["role"] == "trainable"):
        size = 4 * math.prod(storage["shape"])
        after = align(cursor) + size
        checks = [("Alignment", align(cursor)), ("ByteCount", size), ("LearnerMomentExtent", after)]
        cursor = align(after) + size
        for name, value in [*checks, ("Alignment", align(after)), ("LearnerMomentExtent", cursor)]:
            if value >= 2**64:
                return "moments", name + "Overflow", ordinal
        if size > 4 * 2**53:
            return "moments", "MomentDomainTooLarge", ordinal
    return cursor


def test_all_worked_cases_agree(shared):
    cases = json_lines((shared / "layout-cases.jsonl").read_text())
    assert len(cases) == 80
    assert derive([case["plan"] for case in cases]) == [case["result"] for case in cases]


def test_random_plans_near_every_edge_agree_with_unbounded_arithmetic():
    rng = random.Random(1)

    def dimension():
        return (
            rng.randrange(20) if rng.random() < 0.8 else 2 ** rng.choice([32, 53, 60, 61, 62, 63]) + rng.randint(-2, 1)
        )

    def storage(index):
        role, dtype = rng.choice(["trainable", "trainable", "frozen", "state"]), rng.choice(list(WIDTHS))
        return {
            "name": f"t{index}",
            "role": role,
            "dtype": dtype,
            "shape": [dimension() for _ in range(rng.randrange(3))],
        }

    plans = [
        {
            "cursor": rng.choice([0, 2**64 - rng.randint(1, 2000)]),
            "storages": [storage(i) for i in range(rng.randrange(5))],
        }
        for _ in range(5000)
    ]
    got = [r["extent"] if r["accepted"] else (r["stage"], r["code"], r["ordinal"]) for r in derive(plans)]
    assert got == [reference(plan) for plan in plans]
    assert len({outcome[:2] for outcome in got if isinstance(outcome, tuple)}) == 8


def test_a_plan_may_be_saved_as_editors_do(tmp_path):
    (tmp_path / "plan.json").write_text("\ufeff" + json.dumps(PLAN, indent=2) + "\n\n", newline="\r\n")
    assert json_lines(ckpt("layout", tmp_path / "plan.json", "--json").stdout) == derive([PLAN])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"shape": [-1]}, "MalformedPlan"),
        ({"shape": [2**64]}, "MalformedPlan"),
        ({"shape": [1] * 17}, "RankTooLarge"),
        ({"dtype": "float32"}, "UnknownDType"),
        ({"role": "weight"}, "UnknownRole"),
        ({"name": ""}, "InvalidName"),
        ({"name": "w"}, "DuplicateName"),
        ({"shapes": []}, "MalformedPlan"),
    ],
)
def test_a_wrong_plan_is_refused_with_its_number(change, code):
    wrong = {"storages": [*PLAN["storages"], PLAN["storages"][0] | {"name": "v"} | change]}
    done = ckpt("layout", "-", input=json.dumps(PLAN) + json.dumps(wrong), code=1)
    assert f"{code}: plan 2:" in done.stderr
