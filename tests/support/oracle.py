"""What any checkpoint's own processor and model make of one conversation."""

import inspect

import av
import librosa
import torch
import transformers as tf
from PIL import Image
from transformers.video_utils import VideoMetadata

from mmprep.format.model import NO_CHAT
from tests.support.media import all_frames


class Oracle:
    """Of mmprep it knows which frames were kept, and how a model without a chat is asked."""

    def __init__(self, path, model, loaded):
        self.model, self.info, self.exchange = model, loaded.info, loaded.exchange
        self.options, self.video_options = {}, {}
        loader = tf.AutoProcessor if loaded.media else tf.AutoTokenizer
        self.processor = loader.from_pretrained(path)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.prompted = getattr(self.exchange, "takes_text", False)
        self.asks = self.prompted and self.exchange.takes_question
        self.parameters = inspect.signature(model.forward).parameters if model else {}

    def inputs(self, messages, items, tools=None, strings=False, **template):
        """For a model without a chat, those of the prompt alone.

        With `strings`, the template gets a turn that has only text as a string.
        """
        options = self._media(messages, items) | self.options
        if self.info.template == NO_CHAT:
            question = "".join(part.get("text", "") for part in messages[0]["content"])
            text = [self.exchange.written + question] if self.prompted else None
        else:
            if strings or not self.info.media:
                messages = [_as_string(message) for message in messages]
            owner = self.processor if self.processor.chat_template else self.tokenizer
            text = [owner.apply_chat_template(messages, tools=tools, tokenize=False, **template)]
            if not self.info.media or text[0].startswith(self.tokenizer.bos_token or "\0"):
                options["add_special_tokens"] = False
        if self.info.model_type == "qwen3_asr":  # Its processor wants the argument.
            options.setdefault("audio", None)
        if self.info.model_type == "cosmos3_edge":  # Its model needs them.
            options["return_mm_token_type_ids"] = True
        outputs = self.processor(text=text, return_tensors="pt", **options)
        return {
            key: value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value
            for key, value in outputs.items()
            if key not in ("labels", "video_metadata")
        }

    def _media(self, messages, items):
        parts = [part for message in messages for part in message["content"]]
        images, videos, sounds = (
            [part["path"] for part in parts if part["type"] == kind]
            for kind in ("image", "video", "audio")
        )
        options = {}
        if images:
            images = [Image.open(path) for path in images]
            options["images"] = images if self.info.template == NO_CHAT else [images]
        if videos:
            kept = [item.frame_indices for item in items if item.kind == "video"]
            options["videos"], metadata = map(
                list, zip(*map(self._video, videos, kept), strict=True)
            )
            more = options["videos_kwargs"] = {"video_metadata": metadata, "return_metadata": True}
            more |= self.video_options
            if metadata[0].frames_indices is not None:
                more["do_sample_frames"] = False
            if "omni" in self.info.family:  # It is told the rate of the frames that it gets.
                more["fps"] = len(kept[0]) / metadata[0].duration
        if sounds:
            options["audio"] = [librosa.load(path, sr=self._rate)[0] for path in sounds]
        return options

    @property
    def _rate(self):
        parts = vars(self.processor)
        return (parts.get("feature_extractor") or parts["audio_processor"]).sampling_rate

    def _video(self, path, kept):
        """All frames if the processor chooses among them, or else those that were kept."""
        frames = all_frames(path)[0]
        with av.open(path) as container:
            rate = float(container.streams.video[0].average_rate)
        count, height, width, _ = frames.shape
        metadata = VideoMetadata(count, rate, width, height, count / rate)
        if self.info.processor["video"]["method"] != "processor":
            frames, metadata.frames_indices = frames[kept], kept
        return torch.from_numpy(frames).permute(0, 3, 1, 2), metadata

    def as_stored(self, inputs):
        if self.info.family == "generic" or "input_features" not in inputs:
            return inputs
        return inputs | {"input_features": inputs["input_features"].half().float()}

    @torch.no_grad()
    def logits(self, inputs):
        steady = {"sample": False} if "sample" in self.parameters else {}  # It would add noise.
        logits = self.model(**self.as_stored(inputs), **steady).logits
        logits = logits.masked_fill(logits < -1e9, 0)  # Some models forbid the tokens of images.
        # GIT's begin with those of its image.
        return (
            logits[:, -inputs["input_ids"].shape[1] :] if self.info.model_type == "git" else logits
        )


def _as_string(message):
    if any(part["type"] != "text" for part in message["content"]):
        return message
    return {**message, "content": "".join(part["text"] for part in message["content"])}
