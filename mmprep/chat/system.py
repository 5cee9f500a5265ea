"""Taking away the system prompt that a Jinja template writes for a conversation without one."""

from dataclasses import replace
from os.path import commonprefix

from mmprep.chat.segments import EXCHANGE, text_of
from mmprep.chat.spans import Framing, turn_ranges
from mmprep.chat.template import ChatTemplate
from mmprep.errors import BadSample
from mmprep.sample import Text, Turn

_MARK = "\0"
# Tools are described in the system turn. That turn then stays, without the default's words.
_WITHOUT = """{{% macro with_default(messages{tools}) %}}
{source}{{%+ endmacro %}}
{{% set whole = with_default(messages{tools}) %}}
{{% if messages[0].role == 'system' %}}{{{{ whole }}}}{{% else %}}
{{% set opening = {opening} %}}
{{% set length = opening | length - {shared} %}}
{{% if whole.startswith(opening[:length]) %}}{{{{ {new!r} ~ whole[length:] }}}}
{{%- else %}}{{{{ with_default([{blank!r}] + messages{tools}) }}}}{{% endif %}}{{% endif %}}"""


def without_default_system(template: ChatTemplate, framing: Framing) -> ChatTemplate:
    """The result is Jinja too, so that a server can render the same."""
    if not (openings := _openings(template, framing)):
        return template
    # Without the question's header, so that a conversation may begin with any role.
    shared = len(commonprefix([opening[::-1] for opening in openings]))  # noqa: RUF071
    has_tools = "tools" in template.source
    opening = repr(openings[0])
    if "strftime_now" in template.source:  # The default may hold the date, so find it each time.
        question = template.message("user", _MARK)
        opening = f"with_default([{question!r}]{', none' * has_tools}).partition({_MARK!r})[0]"
    source = _WITHOUT.format(
        source=template.source.removesuffix("\n"),  # As Jinja does at the end of a file.
        tools=", tools" * has_tools,
        opening=opening,
        shared=shared,
        new=openings[1][: len(openings[1]) - shared],
        blank=template.message("system", ""),
    )
    return replace(template, source=source)


def _openings(template: ChatTemplate, framing: Framing) -> tuple[str, str] | None:
    """How a rendering begins with the default prompt, and how it would without."""
    turns = EXCHANGE * 2
    segments = template.render(turns, None, set())
    text = text_of(segments)
    first, answer, second, _ = turn_ranges(text, segments, turns, framing)
    opening, header = text[: first.content[0]], text[answer.end : second.content[0]]
    if "system" not in opening.lower() and not _has_default(template, turns, text):
        return None
    bos = template.variables.get("bos_token", "")
    wanted = bos + header if opening.startswith(bos) and not header.startswith(bos) else header
    return None if opening == wanted else (opening, wanted)


def _has_default(template: ChatTemplate, turns: list[Turn], text: str) -> bool:
    """Whether a system turn would take the place of something in `text`, their rendering."""
    try:
        given = template.plain([Turn("system", [Text(_MARK)]), *turns])
    except BadSample:
        return False
    before, found, after = given.partition(_MARK)
    in_place = found and text.startswith(before) and text[len(before) :].endswith(after)
    return bool(in_place) or len(given) < len(text)
