"""The README's example prints what the README shows."""

import re
from pathlib import Path


def test_the_example_and_its_output(capsys):
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    code, output = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == output
