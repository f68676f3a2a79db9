"""The two errors that reach the user as a message, without a traceback of ours."""


class Refused(Exception):
    """Bad input. The message names the cause and the cure; the exit status is 2."""


class Failed(Exception):
    """The run cannot go on. The exit status is 1."""
