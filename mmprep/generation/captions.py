"""Cleaning captions for text-to-video models, by the steps of MindSpeed-MM and DeepFloyd IF."""

import html
import re
from collections.abc import Callable, Sequence
from html.parser import HTMLParser
from urllib.parse import unquote_plus

_Rules = Sequence[tuple[re.Pattern[str], str]]


def _rules(*pairs: tuple[str, str]) -> _Rules:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


def _apply(rules: _Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


_FILES = "png|jpe?g|bmp|webp|eps|pdf|apk|mp4"
_DASHES = (
    "\\-\u058a\u05be\u1400\u1806\u2010-\u2015\u2e17\u2e1a\u2e3a\u2e3b\u2e40\u301c\u3030\u30a0"
    "\ufe31\ufe32\ufe58\ufe63\uff0d"
)
# The domain's ending must be a whole word: otherwise `dog.running` would be the host `dog.ru`.
_ADDRESSES = _rules(
    ("<person>", "person"),
    (r"\b(https?|www):(/{1,3}|(?=[a-z0-9%]))", ""),
    (r"(?<![a-z0-9.-])[a-z0-9.-]+\.(com|co|ru|net|org|edu|gov|it)\b[\w/-]*(?<!-)(?![\w@])", ""),
)
_SYMBOLS = _rules(
    (r"@\w+", ""),
    ("[\u31c0-\u4dff]+", ""),
    (f"[{_DASHES}]+", "-"),
    ("[`\u00b4«»“”¨]", '"'),
    ("[\u2018\u2019]", "'"),
    ("&quot;?|&amp", ""),
    (r"\d{1,3}(\.\d{1,3}){3}", " "),
    (r"\d:\d\d\s+$", ""),
    (r"\\n", " "),
    (r"#(\d{1,3}|\d{5,})\b|\b\d{6,}\b", ""),
    (rf"(?<!\S)\S+\.({_FILES})", ""),
    (r"[\"']{2,}", '"'),
    (r"\.{2,}", " "),
    (r"[#®•©™&@·º½¾¿¡§~()\[\]{}|\\/*]+", " "),
    (r"(?<!\s)\s+\.\s+", " "),
)
_BOILERPLATE = _rules(
    (r"\b[a-zA-Z]{1,3}\d{3,15}\b", ""),
    (r"\b[a-zA-Z]+\d+[a-zA-Z]+\b", ""),
    (r"\b\d+[a-zA-Z]+\d+\b", ""),
    (r"(worldwide\s+)?(free\s+)?shipping", ""),
    (r"(free\s)?download(\sfree)?", ""),
    (r"\bclick\s(for|on)\s\w+", ""),
    (rf"\b({_FILES})(\simages?)?", ""),
    (r"\bpage\s+\d+\b", ""),
    (r"\b\d*[a-zA-Z]+\d+[a-zA-Z]+\d+[a-zA-Z\d]*\b", " "),
    ("\\b\\d+(\\.\\d*)?[x\u0445\u00d7]\\d+(\\.\\d*)?\\b", ""),
    (r"\b\s+:\s+", ": "),
    (r"(\D[,./])\b", r"\1 "),
    (r"\s+", " "),
)
_EDGES = _rules(
    (r"(?s)^[\"'](.+)[\"']$", r"\1"),
    (r"^['_,\-:;]", ""),
    (r"['_,\-:+]$", ""),
    (r"^\.\S+$", ""),
)


class _TextOnly(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []

    def handle_data(self, data: str) -> None:
        self.pieces.append(data)


def _without_markup(text: str) -> str:
    if "<" not in text and "&" not in text:
        return text
    parser = _TextOnly()
    # The standard parser raises on what looks like an unknown marked section.
    parser.feed(text.replace("<![", "&lt;!["))
    parser.close()
    return "".join(parser.pieces)


def _basic(text: str) -> str:
    import ftfy

    return html.unescape(html.unescape(ftfy.fix_text(text))).strip()


def _full(text: str, chinese: bool) -> str:
    text = _without_markup(_apply(_ADDRESSES, unquote_plus(text).strip().lower()))
    text = _apply(_SYMBOLS, text if chinese else re.sub("[\u4e00-\u9fff]+", "", text))
    if text.count("-") + text.count("_") > 3:
        text = text.replace("-", " ").replace("_", " ")
    return _apply(_EDGES, _apply(_BOILERPLATE, _basic(text)).strip()).strip()


STEPS: dict[str, Callable[[str, bool], str]] = {
    "full": _full,
    "basic": lambda text, _: _basic(text),
    "whitespace": lambda text, _: " ".join(text.split()),
    "lower": lambda text, _: text.lower().strip(),
    "none": lambda text, _: text,
}


def clean_caption(text: str, steps: Sequence[str], chinese: bool = False) -> str:
    """Unless `chinese` is set, the step `full` removes Chinese characters.

    >>> clean_caption("A <b>Red</b> Fox, see https://example.com/x @bob", ["full"])
    'a red fox, see'
    """
    for step in steps:
        text = STEPS[step](text, chinese)
    return text
