"""Finding a benchmark's questions within other text, by their runs of words (n-grams)."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from mmprep.format.measures import SampleText, words_of
from mmprep.sample import Media

_RUN = 8
_LEAST_WITH_MEDIA = 13
"""Words. A shorter question about a picture is asked of many other pictures too."""
_COMMON = 4
"""A run that more of a benchmark's samples have, or over a fifth of a few, is an instruction."""
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")

WordRun = tuple[str, ...]


def _words(text: str) -> list[str]:
    """
    >>> _words("What's  2+2? 猫です")
    ['what', 's', '2', '2', '猫', 'で', 'す']
    """
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _runs(words: list[str]) -> list[WordRun]:
    return list(zip(*(words[start:] for start in range(_RUN)), strict=False))


class QuestionIndex:
    """A question is a user's turn, or a document's text. Answers are no part of it."""

    def __init__(self, samples: Iterable[tuple[int, SampleText]]) -> None:
        asked, uses = list[tuple[int, bool, list[WordRun]]](), Counter[WordRun]()
        count = 0
        for number, text in samples:
            count += 1
            shows = any(isinstance(part, Media) for turn in text.turns() for part in turn.content)
            turns = [turn for turn in text.messages if turn.role in ("user", "document")]
            own = [_runs(_words(words_of(turn))) for turn in turns]
            uses.update({run for runs in own for run in runs})
            asked += [(number, shows, runs) for runs in own]
        self.questions: list[tuple[int, int, bool]] = []
        """Each one's sample, its number of runs, and whether only all of them count."""
        self._holders: dict[WordRun, list[int]] = defaultdict(list)
        seen, most = set[frozenset[WordRun]](), max(1, min(_COMMON, count // 5))
        for number, shows, runs in asked:
            common = [uses[run] > most for run in runs]
            # Nor do runs count that reach into an instruction, which a copy may lack.
            kept = frozenset(
                run
                for n, run in enumerate(runs)
                if not any(common[max(0, n - _RUN + 1) : n + _RUN])
            )
            if whole := not kept and not shows:  # Problems of one template, with other numbers.
                kept = frozenset(runs)
            if len(kept) > (_LEAST_WITH_MEDIA - _RUN) * shows and kept not in seen:
                seen.add(kept)
                for run in kept:
                    self._holders[run].append(len(self.questions))
                self.questions.append((number, len(kept), whole))

    @staticmethod
    def runs_in(text: SampleText) -> list[WordRun]:
        said = (
            words for turn in text.turns() for words in (turn.reasoning_content, words_of(turn))
        )
        return _runs(_words(" ".join(filter(None, said))))

    def best(self, runs: list[WordRun]) -> tuple[int, float] | None:
        """The sample of the question of which these runs hold the largest share, and that share."""
        hits = Counter(n for run in self._holders.keys() & runs for n in self._holders[run])
        shares = []
        for question, count in hits.items():
            sample, size, whole = self.questions[question]
            if count == size or not whole:
                shares.append((-count / size, sample))
        return (min(shares)[1], -min(shares)[0]) if shares else None
