"""The tokenizer that Voxtral's processors need: mistral-common's, which renders chats itself."""

import base64
import json
from pathlib import Path

from tests.support.tiny.vocabulary import MERGED, WORDS

SPECIAL = 40
# Voxtral's processor takes the id of [AUDIO] for granted.
PLACES = {
    0: "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]",
    8: "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]",
    17: "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]",
    24: "[AUDIO] [BEGIN_AUDIO]",
    32: "[STREAMING_PAD] [STREAMING_WORD] [TRANSCRIBE]",
}


def make_tekken(folder, audio):
    """Writes tekken.json, which the tokenizer keeps reading from, and loads it."""
    from transformers import MistralCommonBackend

    names = [f"<SPECIAL_{rank}>" for rank in range(SPECIAL)]
    for start, tokens in PLACES.items():
        names[start : start + len(tokens.split())] = tokens.split()
    pieces = [bytes([byte]) for byte in range(256)] + [token.encode() for token in MERGED]
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    content = {
        "config": {
            "version": "v7",
            "pattern": WORDS,
            "default_vocab_size": SPECIAL + len(pieces),
            "default_num_special_tokens": SPECIAL,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
        "audio": {"sampling_rate": 16000, "frame_rate": 12.5, "audio_encoding_config": spectrogram}
        | audio,
    }
    path = Path(folder) / "tekken.json"
    path.write_text(json.dumps(content))
    return MistralCommonBackend(path)
