"""Why a match cannot be made. The caller adds the names of the file and the model."""


class Refusal(Exception):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)
        self.problem, self.advice = problem, advice
