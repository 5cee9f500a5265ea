"""The notes by which the parts tell the manifest of their documents' roles and loss weights."""

from collections.abc import Mapping, Sequence

from msgspec import UNSET, UnsetType

from mmprep.format.encoded import EncodedDocument
from mmprep.format.manifest import LOSS_WEIGHTS, ROLES, Counts, File
from mmprep.format.roles import PAIR, PLAIN, PROMPT, VERDICTS

_NOTE_OF = {role: f"document with the role {role!r}" for role in (*PAIR, *VERDICTS, PROMPT)}
_WEIGHTED = "document with loss weights"


def role_notes(encoded: EncodedDocument) -> list[str]:
    (document,) = encoded.meta.documents
    notes = [_NOTE_OF[document.role]] if document.role else []
    return notes + [_WEIGHTED] * document.is_weighted


def roles_from(
    notes: Mapping[str, int], parts: Sequence[File], counts: Counts
) -> tuple[dict[str, int] | UnsetType, list[str]]:
    """The manifest's `roles`, and what it `requires` for those and for the weights."""
    roles = {role: notes[note] for role, note in _NOTE_OF.items() if note in notes}
    if plain := sum(part.count or 0 for part in parts) - sum(roles.values()):
        roles = {PLAIN: plain} | roles
    weights = [LOSS_WEIGHTS] * (_WEIGHTED in notes)
    return (UNSET, weights) if roles in ({}, {PLAIN: counts.kept}) else (roles, [ROLES, *weights])
