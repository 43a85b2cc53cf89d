"""The MkDocs hooks that turn the Markdown files, as they read in the repository, into a site."""

import html
import re
from pathlib import Path
from typing import Any

import pandas as pd
from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

ARITHMATEX = re.compile(r'<div class="arithmatex">\s*\\\[(.*?)\\\]\s*</div>', re.DOTALL)
LINK_TO_CODE = re.compile(
    r"\]\(((?:\.\./)*)(examples/\w+\.py|benchmarks/[\w/]+\.(?:csv|md)|CITATION\.cff)\)"
)
LINKED = ("examples/*.py", "benchmarks/**/*.csv", "benchmarks/**/*.md", "CITATION.cff")
LANGUAGES = {".py": "python", ".cff": "yaml"}


def on_files(files: Files, config: Any) -> Files:
    """Add the README, the changelog, and a page for each other file that the manual links."""
    root = Path(config.config_file_path).parent
    for source, name in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (root / source).read_text(encoding="utf-8")
        files.append(File.generated(config, name, content=text.replace("](docs/", "](")))
    for path in sorted(path for pattern in LINKED for path in root.glob(pattern)):
        name = path.relative_to(root).as_posix()
        files.append(File.generated(config, f"{name}.md", content=_as_page(path, name)))
    return files


def _as_page(path: Path, name: str) -> str:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text.replace("../docs/", "../")
    if path.suffix == ".csv":
        cells = pd.read_csv(path, dtype=str, keep_default_na=False)
        table = cells.to_html(index=False, border=0, justify="left")
        unstyled = table.replace(
            ' class="dataframe"', "", 1
        )  # the theme skips a table with a class
        return f"# `{name}`\n\n{unstyled}\n"
    return f"# `{name}`\n\n```{LANGUAGES[path.suffix]}\n{text}```\n"


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point links to code at its pages, which are one folder nearer than the code itself."""

    def to_page(link: re.Match[str]) -> str:
        return f"]({link[1].removeprefix('../')}{link[2]}.md)"

    return LINK_TO_CODE.sub(to_page, markdown).replace("](../CHANGELOG.md", "](CHANGELOG.md")


def on_page_content(content: str, **_: Any) -> str:
    """Render the formulas as MathML, which browsers show without a script or a network."""
    return ARITHMATEX.sub(lambda tex: convert(html.unescape(tex[1]), display="block"), content)
