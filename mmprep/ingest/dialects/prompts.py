"""Prompts for reinforcement learning, as TRL, verl, EasyR1 and ms-swift keep them."""

from mmprep.ingest.dialects.chats import add_record_fields, prompt_of, turn_list
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.media import listed_media
from mmprep.ingest.dialects.turns import as_context, read_turns
from mmprep.ingest.values import Fields, bad_record
from mmprep.sample import Sample


def read_prompt(fields: Fields, sample: Sample, context: ParseContext) -> None:
    """What a reward needs, such as `solution` or `reward_model`, stays among the extras."""
    listed = listed_media(fields, context)
    turns = turn_list(fields["messages"], context) if "messages" in fields else prompt_of(fields)
    sample.messages = read_turns(turns, listed, context)
    add_record_fields(listed, fields, sample, context)
    if sample.messages[-1].role == "assistant":
        if "messages" not in fields:
            raise bad_record(
                "the prompt ends in an answer, which TRL would have the model continue, and mmprep "
                "asks for whole answers; remove that turn"
            )
        asked = sample.as_prompt()  # ms-swift drops that answer too.
        sample.messages, sample.extra = asked.messages, asked.extra
        context.notes.add("last answer, kept as the extra 'reference_answer'")
    if not sample.messages or sample.messages[-1].role not in ("user", "tool"):
        raise bad_record("the prompt does not end in a user's turn or a tool's result; add one")
    as_context(sample.messages)
