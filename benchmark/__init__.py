"""Two packages for users, `grid` and `report`, and beside them the tools that time and stress the scripts.

Each is a command: python -m benchmark.NAME --help. The tools are not in the wheel, so the packages import none of them.
"""
