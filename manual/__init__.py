"""Tools that generate, check and build the manual. docs/development.md says how to run them."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
