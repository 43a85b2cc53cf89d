"""The tables and figures of docs/results.md, from the summaries in results/."""
