"""Finds any part of a conversation that the chat template or the tokenizer has silently dropped."""

import json
import re
from collections.abc import Iterator
from typing import Any

from harness.config.parse import leaves
from harness.data.chat.masking import MaskedTokens
from harness.data.chat.records import Conversation, Message
from harness.data.tokenizers import Coverage

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")
_CONTEXT_ROLES = ("system", "developer", "tool", "ipython")  # Some templates ignore messages with these roles.


def what_is_dropped(conversation: Conversation, sequences: list[MaskedTokens], coverage: Coverage) -> str | None:
    """Describe the first part of `conversation` that is missing from its tokenized `sequences`, or return None.

    Each reply's text, reasoning and tool calls must be among the tokens that the loss covers. Each system or tool
    message before the last reply must be somewhere in the sequences. `coverage` holds the tokenizer, and finds the text
    that this tokenizer cannot represent.
    """
    tokenizer = coverage.tokenizer
    trained_ids = [token for ids, spans in sequences for start, stop in spans for token in ids[start:stop]]
    parts = [part for index in conversation.trained for part in _reply_parts(conversation.messages[index])]
    if loss := coverage.what_is_lost("".join(text for _, text in parts), trained_ids):
        return f"the tokenizer drops {loss} of a reply"
    trained_letters = _letters(tokenizer.decode(trained_ids))
    for name, text in parts:
        if not _occurs_in(trained_letters, text, tokenizer):
            return f"the chat template leaves out a reply's {name}, {text[:40]!r}"
    earlier = conversation.messages[: max(conversation.trained, default=0)]
    context = [message for message in earlier if message["role"] in _CONTEXT_ROLES]
    all_letters = "".join(_letters(tokenizer.decode(ids)) for ids, _ in sequences) if context else ""
    for message in context:
        if not _occurs_in(all_letters, message["content"], tokenizer):
            return f"the chat template leaves out a {message['role']} message, {message['content'][:40]!r}"
    return None


def _reply_parts(message: Message) -> Iterator[tuple[str, str]]:
    """Yield (name, text) for each part of a reply that must be trained on. The name is for error messages."""
    yield from ((name, message[name]) for name in _TEXT_FIELDS if isinstance(message.get(name), str))
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        yield "tool call", str(function.get("name", ""))
        for _, value in leaves(function["arguments"]):
            if type(value) in (str, int):  # Templates spell floats, booleans and nulls in many ways.
                yield "tool call's argument", str(value)


def _occurs_in(letters: str, text: str, tokenizer: Any) -> bool:
    """Return whether the letters and digits of `text` occur in `letters`, which is a result of `_letters`.

    A template may escape the text, and a tokenizer may normalise it. So those spellings of the text count too.
    """
    for spelling in (text, json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)):
        if _letters(spelling) in letters:
            return True
        ids = tokenizer(spelling, add_special_tokens=False, verbose=False)["input_ids"]
        if _letters(tokenizer.decode(ids)) in letters:
            return True
    return False


def _letters(text: str) -> str:
    """Return only the text's letters and digits, since templates rearrange spacing and punctuation.

    The letters Ġ and Ċ are removed too, since a byte-level vocabulary writes a space and a newline with them.
    """
    return re.sub(r"[\W_ĠĊ]+", "", text)
