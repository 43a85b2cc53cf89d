"""The manual against the code, and the script that follows its pages."""

import re
import tomllib

import pytest
from helpers import ROOT

import nc_extension
from manual import DOCS
from manual.__main__ import PAGES
from manual.api_page import SECTIONS
from manual.commands import ManualError, check_output, follow

OUR_DIALECT = re.compile(
    r"(?<![a-z])(mend(s|ed)?|stand.ins?|carr(y|ies|ied)|lends)(?![a-z])"
    r"|(shallow|forgetting|`) less |less the baseline|by.rule|one life|joins the loss",
    re.IGNORECASE,
)


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (DOCS / name).read_text() == PAGES[name](), "run python -m manual"


def test_the_api_page_has_every_public_name():
    listed = {path for paths in SECTIONS.values() for path in paths}
    assert set(nc_extension.__all__) <= listed


def test_the_citation_and_the_changelog_have_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
    assert re.findall("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == version


def texts():
    patterns = ("README.md", "docs/**/*.md", "sweeps/*", "nc_extension/**/*.html")
    patterns += tuple(f"{name}/**/*.py" for name in ("nc_extension", "benchmarks", "examples"))
    return {path: path.read_text() for pattern in patterns for path in ROOT.glob(pattern)}


def test_every_page_that_a_message_or_docstring_names_exists():
    named = {name for text in texts().values() for name in re.findall(r"docs/([\w/-]+\.md)", text)}
    assert "formats.md" in named
    assert [name for name in named if not (DOCS / name).exists()] == []


def test_no_text_has_our_old_words():
    assert [path for path, text in texts().items() if OUR_DIALECT.search(text)] == []


def fenced(language, code):
    return f"```{language}\n{code}\n```\n\n"


SCRIPT = fenced('python title="six.py"', "print('The answer is', 2 * 3.0)")
RUN_IT = fenced("sh", "python six.py")


def follow_text(folder, text):
    (folder / "page.md").write_text(text)
    follow(folder / "page.md", folder)


def test_a_page_is_followed_but_for_what_it_cannot_have(tmp_path, capsys):
    left_out = "<!-- needs: a GPU -->\n" + fenced("sh", "false") + fenced("text", "unseen")
    excerpt = "<!-- excerpt: page.md -->\n" + fenced("python", "python six.py")
    shown = fenced("text", "The answer\nis 6.1")
    follow_text(tmp_path, SCRIPT + RUN_IT + shown + left_out + excerpt + fenced("sh", "touch end"))
    assert (tmp_path / "end").exists()
    assert "Left out, since it needs a GPU: false" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (fenced("sh", "false\ntrue"), "exit status 1"),
        (SCRIPT + RUN_IT + fenced("text", "The answer is 42.0"), "the page shows"),
        (SCRIPT + RUN_IT + fenced("text", "The result is 6.0"), "the page shows"),
        (fenced("python", "print(1)"), "nothing runs this block"),
        ("<!-- excerpt: other.md -->\n" + fenced("python", "print(1)"), "no such line"),
    ],
)
def test_a_page_that_is_wrong_fails(tmp_path, page, cause):
    (tmp_path / "other.md").write_text(SCRIPT)
    with pytest.raises(ManualError, match=cause):
        follow_text(tmp_path, page)


def test_the_parts_of_a_diagnosis_may_be_worded_otherwise_but_not_its_advice():
    shown = "It loses 36.3 points on past tasks: 0.3 in the features.\n  Advice: Wait."
    real = "It loses 36.1 points on past tasks: its features improve.\n  Advice: "
    check_output(shown, real + "Wait.")
    with pytest.raises(ManualError):
        check_output(shown, real + "Hurry.")
