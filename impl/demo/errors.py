"""The one exception that the commands turn into a message."""


class InputError(Exception):
    """Something that the user can put right. The message names the cause."""
