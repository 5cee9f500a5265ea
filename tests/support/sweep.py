"""One checkpoint through every stage, beside what its processor and model make of each sample."""

import warnings
from functools import cached_property
from itertools import accumulate

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from mmprep import Collator, PackedDataset, prompt_batches
from mmprep.format.batching import Batching
from mmprep.format.meta import MediaItem
from mmprep.format.model import NO_CHAT
from mmprep.models.isolation import batching_of, decoder_of, is_recurrent
from mmprep.models.load import load_model
from mmprep.models.settings import ModelSettings
from mmprep.models.tried import TriedType
from mmprep.verify.command import verify
from tests.support.media import write_image, write_sound, write_video
from tests.support.oracle import Oracle
from tests.support.pipeline import chat, encoded, pack, read_stored, rejects

UNNEEDED = {"pixel_attention_mask": ("idefics3", "smolvlm")}
"""By output of a processor, the families that may leave it out although the model takes it."""
AFFECTED_BY_NEIGHBOURS = {
    **dict.fromkeys(["hunyuan_vl", "emu3"], ("image",)),
    **dict.fromkeys(["granite_speech", "granite_speech_plus", "fun_asr_nano"], ("audio",)),
    **dict.fromkeys(["moonshine", "phi4_multimodal"], ("audio",)),
}
"""Even in padded rows. The first numbers a batch's images, and the others see their padding.
Phi-4 also projects sound otherwise wherever a batch has an image."""
SHIFTS_NO_LABELS = ("pp_formulanet", "vision-encoder-decoder")
"""The other encoder-decoders make their decoder's ids themselves, which checks ours."""


def _files(kind, folder):
    if kind == "image":
        sizes = (90, 60), (130, 333), (64, 64)
        return [write_image(folder / f"{n}.png", *size, seed=n) for n, size in enumerate(sizes)]
    if kind == "video":
        shapes = (16, 4, (96, 64)), (24, 6, (64, 112))
        return [write_video(folder / f"{n}.mp4", *shape) for n, shape in enumerate(shapes)]
    return [
        write_sound(folder / f"{n}.wav", length, seed=n) for n, length in enumerate([1.3, 2.71])
    ]


def records_for(loaded, asks, folder):
    """Their documents differ in length, and in where their media stands."""
    records, question = [], ["What is a thing?"] * asks
    if not loaded.exchange:
        records.append(chat("Say a word, and a second one.", "A word.", "More?", "A\n\nsecond."))
        records.append(chat("And a question that is long enough?", "Yes, it is long enough."))
    for kind in loaded.media:
        first, second, *more = ((kind, path) for path in _files(kind, folder))
        if loaded.exchange:
            records += [
                chat([first, *question], "A first thing."),
                chat([second, *question], "No."),
            ]
            continue
        # Qwen3-Omni's processor changes the end of a sound that is beside a longer one.
        other = second if (kind, loaded.info.family) == ("audio", "qwen3-omni") else first
        records += [
            chat([first, "What is a thing?"], "It is a first thing."),
            chat(["Look at a", second, "\nand say"], "A second."),
        ]
        if loaded.info.family != "audio-flamingo-3":  # Its processor takes one in a conversation.
            records.append(chat([second, other, "Alike?"], "No.", ["And ", *more, "?"], "Yes"))
    return [{**record, "id": str(n), "language": "en"} for n, record in enumerate(records)]


def quiet_collator(dataset, **options):
    with warnings.catch_warnings(action="ignore"):
        return Collator(dataset, **options)


class Sweep:
    """`records` makes them for a loaded model."""

    def __init__(self, path, model, work, records=None, **settings):
        self.model, self.work = model, work
        self.loaded = load_model(str(path), ModelSettings(**settings))
        self.info, self.oracle = self.loaded.info, Oracle(path, model, self.loaded)
        work.mkdir(parents=True, exist_ok=True)
        records = (
            records(self.loaded) if records else records_for(self.loaded, self.oracle.asks, work)
        )
        self.messages = {record["id"]: record["messages"] for record in records}
        self.folder = encoded(work, records, str(path), max_rejects=1, **settings)
        stored = {r["meta.json"]["documents"][0]["id"]: r for r in read_stored(self.folder)}
        self.items = {
            key: msgspec.convert(record["meta.json"]["media"], list[MediaItem])
            for key, record in stored.items()
        }
        lengths = [len(record["input_ids.npy"]) for record in stored.values()]
        self.seq_len = min(sum(lengths), 3 * max(lengths)) // 4 * 4 + 4 * len(lengths)
        # Features that are stored as float16 may have been rounded the other way.
        rounded = self.info.family != "generic" and "audio" in self.info.media
        self.tolerance, self._alone = 1e-2 if rounded else 1e-3, {}

    @cached_property
    def datasets(self):
        """One, unless the model cannot take all the samples in one batch."""
        groups, datasets = [], []
        for key, items in self.items.items():
            fitting = (g for g in groups if not self.info.conflict([*g.values(), items]))
            if (group := next(fitting, None)) is None:
                groups.append(group := {})
            group[key] = items
        for number, group in enumerate(groups):
            others, shards = self.work / f"others-{number}.txt", self.work / f"shards-{number}"
            others.write_text("".join(f"{key}\n" for key in self.items if key not in group))
            excluded = [str(others)] if groups[1:] else []
            pack(self.folder, shards, seq_len=self.seq_len, align=4, exclude_ids=excluded)
            datasets.append(PackedDataset(shards))
        return datasets

    def batches(self, force=None, **options):
        """Each with its documents' ids, and where in a batch's first two axes each lies."""
        for dataset in self.datasets:
            collate = quiet_collator(dataset, **options)
            if force:
                collate.packed, collate._batching = True, force
            for one in (dataset[number] for number in range(len(dataset))):
                starts = accumulate(one.tokens("padded_seqlens").tolist(), initial=0)
                lengths = one.tokens("seqlens").tolist()
                places = [
                    (0, slice(start, start + length)) if collate.packed else (row, slice(length))
                    for row, (start, length) in enumerate(zip(starts, lengths, strict=False))
                ]
                keys = [document.id for document in one.record.meta.documents]
                yield collate(one), list(zip(keys, places, strict=True))

    def targets(self, key, labels):
        """Their runs, each of which must be one answer and its end marker."""
        edges = np.flatnonzero(np.diff(labels.numpy() != -100, prepend=False, append=False))
        runs, tokenizer = (
            [labels[a:b].tolist() for a, b in edges.reshape(-1, 2)],
            self.oracle.tokenizer,
        )
        said = [tokenizer.decode(run, skip_special_tokens=True) for run in runs]
        answers = [message["content"][0]["text"] for message in self.messages[key][1::2]]
        assert ["".join(s.lower().split()) for s in said] == [
            "".join(a.lower().split()) for a in answers
        ]
        assert all(run[-1] in tokenizer.added_tokens_decoder for run in runs), "no end marker"
        return runs

    def inputs(self, key, batch, place):
        """The model's, for one document. The batch must have its ids, and the right targets."""
        inputs = self.oracle.inputs(self.messages[key], self.items[key])
        answer, *_ = self.targets(key, batch["labels"][place])
        if "decoder_input_ids" in batch:
            given = batch["decoder_input_ids"][None, place[0], : len(answer)]
            assert given[0, 1:].tolist() == answer[:-1]
            shifts = self.info.model_type not in SHIFTS_NO_LABELS
            return inputs | (
                {"labels": torch.tensor([answer])} if shifts else {"decoder_input_ids": given}
            )
        ids = batch["input_ids"][place]
        if self.info.template == NO_CHAT:
            prompt = len(ids) - len(answer)
            assert inputs["input_ids"].shape[1] - prompt in (0, 1)  # A [SEP] is left out.
            for name in ("input_ids", *(array.name for array in self.info.family_arrays)):
                inputs[name] = torch.cat([inputs[name][0, :prompt], batch[name][place][prompt:]])[
                    None
                ]
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        assert ids.tolist() == inputs["input_ids"][0].tolist(), f"the ids of sample {key} differ"
        return inputs

    def assert_tensors(self):
        """Every output of the processor, beside a batch of that document alone."""
        pack(self.folder, self.work / "rows", seq_len=self.seq_len, layout="rows")
        dataset = PackedDataset(self.work / "rows")
        collate = Collator(dataset, trainer="padded")
        for one in (dataset[number] for number in range(len(dataset))):
            batch, key = collate(one), one.record.meta.documents[0].id
            for name, theirs in self.inputs(key, batch, (0, slice(None))).items():
                assert_same(name, batch, theirs, self.info, self.oracle.parameters)

    def error(self, force=None, change=lambda batch: batch, **options):
        """The most that a document's logits differ from those that it gets alone."""
        worst = 0
        for batch, documents in self.batches(force, **options):
            logits = self.oracle.logits(change(dict(batch)))
            for key, place in documents:
                if key not in self._alone:
                    self._alone[key] = self.oracle.logits(self.inputs(key, batch, place))[0]
                alone = self._alone[key]
                error = (logits[place][: len(alone)] - alone).abs().max() / alone.std()
                worst = max(worst, float(error.nan_to_num(1e9)))
        return worst

    def found_batching(self):
        """What trying shows, whatever the table says."""
        given = batching_of(self.info)
        if (alone := AFFECTED_BY_NEIGHBOURS.get(self.info.model_type, ())) != given.alone:
            assert not alone or self.error(trainer="padded") > self.tolerance
            return replace(given, alone=alone)
        if given.masks or given.obstacle in ("positions", "cross-attention", "encoder-decoder"):
            return given
        if is_recurrent(self.model.config):
            return Batching("recurrent", alone=alone)
        packed = replace(given, obstacle=None, causal=True)
        try:
            leaks = self.error(packed) > self.tolerance
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
            leaks = True  # It cannot take such a batch.
        if leaks:
            return Batching("leaks", alone=alone)

        def as_one(batch):
            positions = batch["position_ids"].clone()
            positions[0] = torch.arange(positions.shape[-1])
            kept = {k: v for k, v in batch.items() if not k.startswith(("cu_seq", "max_length"))}
            return kept | {"position_ids": positions}

        def as_text(batch):
            arrays = (a for a in self.info.family_arrays if not a.axes and "moe" not in a.name)
            return batch | {a.name: torch.full_like(batch[a.name], a.padding) for a in arrays}

        # The trial could fail: a row that is taken for one document gives other logits.
        if self.error(packed, as_one) < 3 * self.tolerance:
            return Batching("untried", alone=alone)
        causal = not self.info.family_arrays or self.error(packed, as_text) <= self.tolerance
        return replace(packed, causal=causal)

    def assert_right(self):
        self.assert_tensors()
        assert (error := self.error()) <= self.tolerance, f"logits are off by {error:.2g}"
        if self.info.media and self.info.model_type not in (
            "mllama",
            "phi4_multimodal",
        ):  # They refuse.
            error = self.error(dummy_media=True)
            assert error <= self.tolerance, f"beside dummies, logits are off by {error:.2g}"
        for dataset in self.datasets:
            dataset.check(self.model)
        return verified(self.work / "rows")

    @torch.no_grad()
    def assert_prompts(self):
        """`generate` takes their batches, and begins each answer as for the prompt alone."""
        once = {"max_new_tokens": 1, "do_sample": False, "output_logits": True}
        once |= {"return_dict_in_generate": True, "pad_token_id": self.info.pad_id}
        for prompts in (batch for d in self.datasets for batch in prompt_batches(d, 3)):
            (logits,) = self.model.generate(**prompts.inputs, **once).logits
            for key, ours in zip(prompts.ids, logits, strict=True):
                asked = self.messages[key][:-1]
                inputs = self.oracle.inputs(asked, self.items[key], add_generation_prompt=True)
                ((alone,),) = self.model.generate(**self.oracle.as_stored(inputs), **once).logits
                assert (ours - alone).abs().max() <= self.tolerance * alone.std(), key

    def outcome(self, batching):
        refused = self.loaded.refused.items()
        notes = [f"no {kind}: {why.partition(' (')[0].partition(':')[0]}" for kind, why in refused]
        for reject in rejects(self.folder):
            parts = self.messages[reject["id"]][0]["content"]
            kind = next(part["type"] for part in parts if part["type"] != "text")
            several = "items together" in reject["message"]
            notes.append(f"one {kind} in a sample" if several else f"some {kind}s are rejected")
        decoder, info = decoder_of(self.model.config).model_type, self.info
        decoder = "" if decoder == info.model_type or batching.obstacle else decoder
        note = "; ".join(dict.fromkeys(notes))
        return TriedType(info.model_type, info.family, tuple(info.media), batching, decoder, note)


def assert_same(name, batch, theirs, info, taken):
    """One output of the processor. `taken` are the arguments of the model's `forward`."""
    if name not in batch:
        assert name not in taken or info.family in UNNEEDED.get(name, ()), f"the batch lacks {name}"
        return
    ours, theirs = torch.as_tensor(batch[name]), torch.as_tensor(theirs)
    theirs = theirs.flatten(0, 1) if theirs.ndim > ours.ndim else theirs
    if info.family == "smolvlm" and theirs.ndim == 5:  # Its processor gives each video a row.
        theirs = theirs.flatten(0, 1)[None]
    limit = 0 if info.family == "generic" else 4e-3 if name == "input_features" else 1e-5
    options = {"rtol": 0, "atol": limit, "check_dtype": False}
    torch.testing.assert_close(ours, theirs, **options, msg=lambda text: f"{name}: {text}")


def verified(folder):
    """What `verify --against-processor` says, if it finds no fault."""
    faults = []
    try:
        return "\n".join(verify(str(folder), faults.append, 100))
    finally:
        assert not faults, str(faults[0])
