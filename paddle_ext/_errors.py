"""What our checks raise. Any other exception is a bug, or Paddle's own."""


class Refusal(Exception):
    """Bad input, found before anything changed. `_entry.named` puts the op's name before the reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class ArgumentValueError(Refusal, ValueError):
    pass


class ArgumentTypeError(Refusal, TypeError):
    pass


class ArgumentIndexError(Refusal, IndexError):
    pass


class OutOfMemoryError(Refusal, MemoryError):
    pass
