"""The MkDocs hooks that turn the Markdown files, as they read in the repository, into a site."""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

ARITHMATEX = re.compile(r'<div class="arithmatex">\s*\\\[(.*?)\\\]\s*</div>', re.DOTALL)
LINK_TO_CODE = re.compile(r"\]\(((?:\.\./)*)(examples/\w+\.py|benchmarks/\w+\.csv|CITATION\.cff)\)")
LANGUAGES = {".py": "python", ".cff": "yaml", ".csv": "text"}


def on_files(files: Files, config: Any) -> Files:
    """Add the README, the changelog, and a page for each other file that the manual links."""
    root = Path(config.config_file_path).parent
    for source, name in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (root / source).read_text(encoding="utf-8")
        files.append(File.generated(config, name, content=text.replace("](docs/", "](")))
    linked = (*root.glob("examples/*.py"), *root.glob("benchmarks/*.csv"), root / "CITATION.cff")
    for path in sorted(linked):
        name, language = path.relative_to(root).as_posix(), LANGUAGES[path.suffix]
        page = f"# `{name}`\n\n```{language}\n{path.read_text(encoding='utf-8')}```\n"
        files.append(File.generated(config, f"{name}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point links to code at its pages, which are one folder nearer than the code itself."""

    def to_page(link: re.Match[str]) -> str:
        return f"]({link[1].removeprefix('../')}{link[2]}.md)"

    return LINK_TO_CODE.sub(to_page, markdown).replace("](../CHANGELOG.md", "](CHANGELOG.md")


def on_page_content(content: str, **_: Any) -> str:
    """Render the formulas as MathML, which browsers show without a script or a network."""
    return ARITHMATEX.sub(lambda tex: convert(html.unescape(tex[1]), display="block"), content)
