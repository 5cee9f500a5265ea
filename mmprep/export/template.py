"""What mmprep does around a template, and its named templates, written as Jinja for a server.

Each piece ends with a newline after a tag, which Jinja drops. Values are written by `repr`, which
Jinja reads as Python does.
"""

from collections.abc import Mapping
from typing import Any

from mmprep.chat.fixed import FixedTemplate
from mmprep.chat.template import ChatTemplate

_EACH = """{% set all = namespace(messages=[]) %}
{% for message in messages %}
{% set content = message.content or [] %}
{% set own = namespace(parts=[{'type': 'text', 'text': content}] if content is string else content) %}
STEPS{% set all.messages = all.messages + [dict(message, content=own.parts)] %}
{% endfor %}
{% set messages = all.messages %}
"""  # noqa: E501
_JOINED = """{% set parts = own.parts %}{% set own.parts = [] %}
{% for part in parts %}
{% if part.type == 'text' and own.parts and own.parts[-1].type == 'text' %}
{% set own.parts = own.parts[:-1] + [{'type': 'text', 'text': own.parts[-1].text ~ part.text}] %}
{% else %}{% set own.parts = own.parts + [part] %}{% endif %}
{% endfor %}
"""
_LINE = r"""{% set parts = own.parts %}{% set own.parts = [] %}
{% for part in parts %}
{% set has_one = not loop.last and (loop.nextitem.text or '').startswith('\n') %}
{% set after = [] if part.type == 'text' or has_one else [{'type': 'text', 'text': '\n'}] %}
{% set own.parts = own.parts + [part] + after %}
{% endfor %}
"""
_APART = r"""{% set parts = own.parts %}{% set own.parts = [] %}
{% set kinds = parts | map(attribute='type') | list %}
{% for part in parts %}
{% set among = 'text' in kinds[:loop.index0] and 'text' in kinds[loop.index0:] %}
{% set before = [] if loop.first or among else [{'type': 'text', 'text': '\n'}] %}
{% set own.parts = own.parts + before + [part] %}
{% endfor %}
"""
_FRONT = r"""{% set media = own.parts | rejectattr('type', 'eq', 'text') | list %}
{% if media | length == 1 %}
{% set text = own.parts | selectattr('type', 'eq', 'text') | map(attribute='text') | join | trim %}
{% set own.parts = media + ([{'type': 'text', 'text': '\n' ~ text}] if text else []) %}
{% else %}
APART{% endif %}
""".replace("APART", _APART)
_FIRST = """{% set media = own.parts | rejectattr('type', 'eq', 'text') | list %}
{% set texts = own.parts | selectattr('type', 'eq', 'text') | map(attribute='text') | list %}
{% set runs = namespace(count=0) %}
{% for part in own.parts if part.type != 'text' or part.text | trim %}
{% if loop.changed(part.type == 'text') %}{% set runs.count = runs.count + 1 %}{% endif %}
{% endfor %}
{% if media and (media | length == 1 or runs.count < 3) %}
{% set own.parts = media + [{'type': 'text', 'text': texts | join | trim}] %}{% endif %}
"""
_POSITIONS = {
    "line": _LINE,
    "apart": _APART,
    "front": _FRONT,
    "first": _FIRST,
    "written-apart": _APART,
}
"""As in `media_position.py`, for media that is given as parts."""
_NO_QUESTION = """{% if message.role == 'user' %}
{% set own.parts = own.parts | rejectattr('type', 'eq', 'text') | list %}{% endif %}
"""
_AS_TEXT = """{% set parts = own.parts %}{% set own.parts = '' %}
{% for part in parts %}
{% set own.parts = own.parts ~ (part.text if part.type == 'text' else written[part.type]) %}
{% endfor %}
"""
_ONE_PART = "{% set own.parts = [{'type': 'text', 'text': own.parts}] %}\n"
_FIXED = """{% set given = messages[0].role == 'system' %}
{% set system = messages[0].content if given else default_system %}
{% set system = system | trim if trimmed and given else system %}
{% set opening = '' if system is none else system.join(forms.system) %}
{{ start ~ ('' if first_user else opening) -}}
{% for message in messages[1 if given else 0:] %}
{% if message.role not in forms or message.tool_calls %}
{{ raise_exception('this template has no place for tool calls, or a turn of ' ~ message.role) }}
{% endif %}
{% set before, after = forms[message.role] %}
{% if first_user and loop.first %}{% set before = first_user ~ (opening if system else '') %}
{% endif %}
{% if last_marker and loop.last and message.role == 'assistant' and not add_generation_prompt %}
{% set after = last_marker %}{% endif %}
{{ before ~ (message.content | trim if trimmed else message.content) ~ after -}}
{% endfor %}
{{ forms.assistant[0].rstrip(' ') if add_generation_prompt else end }}"""
_BY_VIDEO = """{{% set found = namespace(video=false) %}}
{{% for message in messages if message.content is not string %}}
{{% for part in message.content or [] if part.type == 'video' %}}{{% set found.video = true %}}
{{% endfor %}}{{% endfor %}}
{{% if found.video %}}
{video}{{%+ else %}}
{other}{{%+ endif %}}"""


def _set(**values: Any) -> str:
    return "".join(f"{{% set {name} = {value!r} %}}\n" for name, value in values.items())


def defaults(values: Mapping[str, Any]) -> str:
    """Variables that a caller can still set otherwise."""
    return "".join(
        f"{{% set {name} = {value!r} if {name} is undefined or {name} is none else {name} %}}\n"
        for name, value in values.items()
    )


def system_prompt(message: Mapping[str, Any] | None, drop_own: bool) -> str:
    source = "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}\n"
    if message is None:
        return source * drop_own
    return source * drop_own + (
        "{% if messages[0].role != 'system' %}\n"
        f"{{% set messages = [{message!r}] + messages %}}{{% endif %}}\n"
    )


def as_jinja(
    template: FixedTemplate | ChatTemplate, position: str, wrapper: tuple[str, str]
) -> str:
    """It takes messages with parts. One that writes placeholders itself gets no `wrapper`."""
    steps = _JOINED + _POSITIONS[position] + _JOINED if position in _POSITIONS else ""
    written = {
        kind: placeholder.text.join(wrapper) if kind in ("image", "video") else placeholder.text
        for kind, placeholder in template.placeholders.items()
    }
    if isinstance(template, FixedTemplate):
        steps += _NO_QUESTION * template.captions + _AS_TEXT
        source = _fixed(template)
    else:
        source = template.source
        if written and template.content != "parts":
            steps += _AS_TEXT + _ONE_PART * (template.content == "one part")
        if template.video_source:
            video, other = (
                candidate.removesuffix("\n") for candidate in (template.video_source, source)
            )
            source = _BY_VIDEO.format(video=video, other=other)
    return _set(written=written) + _EACH.replace("STEPS", steps) + source if steps else source


def _fixed(template: FixedTemplate) -> str:
    values = _set(
        forms={role: form.split("{}") for role, form in template.forms.items()},
        default_system=template.system,
        start=template.start,
        end=template.end,
        first_user=(template.first_user or "").partition("{}")[0],
        last_marker=template.last_marker,
        trimmed=template.trim,
    )
    return values + _FIXED
