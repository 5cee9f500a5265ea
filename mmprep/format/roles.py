"""What a document is in post-training, and which such documents can be trained together."""

from collections.abc import Collection

PLAIN, PROMPT = "plain", "prompt"
"""A manifest's `roles` count the documents that have no role as `plain`."""
PAIR = ("chosen", "rejected")
VERDICTS = ("desirable", "undesirable")

JUDGED = (*PAIR, *VERDICTS)
"""Their losses compare them with a reference model."""

_KINDS = {
    PLAIN: "plain samples",
    **dict.fromkeys(PAIR, "preference pairs"),
    "desirable": "desirable answers (KTO)",
    "undesirable": "undesirable answers (KTO)",
    PROMPT: "prompts without answers",
}
_ONE_LOSS = ({PLAIN, "desirable"}, {*PAIR}, {*VERDICTS}, {PROMPT})

GROUND_TRUTHS = ("reward_model", "ground_truth", "answer", "solution", "reference_answer")
"""The extras that may hold a prompt's ground truth. The first that it has counts."""


def go_together(roles: Collection[str]) -> bool:
    """Whether one kind of loss serves them all.

    >>> go_together(["plain", "desirable"]), go_together(["plain", "chosen"])
    (True, False)
    """
    return any(served.issuperset(roles) for served in _ONE_LOSS)


def describe_roles(roles: Collection[str]) -> str:
    """
    >>> describe_roles(["rejected", "chosen", "plain"])
    'plain samples and preference pairs'
    """
    return " and ".join(dict.fromkeys(kind for role, kind in _KINDS.items() if role in roles))
