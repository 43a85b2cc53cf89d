"""Our own methods, each in one file, and the trainer that runs them. base.py has the interface."""
