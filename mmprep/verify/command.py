"""The `verify` command: its checks in order, and its verdict."""

from collections.abc import Callable, Sequence

from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import EncodeManifest, NotFinished, PackManifest, read_any_manifest
from mmprep.jobs.progress import Progress
from mmprep.verify.files import Fault
from mmprep.verify.folder import Verification


def verify(
    folder: str,
    show: Callable[[Fault], None],
    against_processor: int = 0,
    inputs: Sequence[str] = (),
    model: str | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Calls `show` with each fault as it is found. Returns a summary only if all is well."""
    try:
        manifest = read_any_manifest(folder)
    except NotFinished as error:
        raise RunError(str(error)) from None  # Here that is a finding, not wrong usage.
    if (inputs or model) and not against_processor:
        raise SettingsError("--input and --model are for --against-processor N; add it")
    encoded = manifest if isinstance(manifest, EncodeManifest | PackManifest) else None
    if against_processor and not encoded:
        raise SettingsError(
            f"{folder} is not encoded yet; give --against-processor the output of encode or pack"
        )
    for place in inputs:
        read_any_manifest(place)

    checks, faults = Verification(folder, manifest, against_processor, progress), 0
    for fault in checks:
        faults += 1
        show(fault)
    if faults:
        unasked = " Nothing was compared with the processor." * bool(against_processor)
        raise RunError(
            f"{folder} has {faults:,} fault(s); restore the files named, or run the command that "
            f"made it again with --overwrite.{unasked}"
        )
    files = len(manifest.parts + manifest.indexes)
    lines = [f"{folder} is whole: {checks.records:,} {checks.unit} in {files:,} file(s)"]
    if not (encoded and against_processor):
        return lines

    from mmprep.verify.processor.parity import compare_with_processor

    parity = compare_with_processor(checks.folder, encoded, checks.drawn, inputs, model, progress)
    for fault in parity.faults:
        show(fault)
    lines += parity.lines()
    if parity.faults or not parity.compared:
        verdict = "differs from" if parity.faults else "could not be compared with"
        raise RunError("\n".join([f"{folder} {verdict} the processor", *lines]))
    return lines
