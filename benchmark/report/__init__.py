"""From run folders to the tables, figures and method text of a paper. Start reading at main.py."""
