"""er_keep against its rivals, with no buffer. docs/rivals.md has the method and the results."""
