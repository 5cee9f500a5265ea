"""Pairing lhotse's files of supervisions with their files of recordings."""

import os.path
from collections.abc import Callable, Iterator, Sequence

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.ingest.readers import lhotse
from mmprep.ingest.readers.base import AnnotationFile

OpenAnnotations = Callable[[str, str, tuple[str, ...]], AnnotationFile]
"""Given a file's name, its path and its media roots."""
_COUNTERPARTS = {"recordings": "supervisions", "supervisions": "recordings"}


def with_recordings(
    sources: Sequence[AnnotationFile], open_file: OpenAnnotations
) -> Iterator[AnnotationFile]:
    """lhotse's supervisions take their recordings: the file of the like name, or else those
    that are named too. Either file of a pair may be the one that is named."""
    kinds = {source.name: source.half for source in sources}
    given = [source for source in sources if kinds[source.name] == "recordings"]
    alone = {name: kind for name, kind in kinds.items() if kind}
    for source in sources:
        if not (kind := kinds[source.name]):
            yield source
            continue
        if (cuts := _renamed(source.name, kind, "cuts")) in kinds and cuts != source.name:
            raise SettingsError(
                f"{cuts} and {source.name} hold the same sounds; name only the cuts, or only "
                "the supervisions"
            )
        other = _counterpart(source, kind, sources, open_file)
        if kind == "supervisions" and (other or given):
            files = [source, other] if other else [source, *given]
        elif other and other.name not in kinds:
            files = [other, source]
        else:
            continue
        yield lhotse.joined(files[0], files[1:])
        for file in files:
            alone.pop(file.name, None)
    for name, kind in alone.items():
        raise SettingsError(
            f"{name} holds lhotse's {kind}; name the file of their {_COUNTERPARTS[kind]} too"
        )


def _counterpart(
    source: AnnotationFile, kind: str, sources: Sequence[AnnotationFile], open_file: OpenAnnotations
) -> AnnotationFile | None:
    name = _renamed(source.name, kind, _COUNTERPARTS[kind])
    other = next((other for other in sources if other.name == name), None)
    if not other and source.name == source.stream.path and storage.file_size(name):
        other = open_file(name, name, source.roots)
    return other if other and other.half == _COUNTERPARTS[kind] else None


def _renamed(path: str, old: str, new: str) -> str:
    folder, name = os.path.split(path)
    return storage.join(folder, name.replace(old, new))
