"""Whether an output is current, from what its folder holds."""

from dataclasses import replace

import pytest

from mmprep.format.manifest import Counts, IngestManifest
from mmprep.jobs.folder import Job
from mmprep.jobs.options import RunOptions
from mmprep.jobs.status import FolderState, status_of

JOB, OTHER = (Job("ingest", {"limit": limit}, {}) for limit in (1, 2))


def manifest(**reasons):
    counts = Counts(9, 8, 1)
    common = {"version": "", "settings": {}, "inputs": {}, "notes": {}, "parts": [], "indexes": []}
    return IngestManifest(counts=counts, reasons=reasons, **common)


DONE, BEGUN = FolderState(JOB, manifest(), True), FolderState(JOB, None, True)
FAILED = replace(BEGUN, failed=Counts(100, 50, 50))
RETRY = {"retry_rejects": True}


@pytest.mark.parametrize(
    ("state", "options", "by_command", "by_recipe"),
    [
        (FolderState(), {}, "make", "make"),
        (DONE, {}, "keep", "keep"),
        (DONE, {"overwrite": True}, "replace", "keep"),
        (replace(DONE, job=OTHER), {}, "replace", "replace"),
        (replace(DONE, job=OTHER, relabelled=manifest()), {}, "replace", "relabel"),
        (replace(DONE, lacks_files=True), {}, "replace", "replace"),
        (replace(DONE, manifest=manifest(timeout=1)), {}, "keep", "keep"),
        (replace(DONE, manifest=manifest(timeout=1)), RETRY, "resume", "resume"),
        (replace(DONE, mended=True), RETRY, "keep", "keep"),
        (replace(DONE, mended=True), RETRY | {"overwrite": True}, "replace", "replace"),
        (replace(DONE, manifest=manifest(crash=1), lacks_files=True), RETRY, "resume", "resume"),
        (BEGUN, {"overwrite": True}, "resume", "resume"),
        (replace(BEGUN, other_plan=True), {}, "replace", "replace"),
        (replace(BEGUN, job=OTHER, has_work=False), {}, "make", "make"),
        (FAILED, {}, "resume", "resume"),
        (FAILED, {"overwrite": True}, "replace", "replace"),
        (FAILED, {"overwrite": True, "max_rejects": 0.5}, "resume", "resume"),
        (replace(FAILED, has_work=False), {}, "make", "make"),
    ],
)
def test_what_becomes_of_a_folder(state, options, by_command, by_recipe):
    found = [
        status_of(JOB, state, RunOptions(**options), recipe).action for recipe in (False, True)
    ]
    assert found == [by_command, by_recipe]
