"""How an item's tiles, frames or windows are written into the text."""

from dataclasses import dataclass

from mmprep.chat.segments import Placeholder


@dataclass(frozen=True)
class Markup:
    filler: str
    start: str = ""
    end: str = ""
    separator: str | None = None
    """Between the pieces, if each is written by itself. None makes them one run."""
    label: str = ""
    """Before each piece; {} is its number."""

    def prompt(self, pieces: int) -> str:
        """
        >>> Markup("x", "(", ")", " ", "{}:").prompt(2), Markup("x", "(", ")").prompt(2)
        ('1:(x) 2:(x)', '(x)')
        """
        run = self.start + self.filler + self.end
        if self.separator is None:
            return run
        return self.separator.join(self.label.format(i + 1) + run for i in range(pieces))

    def runs(self, tokens: list[int]) -> list[int]:
        """From the tokens of each piece."""
        return [sum(tokens)] if self.separator is None else tokens

    def placeholder(self, token: str | None = None) -> Placeholder:
        """`token` is what the template writes, if that is not the filler."""
        holds = tuple(filter(None, (self.filler, self.start, self.end)))
        return Placeholder(token or self.filler, holds=holds)
