"""The MkDocs hooks that turn the Markdown files, as they read in the repository, into a site."""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

ARITHMATEX = re.compile(r'<div class="arithmatex">\s*\\\[(.*?)\\\]\s*</div>', re.DOTALL)
LINK_TO_CODE = re.compile(r"\]\(((?:\.\./)*)(examples/\w+\.py|CITATION\.cff)\)")


def on_files(files: Files, config: Any) -> Files:
    """Add the README as the home page, and a page for each file of code that the manual links."""
    root = Path(config.config_file_path).parent
    readme = (root / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for path in [*sorted(root.glob("examples/*.py")), root / "CITATION.cff"]:
        name = path.relative_to(root).as_posix()
        language = "python" if path.suffix == ".py" else "yaml"
        page = f"# `{name}`\n\n```{language}\n{path.read_text(encoding='utf-8')}```\n"
        files.append(File.generated(config, f"{name}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point links to code at its pages, which are one folder nearer than the code itself."""

    def to_page(link: re.Match[str]) -> str:
        return f"]({link[1].removeprefix('../')}{link[2]}.md)"

    return LINK_TO_CODE.sub(to_page, markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Render the formulas as MathML, which browsers show without a script or a network."""
    return ARITHMATEX.sub(lambda tex: convert(html.unescape(tex[1]), display="block"), content)
