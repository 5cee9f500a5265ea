"""Reading the manual's pages: their code, commands, flags and links."""

import re
import shlex
from dataclasses import dataclass

from tests.support.pipeline import ROOT

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
FLAG = re.compile(r"(?<![\w#-])--[a-z][\w-]*\w")
_FENCE = re.compile(r"(?ms)^( *)```(\w*) *(.*?)\n(.*?)^\1```$")


@dataclass
class Block:
    language: str
    name: str
    """Of the file that it shows, if the fence gives one."""
    code: str
    line: int


def text_of(page):
    return (ROOT / page).read_text()


def blocks_of(page):
    text = text_of(page)
    for match in _FENCE.finditer(text):
        indent, language, name, code = match.groups()
        line = text.count("\n", 0, match.start(4)) + 1
        yield Block(language, name, re.sub(f"(?m)^{indent}", "", code), line)


def commands_of(code):
    """Each one's variables and words."""
    for line in code.replace("\\\n", " ").splitlines():
        words, variables = shlex.split(line, comments=True), {}
        while words and re.match(r"[A-Z_]+=", words[0]):
            name, _, variables[name] = words.pop(0).partition("=")
        if words:
            yield variables, words


def is_synopsis(words):
    return any(re.search(r"^\[|\.\.\.$|^(DIR|RECIPE)\b", word) for word in words)


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def links_of(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
