import inspect
import os
import re
import subprocess
import sys
import types

import pytest

from tests.doc_fragments import SET_UPS, SLOW, Fragment
from tests.support.processes import ROOT, clean_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK_OR_HEADING = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```|^#+ ([^\n]*)", re.M | re.S)


def blocks(language):
    """By `page#heading`, with a number from the second under one heading."""
    found = {}
    for page in PAGES:
        section = page.name
        for indent, marked, code, heading in BLOCK_OR_HEADING.findall(page.read_text()):
            if heading:
                section = f"{page.name}#{'-'.join(re.findall(r'[a-z0-9]+', heading.lower()))}"
            elif marked == language:
                name, number = section, 1
                while name in found:
                    name = f"{section}-{(number := number + 1)}"
                found[name] = re.sub(f"(?m)^{indent}", "", code)
    return found


EXAMPLES, FRAGMENTS = blocks("python"), blocks("py")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    command = [sys.executable, "-W", "error", "example.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in FRAGMENTS],
)
async def test_a_fragment_runs(name, request, tmp_path, monkeypatch):
    assert name in SET_UPS, (
        f"Add a @set_up({name!r}) to tests/doc_fragments.py, or make it a whole `python` example."
    )
    wanted = list(inspect.signature(SET_UPS[name]).parameters)[1:]
    fixtures = {each: request.getfixturevalue(each) for each in wanted}
    for variable in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(variable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "fragment", module := types.ModuleType("fragment"))
    await SET_UPS[name](fragment := Fragment(name, FRAGMENTS[name], module), **fixtures)
    assert fragment.has_run, "The set-up never ran its fragment."


def test_each_set_up_has_its_fragment():
    assert SET_UPS.keys() - FRAGMENTS.keys() == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    paths = [
        ROOT / path for path in re.findall(r"`((?:tests|harness|backends|examples)/[\w/.]*)`", text)
    ]
    assert [target for target in links + paths if not target.exists()] == []
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / link if link else page).read_text(), re.M)
        assert anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
