"""Why a match cannot be made. The caller adds the names of the file and the model."""

from collections.abc import Mapping, Sequence

LOAD_ANYWAY = "To load it although it differs, pass check=False (--set model.check=false; --no-check to convert)."


class Refusal(Exception):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)
        self.problem, self.advice = problem, advice


class Tie(Refusal):
    """Several readings fit. Each of `choices` is the `rename` that takes one of them.

    The advice shows none of them: they are tried first, and offered only together.
    """

    def __init__(self, problem: str, choices: Sequence[Mapping[str, str]]) -> None:
        super().__init__(problem, "Say which is which with `rename`, from the file's names to the model's.")
        self.choices = choices
