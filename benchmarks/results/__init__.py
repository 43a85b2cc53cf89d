"""The manual's tables and figure of results, from the stored runs."""
