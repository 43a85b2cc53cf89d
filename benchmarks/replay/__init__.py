"""er_keep against replay methods, and without each of its parts. See docs/er-keep-results.md."""
