"""Errors, named for the response that they need. No message holds a secret or a user's text."""


class Stop(Exception):
    """A person must act. The message names the cause and the fix."""


class Reject(Exception):
    """This one record is at fault: dead-letter it, or report its line, and go on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class AskAgain(Reject):
    """The LLM's answer names no clear label. Ask a bounded number of times, then reject."""

    def __init__(self, detail: str, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        super().__init__("unreadable_answer", detail)
        self.prompt_tokens, self.completion_tokens = prompt_tokens, completion_tokens  # it is billed all the same


class Retry(Exception):
    """The LLM server failed, through no fault of the event. Try again, however long it takes."""

    def __init__(self, reason: str, wait_seconds: float = 0.0) -> None:
        super().__init__(reason)
        self.reason = reason
        self.wait_seconds = wait_seconds


class Pause(Retry):
    """Every call would fail the same way (a bad key, no quota). Hold them all, and probe."""
