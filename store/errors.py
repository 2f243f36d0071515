"""The errors that reach users. Each message says what is wrong, where, and how to mend it."""


class TermyardError(Exception):
    """The base of every error that termyard raises on purpose."""


class InputError(TermyardError):
    """A file, flag or argument that the user gave cannot be used."""


class LogError(InputError):
    """The log cannot be opened, read or written."""


def first_error(error: BaseException) -> BaseException:
    """The first real error inside the nested groups that task groups raise."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
