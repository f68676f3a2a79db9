"""Environments. Read vector.py for what a step gives, and task.py for what the flags come to."""
