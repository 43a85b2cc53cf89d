"""What the runs show, in words: the diagnosis, the advice, the rankings and the caveats."""
