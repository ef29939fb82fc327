"""Grades, and the label that each one stands for."""

import re
from functools import cached_property
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from streamer.errors import Reject
from streamer.records.pairs import Label, digest, normalise

MAX_GRADES = 10
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def grade_text(value: object) -> object:
    """A number is the grade that it spells."""
    return f"{value:g}" if type(value) in (int, float) else value


def grade_key(value: object) -> str:
    """People change a grade's case, and spreadsheets turn 3 into 3.0."""
    return re.sub(r"\.0*$", "", normalise(str(value)))


Grade = Annotated[str, Field(max_length=40, pattern=r"^-?\w([\w .+/-]*[\w+])?$"), BeforeValidator(grade_text)]


class Scale(BaseModel):
    """It is false when it has no grades."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    relevant: tuple[Grade, ...] = ()
    irrelevant: tuple[Grade, ...] = ()
    meanings: dict[str, str] = {}

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        named = self.relevant + self.irrelevant
        if (named or self.meanings) and not (self.relevant and self.irrelevant and len(named) <= MAX_GRADES):
            raise ValueError(f"give 2 to {MAX_GRADES} grades, with at least one in relevant and one in irrelevant")
        if len(self._by_key) < len(named):
            raise ValueError("a grade is named twice")
        if unknown := [name for name in self.meanings if not self.find(name)]:
            raise ValueError(f"meanings has '{unknown[0]}', and the grades are {', '.join(named)}")
        return self

    def __bool__(self) -> bool:
        return bool(self.relevant)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {grade_key(grade): grade for grade in self.relevant + self.irrelevant}

    @cached_property
    def grades(self) -> tuple[str, ...]:
        """The best first: words as they were listed, and numbers by their size."""
        named = self.relevant + self.irrelevant
        if not named or not all(map(_NUMBER.fullmatch, named)):
            return named
        return tuple(sorted(named, key=float, reverse=float(self.relevant[0]) > float(self.irrelevant[0])))

    @cached_property
    def split_key(self) -> str | None:
        """A hash of how the grades are split between relevant and irrelevant."""
        return digest(*sorted(map(grade_key, self.relevant)))[:8] if self else None

    def find(self, text: object) -> str | None:
        return None if text is None else self._by_key.get(grade_key(text))

    def require(self, text: object) -> str:
        if grade := self.find(text):
            return grade
        raise Reject("invalid", f"grade: '{str(text)[:40]}' is unknown; the grades are {', '.join(self.grades)}")

    def side(self, grade: str) -> Label:
        return "relevant" if grade in self.relevant else "irrelevant"

    def on(self, side: Label) -> list[str]:
        return [grade for grade in self.grades if self.side(grade) == side]

    def meaning(self, grade: str) -> str | None:
        return next((text for name, text in self.meanings.items() if self.find(name) == grade), None)
