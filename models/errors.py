"""The one error that model builders raise for a name that they do not know."""


class UnknownName(LookupError):
    def __init__(self, message: str, name: str, choices: list[str]) -> None:
        super().__init__(message)
        self.name, self.choices = name, choices
