"""The error that model builders raise for bad settings. The harness turns it into a `Refusal`."""


class UnknownName(LookupError):
    """A model, its weights or one of its settings cannot be found or used.

    Args:
        message: What is wrong.
        name: The name that the user gave.
        choices: The valid names, from which the harness suggests the nearest. It may be empty.
    """

    def __init__(self, message: str, name: str, choices: list[str]) -> None:
        super().__init__(message)
        self.name, self.choices = name, choices
