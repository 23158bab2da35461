"""The exceptions that Lowwater raises."""


class BudgetError(RuntimeError):
    """No plan was found within the budget. `least_bytes` is the least budget that works."""

    def __init__(self, message: str, least_bytes: int) -> None:
        super().__init__(message, least_bytes)
        self.least_bytes = least_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class UnplannableError(ValueError):
    """A model has values without a fixed size, or an operator that no back end takes alone."""


class CaptureError(RuntimeError):
    """The step does something that cannot be kept right, or within a budget."""


def headline(error: Exception) -> str:
    """The first line of a library's error, to quote as the cause of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
