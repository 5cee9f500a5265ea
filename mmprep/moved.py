"""Released modules that have moved. Programs still import them under their old names."""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "mmprep.media.listed": "mmprep.media.video.listed",
    "mmprep.media.sampling": "mmprep.media.video.sampling",
    "mmprep.media.steps": "mmprep.media.resize",
    "mmprep.media.timeline": "mmprep.media.video.timeline",
    "mmprep.models.parts.cuts": "mmprep.models.parts.tiling",
    "mmprep.recipe.forecast": "mmprep.recipe.dry_run",
    "mmprep.stream.exchange": "mmprep.stream.parallel.exchange",
    "mmprep.stream.hf_trainer": "mmprep.trainers.hf",
    "mmprep.stream.loss": "mmprep.stream.batches",
    "mmprep.stream.split_model": "mmprep.stream.parallel.model",
    **{
        f"mmprep.models.{family}": f"mmprep.models.families.{family}"
        for family in ("audio_flamingo3", "idefics3", "internvl", "llava", "qwen2_audio", "qwen_vl")
    },
}
RENAMED = {
    "mmprep.models.parts.cuts": {
        "AnyResolution": "AnyResTiling",
        "Cut": "Tiling",
        "Dynamic": "DynamicTiling",
        "LongEdge": "LongEdgeTiling",
        "MultiScale": "MultiScaleTiling",
        "Plan": "TilePlan",
    },
}


class MovedModules:
    """The last of `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        names = vars(import_module(MOVED[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if name[0] != "_"})
        for old, new in RENAMED.get(module.__name__, {}).items():
            setattr(module, old, names[new])
