import re

import pytest
from support import cli
from support.package import python
from support.runs import steps

pytestmark = pytest.mark.frameworks


def test_the_readmes_example_runs_as_written_and_again(tmp_path):
    cli.need_module("torch")
    [example] = re.findall(r"```python\n(.*?)```", (cli.ROOT / "README.md").read_text(), re.S)
    for _ in range(2):
        python("-c", example, cwd=tmp_path)
        assert steps(tmp_path / "runs/a") == [800, 900, 1000]
