"""Small tokenizers whose tokens merge across boundaries, and a chat template for them."""

import json
import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend, UdopTokenizer

# Each is made by adding its last character to an earlier one, or to a single character.
MERGED = [
    *("\n\n", "\n\n\n", "  ", " a", " an", " and", " t", " th", " the", " i", " is", " in"),
    *(" o", " of", " s", " w", " c", ".\n", ".\n\n", ":\n", "er", "re", "on", "at", "es", "ed"),
]
WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
# Models compare ids with those of the roles' names.
ROLES = ("system", "user", "assistant")
# Ordinary pieces, since Fuyu's processor drops the "▁" that it expects before them.
FUYU = ("|SPEAKER|", "|NEWLINE|")
BOS, EOS, PAD, UNKNOWN = "<s>", "<|im_end|>", "<pad>", "<unk>"


def make_tokenizer(style, named, special):
    """A tokenizer with the `special` tokens, and the `named` ones under their roles."""
    named = {"pad": PAD, "bos": BOS, "eos": EOS, "unk": UNKNOWN} | named
    first = list(dict.fromkeys(named[role] for role in ("pad", "bos", "eos", "unk")))
    backend = _metaspace(first) if style == "metaspace" else _byte_level(first)
    backend.add_special_tokens([*first, "<|im_start|>", EOS, *special, *named.values()])
    if style != "bytes":
        bos = named["bos"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A $B", special_tokens=[(bos, first.index(bos))]
        )
    roles = {f"{role}_token": token for role, token in named.items()}
    usual = {
        name: roles.pop(name) for name in TokenizersBackend.SPECIAL_TOKENS_ATTRIBUTES & roles.keys()
    }
    return TokenizersBackend(tokenizer_object=backend, extra_special_tokens=roles, **usual)


def make_layout_tokenizer():
    """UDOP's own class, which gives each token its word's box."""
    pieces = [PAD, "</s>", UNKNOWN, "▁", "▁a", "▁the", *string.printable.strip()]
    return UdopTokenizer(vocab=[(piece, -1.0) for piece in pieces])


def chat_template(markers, bos):
    """ChatML for strings or parts, which writes `markers[kind]` for a medium."""
    media = "".join(
        f"{{% elif part['type'] == '{kind}' %}}{{{{ {json.dumps(marker, ensure_ascii=False)} }}}}"
        for kind, marker in markers.items()
    )
    return (
        ("{{ bos_token }}" if bos else "")
        + "{% for message in messages %}"
        + "{{ '<|im_start|>' + message['role'] + '\\n' }}"
        + "{% if message['content'] is string %}{{ message['content'] }}"
        + "{% else %}{% for part in message['content'] %}"
        + "{% if part['type'] == 'text' %}{{ part['text'] }}"
        + media
        + "{% endif %}{% endfor %}{% endif %}"
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        + "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def _bpe(alphabet, spelling, whole=ROLES, **options):
    words = [word[:end] for word in whole for end in range(2, len(word) + 1)]
    merged = [token.translate(str.maketrans(spelling)) for token in [*words, *MERGED]]
    ids = {token: index for index, token in enumerate(dict.fromkeys([*alphabet, *merged]))}
    return Tokenizer(models.BPE(ids, [(token[:-1], token[-1]) for token in merged], **options))


def _byte_level(first):
    backend = _bpe([*first, *sorted(pre_tokenizers.ByteLevel.alphabet())], {" ": "Ġ", "\n": "Ċ"})
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _metaspace(first):
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    alphabet = [*first, *fallback, *"▁\n.:|", *string.ascii_letters]
    backend = _bpe(alphabet, {" ": "▁"}, ROLES + FUYU, byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return backend
