"""The table of named templates, as LLaVA, LongVU, VILA, NeMo and InternVL write them."""

from dataclasses import replace

from mmprep.chat.fixed import FixedTemplate
from mmprep.chat.spans import Closing
from mmprep.chat.targets import OriginalTargets

_CHAT = "A chat between a curious {0} and an artificial intelligence assistant. "
_POLITE = (
    _CHAT + "The assistant gives helpful, detailed, and polite answers to the {0}'s questions."
)
_ABLE = (
    " able to understand the visual content that the user provides, and assist the user with a "
    "variety of tasks using natural language."
)
_MMTAG = (
    f"{_CHAT.format('user')}The assistant is{_ABLE}"
    "The visual content will be provided with the following format: <Image>visual content</Image>."
)
_VISION = f"You are a helpful language and vision assistant. You are{_ABLE}"
_HELPFUL = "You are a helpful assistant."
_SAFE = (
    "You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, "
    "while being safe.  Your answers should not include any harmful, unethical, racist, sexist, "
    "toxic, dangerous, or illegal content. Please ensure that your responses are socially unbiased "
    "and positive in nature.\n\nIf a question does not make any sense, or is not factually "
    "coherent, explain why instead of answering something not correct. If you don't know the "
    "answer to a question, please don't share false information."
)
_INTERNVL = (
    "你是书生·万象，英文名是InternVL，"  # noqa: RUF001
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
_DATES = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
_TAGS = "<Image>", "</Image>"


def _by_role(form: str) -> dict[str, str]:
    return {role: form.replace("ROLE", role) for role in ("system", "user", "assistant")}


_PLAIN = FixedTemplate(
    {"user": "{}", "assistant": "{}\n"}, Closing("\n"), captions=True, position="inline"
)
_V0 = FixedTemplate(
    {
        "system": "{}\n\n",
        "user": "### Human: {}\n",
        "assistant": "### Assistant: {}\n",
        "tool": "### unknown: {}\n",
    },
    Closing("\n###"),  # A newline alone could not tell the model to stop.
    _POLITE.format("human"),
    end="### ",
    original=OriginalTargets(header="### Assistant: ", user_header="### Human: "),
)
_V1 = FixedTemplate(
    {"system": "{} ", "user": "USER: {} ", "assistant": "ASSISTANT: {}</s>"},
    Closing("</s>"),
    _POLITE.format("user"),
)
_LLAMA_2 = FixedTemplate(
    {
        "system": "<<SYS>>\n{}\n<</SYS>>\n\n",
        "user": "<s>[INST] {} [/INST]",
        "assistant": " {} </s>",
    },
    Closing("</s>"),
    _SAFE,
    first_user="[INST] {} [/INST]",
)
_MPT = FixedTemplate(
    _by_role("<|im_start|>ROLE\n{}<|im_end|>"),
    Closing("<|im_end|>"),
    "A conversation between a user and an LLM-based AI assistant. "
    "The assistant gives helpful and honest answers.",
)
_PHI3 = FixedTemplate(
    {**_by_role("\n<|ROLE|>\n{}<|end|>"), "system": "<|system|>\n{}<|end|>"},
    Closing("<|end|>"),
    "You are a helpful AI assistant.",
)
_CHATML = FixedTemplate(
    _by_role("<|im_start|>ROLE\n{}<|im_end|>\n"), Closing("<|im_end|>", "\n"), _HELPFUL, bos=False
)
_LLAMA_3 = FixedTemplate(
    _by_role("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
    Closing("<|eot_id|>"),
    _HELPFUL,
    start="<|begin_of_text|>",
    trim=True,
    bos=False,
)

TEMPLATES = {
    "plain": _PLAIN,
    "v0": _V0,
    "v0_mmtag": replace(_V0, system=_MMTAG, wrapper=_TAGS),
    "v1": _V1,
    "vicuna_v1": _V1,
    "llava_v1": replace(_V1, system=_POLITE.format("human")),
    "v1_mmtag": replace(_V1, system=_MMTAG, wrapper=_TAGS),
    "llama_2": _LLAMA_2,
    "llava_llama_2": replace(_LLAMA_2, system=_VISION),
    "mpt": _MPT,
    "chatml_direct": replace(_MPT, system="Answer the questions."),
    "hermes-2": replace(_MPT, system="Answer the questions.", position="line"),
    "phi3": _PHI3,
    "llama3": replace(
        _LLAMA_3,
        original=OriginalTargets(
            header="<|start_header_id|>assistant<|end_header_id|>\n\n",
            anywhere=("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        ),
    ),
    "llama3_1": replace(
        _LLAMA_3,
        forms={**_LLAMA_3.forms, "system": _LLAMA_3.forms["system"].format(_DATES + "{}")},
        system="",
    ),
    "llama3_2": _LLAMA_3,
    "llama_3": replace(_LLAMA_3, system=_VISION, last_marker="<|end_of_text|>", position="line"),
    "qwen": replace(
        _CHATML,
        original=OriginalTargets(
            "trailer", "<|im_start|>assistant\n", anywhere=("<|im_start|>", "<|im_end|>", "\n")
        ),
    ),
    "qwen2-vl": replace(_CHATML, position="inline", original=OriginalTargets("trailer")),
    "internvl2_5": replace(_CHATML, system=_INTERNVL, bos=True, position="written-apart"),
    "internvit_qwen3": replace(_CHATML, system="", bos=True, position="written-apart"),
}
