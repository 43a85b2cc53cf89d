"""python -m manual: write the manual's generated pages again from the code."""

from manual import DOCS
from manual.api_page import api_page
from manual.flags_page import flags_page

PAGES = {"flags.md": flags_page, "api-reference.md": api_page}

if __name__ == "__main__":
    for name, make_page in PAGES.items():
        (DOCS / name).write_text(make_page(), encoding="utf-8")
        print(f"Wrote docs/{name}.")
