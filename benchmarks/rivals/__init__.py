"""er_keep against its rivals, with no buffer. See docs/er-keep-results.md."""
