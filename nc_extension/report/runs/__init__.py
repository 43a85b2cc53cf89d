"""Loading run folders, and grouping them by benchmark, method and seed."""
