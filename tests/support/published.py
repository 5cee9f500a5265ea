"""The published checkpoints' small files, made loadable in a temporary folder."""

import json
import re
import shutil

import pytest

from tests.support.pipeline import ROOT
from tests.support.tiny.vocabulary import make_tokenizer

PUBLISHED = ROOT.parent / "shared" / "checkpoints"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the checkpoints are absent")
_QWEN2 = ("Qwen2-", "Qwen2.5-", "Qwen3-", "InternVL3-")


def completed(name, folder):
    """With Qwen's vocabulary, its own, or else a small one that has its special tokens."""
    folder = shutil.copytree(PUBLISHED / name, folder / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if name.startswith(_QWEN2):
        for file in (PUBLISHED / "qwen2-vocabulary").iterdir():
            shutil.copyfile(file, folder / file.name)
    elif not (folder / "tokenizer.json").exists():
        _give_small_vocabulary(folder)
    return folder


def _give_small_vocabulary(folder):
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    listed = {int(n): token for n, token in saved.pop("added_tokens_decoder", {}).items()}
    listed = {n: t for n, t in listed.items() if not re.search("unused|reserved", t["content"])}
    extra = saved.get("extra_special_tokens") or {}
    roles = {k: v for k, v in saved.items() if k.endswith("_token") and isinstance(v, str)}
    roles |= extra if isinstance(extra, dict) else {"video_token": extra[0]}
    named = {role.removesuffix("_token"): token for role, token in roles.items()}
    adds_bos = saved.get("bos_token") and "Qwen" not in saved["tokenizer_class"]
    special = [token["content"] for token in listed.values() if token["special"]]
    tokenizer = make_tokenizer("bos" if adds_bos else "bytes", named, special)
    tokenizer.add_tokens([t["content"] for t in listed.values() if not t["special"]])
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "added_tokens.json").unlink(missing_ok=True)
    saved["tokenizer_class"] = "TokenizersBackend"
    (folder / "tokenizer_config.json").write_text(json.dumps(saved))

    def renumbered(values):
        for key, value in values.items():
            role = re.sub("_token_(id|index)$", "", key)
            if isinstance(value, dict):
                renumbered(value)
            elif role != key and isinstance(value, int):
                token = listed[value]["content"] if value in listed else named.get(role)
                values[key] = tokenizer.convert_tokens_to_ids(token) if token else 0
        return values

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(renumbered(config)))
