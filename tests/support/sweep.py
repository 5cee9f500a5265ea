"""One checkpoint through every stage, beside what its own processor and model make of each sample."""

import warnings
from functools import cached_property

import av
import librosa
import msgspec
import torch
import transformers as tf
from PIL import Image
from transformers.video_utils import VideoMetadata

from mmprep import Collator, PackedDataset
from mmprep.format.batching import PACKED, Batching
from mmprep.format.manifest import EncodeManifest, read_manifest
from mmprep.format.model import NO_CHAT
from mmprep.models.isolation import batching_of, decoder_of, is_recurrent
from mmprep.models.load import load_model
from mmprep.models.settings import ModelSettings
from mmprep.models.tried import TriedType
from mmprep.verify.command import verify
from tests.support.media import all_frames, write_image, write_sound, write_video
from tests.support.pipeline import chat, encoded, pack, read_tars, rejects

UNNEEDED = {"pixel_attention_mask": ("idefics3", "smolvlm"), "labels": None, "video_metadata": None}
"""By output of a processor, the families that may leave it out although the model reads it."""


def records_for(kinds, folder, chats):
    """Their documents differ in length, and in where their media stands."""
    files = {
        "image": lambda: [
            write_image(folder / f"{n}.png", *size, seed=n)
            for n, size in enumerate([(90, 60), (130, 333), (64, 64)])
        ],
        "video": lambda: [
            write_video(folder / f"{n}.mp4", frames, frames // 4, size)
            for n, (frames, size) in enumerate([(16, (96, 64)), (24, (64, 112))])
        ],
        "audio": lambda: [
            write_sound(folder / f"{n}.wav", s, seed=n) for n, s in enumerate([1.3, 2.71])
        ],
    }
    records = [chat("Say a word, and a second one.", "A word.", "More?", "A\n\nsecond.")] * chats
    records += [chat("And a question that is long enough?", "Yes, it is long enough.")] * chats
    for kind in kinds:
        first, second, *more = ((kind, path) for path in files[kind]())
        asked = ["What is a thing?"] if chats or kinds[kind] else []
        records.append(chat([first, *asked], "It is a first thing."))
        records.append(
            chat(["Look at a", second, "\nand say"] if chats else [second, *asked], "A second.")
        )
        if chats:
            records.append(chat([second, first, "Alike?"], "No.", ["And ", *more, "?"], "Yes"))
    return [{**record, "id": str(n), "language": "en"} for n, record in enumerate(records)]


class Checkpoint:
    """A folder with a model, and the samples that mmprep has encoded for it."""

    def __init__(self, path, model, work, **settings):
        self.path, self.model, self.work = str(path), model, work
        self.loaded = load_model(self.path, ModelSettings(**settings))
        self.processor = (
            tf.AutoProcessor if self.loaded.media else tf.AutoTokenizer
        ).from_pretrained(path)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        exchange = self.loaded.exchange
        self.asks = bool(exchange and getattr(exchange, "takes_text", False))
        work.mkdir(parents=True, exist_ok=True)
        records = records_for(dict.fromkeys(self.loaded.media, self.asks), work, not exchange)
        self.records = {record["id"]: record["messages"] for record in records}
        self.folder = encoded(work, records, self.path, max_rejects=1, **settings)
        self.info = read_manifest(str(self.folder), EncodeManifest).model
        self.items = {
            meta["documents"][0]["id"]: meta["media"]
            for meta in (record["meta.json"] for record in read_tars(self.folder))
        }

    def _video(self, path, item):
        """All frames if the processor chooses among them, or else those that were kept."""
        frames = all_frames(path)[0]
        with av.open(path) as container:
            rate = float(container.streams.video[0].average_rate)
        metadata = VideoMetadata(
            len(frames), rate, frames.shape[2], frames.shape[1], len(frames) / rate
        )
        if self.info.processor["video"]["method"] != "processor":
            frames, metadata.frames_indices = frames[item["frame_indices"]], item["frame_indices"]
        return torch.from_numpy(frames).permute(0, 3, 1, 2), metadata

    def process(self, key, prompt=False):
        messages, options = self.records[key], {}
        parts = [part for message in messages for part in message["content"]]
        paths = {
            k: [p["path"] for p in parts if p["type"] == k] for k in ("image", "video", "audio")
        }
        if paths["image"]:
            images = [Image.open(path) for path in paths["image"]]
            options["images"] = images if self.info.template == NO_CHAT else [images]
        if paths["video"]:
            kept = [item for item in self.items[key] if item["kind"] == "video"]
            options["videos"], metadata = map(
                list, zip(*map(self._video, paths["video"], kept), strict=True)
            )
            options["videos_kwargs"] = {"video_metadata": metadata, "return_metadata": True}
            if metadata[0].frames_indices is not None:
                options["videos_kwargs"]["do_sample_frames"] = False
            if "omni" in self.info.family:  # It is told the rate of the frames that it gets.
                options["videos_kwargs"]["fps"] = (
                    len(kept[0]["frame_indices"]) / metadata[0].duration
                )
        if paths["audio"]:
            extractor = (
                getattr(self.processor, "feature_extractor", None) or self.processor.audio_processor
            )
            options["audio"] = [
                librosa.load(p, sr=extractor.sampling_rate)[0] for p in paths["audio"]
            ]
        if self.info.template == NO_CHAT:
            return self._exchange(messages, options, prompt)
        messages = messages[:-1] if prompt else messages
        if not self.info.media:
            messages = [{**m, "content": m["content"][0]["text"]} for m in messages]
        text = (
            self.processor if self.processor.chat_template else self.tokenizer
        ).apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        if not self.info.media or text.startswith(self.tokenizer.bos_token or "\0"):
            options["add_special_tokens"] = False
        return self._call([text], options)

    def _call(self, text, options):
        if self.info.model_type == "cosmos3_edge":  # Its model needs them.
            options["return_mm_token_type_ids"] = True
        outputs = dict(self.processor(text=text, return_tensors="pt", **options))
        for key, values in outputs.items():
            if getattr(values, "dtype", None) == torch.bfloat16:
                outputs[key] = values.float()
        return {
            key: value for key, value in outputs.items() if key not in ("labels", "video_metadata")
        }

    def _exchange(self, messages, options, prompt):
        """The prompt alone. The answer is compared as text, and then taken from the batch."""
        question = "".join(part.get("text", "") for part in messages[0]["content"])
        written = self.loaded.exchange.written if self.asks else ""
        return self._call([written + question] if self.asks else None, options)

    @cached_property
    def datasets(self):
        """One, unless the model cannot take all the samples in one batch."""
        groups = []
        for key, items in self.items.items():
            media = [msgspec.convert(items, list[self._item_type]) for items in [items]]
            fitting = (g for g in groups if not self.info.conflict([*g.values(), *media]))
            if (group := next(fitting, None)) is None:
                groups.append(group := {})
            group[key] = media[0]
        datasets = []
        for number, group in enumerate(groups):
            others = self.work / f"others-{number}.txt"
            others.write_text("".join(f"{key}\n" for key in self.items if key not in group))
            excluded = [str(others)] if groups[1:] else []
            lengths = [len(r["input_ids.npy"]) for r in read_tars(self.folder)]
            seq_len = min(sum(lengths), 3 * max(lengths)) // 4 * 4 + 4 * len(lengths)
            pack(
                self.folder,
                self.work / f"shards-{number}",
                seq_len=seq_len,
                align=4,
                exclude_ids=excluded,
            )
            datasets.append(PackedDataset(self.work / f"shards-{number}"))
        return datasets

    @property
    def _item_type(self):
        from mmprep.format.meta import MediaItem

        return MediaItem

    def batches(self, force=None, **options):
        """Each with its documents' ids, and where in a batch's first two axes each lies."""
        for dataset in self.datasets:
            with warnings.catch_warnings(action="ignore"):
                collate = Collator(dataset, **options)
            if force:
                collate.packed, collate._batching = True, force
            for one in (dataset[number] for number in range(len(dataset))):
                lengths, padded = (
                    one.tokens(name).tolist() for name in ("seqlens", "padded_seqlens")
                )
                places = [
                    (0, slice(sum(padded[:n]), sum(padded[:n]) + length))
                    if collate.packed
                    else (n, slice(0, length))
                    for n, length in enumerate(lengths)
                ]
                keys = [document.id for document in one.record.meta.documents]
                yield collate(one), list(zip(keys, places, strict=True))

    def alone(self, key, batch, place):
        """The model's inputs for one document. Checks that the batch has the same ids and targets."""
        inputs, answers = (
            self.process(key),
            [m["content"][0]["text"] for m in self.records[key][1::2]],
        )
        row, extent = place
        labels = batch["labels"][row, extent]
        edges = torch.diff(
            labels != -100, prepend=labels[:1] != labels[:1], append=labels[:1] != labels[:1]
        )
        runs = [labels[a:b].tolist() for a, b in edges.nonzero().view(-1, 2).tolist()]
        said = [self.tokenizer.decode(run, skip_special_tokens=True).strip() for run in runs]
        assert [s.lower().replace(" ", "") for s in said] == [
            a.lower().replace(" ", "") for a in answers
        ], said
        ends = {*self.tokenizer.added_tokens_decoder}
        assert all(run[-1] in ends for run in runs), "an answer lacks its end marker"
        if "decoder_input_ids" in batch:
            assert batch["decoder_input_ids"][row, 1 : len(runs[0])].tolist() == runs[0][:-1]
            return inputs | {"labels": torch.tensor(runs)}
        ids = batch["input_ids"][row, extent]
        if self.info.template == NO_CHAT:
            prompt = len(ids) - len(runs[0])
            assert inputs["input_ids"].shape[1] - prompt in (0, 1)  # A [SEP] is left out.
            for name in ("input_ids", "attention_mask", *(a.name for a in self.info.family_arrays)):
                inputs[name] = (
                    torch.cat(
                        [inputs[name][:, :prompt], batch[name][None, row, extent][:, prompt:]], 1
                    )
                    if name in batch
                    else torch.ones(1, len(ids), dtype=torch.long)
                )
        assert ids.tolist() == inputs["input_ids"][0].tolist(), f"the ids of sample {key} differ"
        return inputs

    def assert_tensors(self):
        """Every output of the processor, beside a batch of that document alone."""
        pack(
            self.folder,
            self.work / "rows",
            seq_len=self.datasets[0].manifest.seq_len,
            layout="rows",
        )
        dataset = PackedDataset(self.work / "rows")
        collate = Collator(dataset, trainer="padded")
        for one in (dataset[number] for number in range(len(dataset))):
            batch, key = collate(one), one.record.meta.documents[0].id
            inputs = self.alone(key, batch, (0, slice(None)))
            for name, theirs in inputs.items():
                if name not in batch:
                    assert self._is_unneeded(name), f"the batch lacks {name}"
                    continue
                ours, theirs = batch[name], torch.as_tensor(theirs)
                theirs = theirs.flatten(0, 1) if theirs.ndim > ours.ndim else theirs
                exact = self.info.family == "generic"
                limit = 0 if exact else 4e-3 if name == "input_features" else 1e-5
                torch.testing.assert_close(
                    ours,
                    theirs,
                    rtol=0,
                    atol=limit,
                    check_dtype=False,
                    msg=lambda m, name=name: f"{name}: {m}",
                )

    def _is_unneeded(self, name):
        """The logits below are the proof."""
        takes = name in self.model.forward.__code__.co_varnames or name in self._parameters
        return self.info.family in (UNNEEDED.get(name) or ()) or not takes

    @cached_property
    def _parameters(self):
        import inspect

        return inspect.signature(self.model.forward).parameters

    @torch.no_grad()
    def logits(self, inputs):
        if self.info.family != "generic" and "input_features" in inputs:
            inputs = inputs | {
                "input_features": inputs["input_features"].half().float()
            }  # As stored.
        torch.manual_seed(0)
        logits = self.model(**inputs).logits
        return (
            logits[:, -inputs["input_ids"].shape[1] :]
            if "decoder_input_ids" not in inputs
            and "input_ids" in inputs
            and not batching_of(self.info).encoder_decoder
            else logits
        )

    def error(self, force=None, change=lambda batch: batch, **options):
        """The most that a document's logits differ from those that it gets alone."""
        worst = 0
        for batch, documents in self.batches(force, **options):
            logits = self.logits(change(dict(batch)))
            for key, place in documents:
                if key not in self._alone:
                    self._alone[key] = self.logits(self.alone(key, batch, place))[0]
                alone = self._alone[key]
                error = (logits[place][: len(alone)] - alone).abs().max() / alone.std()
                worst = max(worst, float(error.nan_to_num(1e9)))
        return worst

    @cached_property
    def _alone(self):
        return {}

    @property
    def tolerance(self):
        """Features that were rounded to float16 may have been rounded the other way."""
        return 1e-2 if self.info.family != "generic" and "audio" in self.info.media else 1e-3

    def found_batching(self):
        """What trying shows, whatever the table says."""
        given = batching_of(self.info)
        if given.masks or given.obstacle in ("positions", "cross-attention", "encoder-decoder"):
            return given
        if is_recurrent(self.model.config):
            return Batching("recurrent")
        packed = msgspec.structs.replace(given, obstacle=None, causal=True)
        self.error(trainer="padded")
        try:
            if self.error(packed) > self.tolerance:
                return Batching("leaks")
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
            return Batching("leaks")

        def as_text(batch):
            arrays = (a for a in self.info.family_arrays if not a.axes and "moe" not in a.name)
            return batch | {a.name: torch.full_like(batch[a.name], a.padding) for a in arrays}

        def as_one(batch):
            positions = batch["position_ids"].clone()
            positions[0] = torch.arange(positions.shape[-1])
            return batch | {"position_ids": positions}

        # The trial could fail: a row that is taken for one document gives other logits.
        if self.error(packed, as_one) < 3 * self.tolerance:
            return Batching("untried")
        causal = not self.info.family_arrays or self.error(packed, as_text) <= self.tolerance
        return msgspec.structs.replace(packed, causal=causal)

    def assert_right(self):
        self.assert_tensors()
        assert (error := self.error()) <= self.tolerance, f"logits are off by {error:.2g}"
        if self.info.media and not self.info.has_conflicts:
            assert (error := self.error(dummy_media=True)) <= self.tolerance, (
                f"dummies: {error:.2g}"
            )
        for dataset in self.datasets:
            dataset.check(self.model)
        faults = []
        try:
            self.verified = verify(str(self.work / "rows"), faults.append, 100)
        finally:
            assert not faults, str(faults[0])

    def outcome(self, batching):
        config = self.model.config
        notes = [f"no {kind}: {why}" for kind, why in self.loaded.refused.items()]
        notes += sorted({reject["message"].partition(";")[0] for reject in rejects(self.folder)})
        decoder = decoder_of(config).model_type
        decoder = (
            ""
            if decoder == self.info.model_type or batching != PACKED and batching.obstacle
            else decoder
        )
        media = tuple(self.info.media)
        return TriedType(
            self.info.model_type, self.info.family, media, batching, decoder, "; ".join(notes)
        )
