"""A run's bookkeeping. Read run.py; the other files are its parts."""
