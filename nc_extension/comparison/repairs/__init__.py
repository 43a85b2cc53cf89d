"""The ways to make one set of weights for the old and the new task, and the choice among them."""
