"""Variants x games x seeds, here or on Slurm. Start reading at main.py."""
