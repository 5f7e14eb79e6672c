"""The examples in the README and docs/ run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra.core.global_hydra import GlobalHydra

from sgdstudy.cli import reproduce, train, tune

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ELSEWHERE = ("cluster=slurm", "benchmark.py")  # Their own tests cover Slurm, and timings are never tested.
BRIEF = {
    "train": ["steps=20", "seeds=2", "report=false", "logger=none"],
    "tune": ["seeds=2"],
    "reproduce": ["experiment=remedies", "experiment.passes=2"],
}


def run_command(line):
    """The command as written, cut down to a few steps."""
    _, script, *arguments = shlex.split(line, comments=True)
    name = Path(script).stem
    if name == "reproduce" and not arguments:  # test_experiments.py runs each one.
        return
    kept = [each for each in arguments if each.partition("=")[0] not in {b.partition("=")[0] for b in BRIEF[name]}]
    try:
        assert {"train": train, "reproduce": reproduce, "tune": tune}[name].dispatch([*kept, *BRIEF[name]]) == 0, line
    finally:
        GlobalHydra.instance().clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link

    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)).round(3), columns=["a", "b", "c"])
    table.assign(y=(table["a"] > table["b"] / 2).astype(int)).to_csv("mine.csv", index=False)
    table.assign(species=np.where(table["a"] > 0, "Adelie", "Gentoo")).to_csv("penguins.csv", index=False)
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(code, page.name, "exec"), {"__name__": __name__})
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("python scripts/") and not any(word in line for word in ELSEWHERE):
                run_command(line)
