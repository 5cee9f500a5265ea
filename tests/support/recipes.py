"""Writing recipes, and running them in this process."""

from mmprep.jobs.progress import Progress
from mmprep.recipe import load_recipe, run_recipe


class Ran(Progress):
    """Notes the stages that did work, as `pack`, or as `encode NAME`."""

    def __init__(self):
        self.stages, self.remarks = [], []

    def advise(self, lines):
        self.remarks += lines

    def finished(self, folder, manifest, seconds):
        if seconds is not None:
            stage = manifest.stage()
            self.stages.append(stage if stage == "pack" else f"{stage} {folder.split('/')[-2]}")


def run_here(path, **options):
    """Gives the shards' manifest, and the stages that ran."""
    ran = Ran()
    return run_recipe(load_recipe(str(path), engine="in-process", **options), ran), ran.stages
