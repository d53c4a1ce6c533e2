"""Tokenizes a conversation, and finds the tokens to train on: the replies, each with its stop token.

A template with `{% generation %}` markers says where the replies are. With any other template, the conversation is
rendered twice for each reply. The first rendering ends before the reply, and is the prompt that the model would be
given. The second rendering includes the reply. The text that the second adds to the first is the reply. This method is
sound only if the template leaves earlier text unchanged when messages are added, and `Masker` checks that condition for
every reply.
"""

import bisect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.chat.records import Conversation, Message, common_prefix_length, map_tool_arguments
from harness.errors import Refusal, first_line

_USE_MARKERS = "set data.chat_template to a file with {% generation %} markers around each reply and its stop token"


class MaskedTokens(NamedTuple):
    """One sequence of token ids, with the (start, stop) ranges of the tokens that the loss covers."""

    ids: list[int]
    spans: list[tuple[int, int]]


class Masker:
    """Turns conversations into `MaskedTokens`.

    Args:
        tokenizer: A Hugging Face tokenizer.
        template: `data.chat_template`: a Jinja template or its file, "none" for no template, or None for the
            tokenizer's own.
        split_turns: Whether each reply becomes a sequence of its own if the template rewrites earlier replies.

    Attributes:
        template: The text of the template in use, or None if there is none.
        custom_template: The template's text if the user has given a template, and otherwise None.
        stop_tokens: The ids of the tokens that end the last reply, collected from all conversations masked so far. An
            exported model stops generating at these tokens.

    Raises:
        Refusal: The template cannot be read, or does not render a reply's text.
    """

    def __init__(self, tokenizer: Any, template: str | None, split_turns: bool) -> None:
        self.tokenizer, self._split_turns = tokenizer, split_turns
        self.template = self.custom_template = None if template in (None, "none") else _read_template(str(template))
        if template is None and tokenizer.chat_template:
            self.template = tokenizer.get_chat_template()
        self._has_markers = bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.template or ""))
        # A reply's stop token is usually a special token. Some models end a turn with an added token that is not
        # flagged as special, so both sets are kept. `_added_ids` includes `_special_ids`.
        added = tokenizer.added_tokens_decoder
        self._special_ids = {token for token, info in added.items() if info.special} | set(tokenizer.all_special_ids)
        self._added_ids = self._special_ids | set(added)
        patterns = map(re.escape, tokenizer.convert_ids_to_tokens(sorted(self._special_ids)))
        self._special_pattern = re.compile("|".join(sorted(patterns, key=len, reverse=True)) or "(?!)")
        self.stop_tokens: set[int] = set()
        # Templates differ in the form that they expect for a message's content and for a tool call's arguments.
        # Rendering some made-up conversations shows which forms this template expects.
        self._content_as_parts = self._arguments_as_json = False
        if self.template:
            if not self._renders_reply():
                self._content_as_parts = True  # The templates of models that also take images want a list of parts.
                if not self._renders_reply():
                    raise Refusal("the chat template leaves out a reply's text.", "Set data.chat_template to another.")
            self._arguments_as_json = not self._accepts_argument_objects()

    def sequences(self, conversation: Conversation) -> list[MaskedTokens]:
        """Return the sequences for supervised training on the replies of `conversation`.

        Usually there is one sequence. If the template rewrites earlier replies and `split_turns` is on, each reply gets
        a sequence of its own. Raises `Refusal` if the replies cannot be masked safely.
        """
        if self._is_plain(conversation):
            return [self.completion(conversation)]
        messages, trained, options = conversation.messages, conversation.trained, conversation.options
        if whole := self._mask_replies(messages, trained, options):
            if conversation.has_prompt and trained == [len(messages) - 1]:  # All that follows the prompt is trained.
                start = self.completion(conversation).spans[0][0]
                return [MaskedTokens(whole.ids, [(start, whole.spans[0][1])])]
            return [whole]
        turns = [self._mask_replies(messages[: index + 1], [index], options) for index in trained]
        if None in turns:
            cause = "the chat template renders the prompt for a reply differently once that reply is added."
            raise Refusal(cause, f"It cannot be masked safely: {_USE_MARKERS}.")
        if not self._split_turns:
            cause = "the chat template rewrites a reply once more messages follow, so this cannot be masked safely."
            cure = f"Set data.split_turns=true, which makes each reply a sample of its own; or {_USE_MARKERS}."
            raise Refusal(cause, cure)
        return list(filter(None, turns))

    def completion(self, conversation: Conversation) -> MaskedTokens:
        """Tokenize `conversation` so that the loss covers everything after the prompt, as preference tuning needs.

        Raises `Refusal` if no token can end the completion.
        """
        if self._is_plain(conversation):
            prompt, reply = conversation.plain or ("", "")
            eos = self.tokenizer.eos_token
            if eos is None:
                raise Refusal("the tokenizer has no end token, with which a completion could stop.")
            prompt_ids = self.tokenizer(prompt, verbose=False)["input_ids"]
            ids = self.tokenizer(prompt + reply.removesuffix(eos) + eos, verbose=False)["input_ids"]
            if ids[-2:] == [self.tokenizer.eos_token_id] * 2:  # The tokenizer has added an end token of its own.
                ids.pop()
            self.stop_tokens.add(ids[-1])
            return MaskedTokens(ids, [(common_prefix_length(prompt_ids, ids), len(ids))])
        messages, options = conversation.messages, conversation.options
        ids = self._encode(self._render(messages, options))
        prompt_ids = self._encode(self._render(messages[: conversation.trained[0]], options, as_prompt=True))
        start = common_prefix_length(prompt_ids, ids)
        # A template may add more after the reply, so the last token need not be the stop token. Masking finds that one.
        if not self.stop_tokens:
            with suppress(Refusal):
                self._mask_replies(messages, [len(messages) - 1], options)
        return MaskedTokens(ids, [self._include_stop_token(ids, start, len(ids), messages[-1], is_last=False)])

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens from which a model generates the last message of `conversation`."""
        if self._is_plain(conversation):
            ids = self.tokenizer((conversation.plain or ("",))[0], verbose=False)["input_ids"]
            # The tokenizer may have added an end token.
            return ids[:-1] if ids[-1:] == [self.tokenizer.eos_token_id] else ids
        return self._encode(self._render(conversation.messages[:-1], conversation.options, as_prompt=True))

    def _renders_reply(self) -> bool:
        """Render a made-up conversation, and return whether the reply's text appears in the result."""
        trial = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "an answer"}]
        try:
            return "an answer" in self._render(trial, {})
        except Refusal:
            # The template may reject this conversation for an unrelated reason, such as a missing system message. The
            # first trial gives each message's content as plain text. Most templates expect that, so a rejection counts
            # as success. The second trial, with lists of parts, runs only if the first has failed. There a rejection
            # counts as failure.
            return not self._content_as_parts

    def _accepts_argument_objects(self) -> bool:
        """Return whether the template takes a tool call's arguments as an object, and not as JSON text."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
        reply: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        # This call's arguments are a dict. A template that expects JSON text either prints the dict's Python repr, or
        # raises an error when it concatenates the dict to a string.
        try:
            return "{'key': 'value'}" not in self._render([{"role": "user", "content": "a"}, reply], {})
        except Refusal as error:
            return "concatenate" not in error.cause

    def _is_plain(self, conversation: Conversation) -> bool:
        """Return whether the prompt and the reply are to be joined as they are, without a template.

        They are joined in that way if there is no template, or if the record is one whole transcript without separate
        messages. Refuses a list of messages if there is no template.
        """
        if self.template is None and conversation.plain is None:
            raise Refusal(
                "this is a conversation, but there is no chat template.",
                "Use a chat model, or set data.chat_template to a .jinja file; or give prompt and completion as texts.",
            )
        return self.template is None or (conversation.plain is not None and len(conversation.messages) == 1)

    def _mask_replies(
        self, messages: list[Message], trained: list[int], options: dict[str, Any]
    ) -> MaskedTokens | None:
        """Tokenize the `messages` so that the loss covers the replies whose indices are in `trained`.

        Returns None if the template rewrites earlier text when messages are added.
        """
        if self._has_markers and (masked := self._mask_by_markers(messages, trained, options)):
            return masked
        text = self._render(messages, options)
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False)
        ids, spans = encoded["input_ids"], []
        for index in trained:
            if index == 0:
                raise Refusal("the conversation begins with a reply.", "Put a user's or a system message first.")
            reply = messages[index]
            prompt = self._render(messages[:index], options, as_prompt=True)
            rendered = self._render(messages[: index + 1], options)
            # Some templates put an end token after the whole conversation, in addition to the token that closes each
            # turn. That end token keeps `rendered` from being a prefix of `text`, so also try `rendered` without it.
            variants = (rendered, rendered.rstrip(), rendered.rstrip().removesuffix(self.tokenizer.eos_token or ""))
            with_reply = next(filter(text.startswith, variants), "")
            if not (with_reply and with_reply.startswith(prompt)):
                return None
            if not reply.get("tool_calls") and reply["content"].strip()[-8:] not in with_reply[len(prompt) :]:
                raise Refusal("the chat template leaves out a reply's text.", f"Check the roles, or {_USE_MARKERS}.")
            start, stop = self._token_span(encoded, prompt, self._without_next_header(with_reply, len(prompt), reply))
            spans.append(self._include_stop_token(ids, start, stop, reply, is_last=index == trained[-1]))
        return MaskedTokens(ids, spans)

    def _mask_by_markers(
        self, messages: list[Message], trained: list[int], options: dict[str, Any]
    ) -> MaskedTokens | None:
        """Mask by the template's generation markers. Return None if their spans cannot be matched to the replies."""
        encoded = self._apply_template(messages, options, return_dict=True, return_assistant_tokens_mask=True)
        ids = encoded["input_ids"]
        spans = [run.span() for run in re.finditer("1+", "".join(map(str, encoded["assistant_masks"])))]
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not spans or (trained != replies and len(spans) != len(replies)):
            return None
        if trained != replies:
            spans = [spans[replies.index(index)] for index in trained]
        last = messages[trained[-1]]
        return MaskedTokens(ids, [self._include_stop_token(ids, *span, last, span == spans[-1]) for span in spans])

    def _without_next_header(self, text: str, reply_start: int, reply: Message) -> str:
        """Cut `text` after the reply's stop token, if more text follows that token.

        Some templates always end with the header of a further reply, and the loss must not cover that header.
        """
        content = reply["content"].strip()
        if reply.get("tool_calls") or text.count(content, reply_start) != 1:
            return text
        stop_token = self._special_pattern.search(text, text.index(content, reply_start) + len(content))
        if stop_token and self._special_pattern.sub("", text[stop_token.end() :]).strip():
            return text[: stop_token.end()]
        return text

    def _token_span(self, encoded: Any, prompt: str, with_reply: str) -> tuple[int, int]:
        """Return the range of the tokens in `encoded` that overlap the reply.

        `prompt` and `with_reply` are both prefixes of the encoded text. The reply is the text between their ends.
        """
        if not encoded.is_fast:  # A slow tokenizer gives no character offsets.
            ids = encoded["input_ids"]
            return common_prefix_length(self._encode(prompt), ids), common_prefix_length(self._encode(with_reply), ids)
        starts, ends = zip(*encoded.encodings[0].offsets, strict=True)
        return bisect.bisect_right(ends, len(prompt)), bisect.bisect_left(starts, len(with_reply))

    def _include_stop_token(
        self, ids: list[int], start: int, stop: int, reply: Message, is_last: bool
    ) -> tuple[int, int]:
        """Return a reply's span from `start` to `stop`, extended to the stop token if that token follows the span.

        If the reply `is_last` in its conversation and is not a tool call, its stop token is added to `stop_tokens`.
        """
        closing = []  # the span's final tokens that are in `_added_ids`, such as <|im_end|>, in reverse order
        for token in filter(self._is_visible, reversed(ids[start:stop])):
            if token not in self._added_ids:
                break
            closing.append(token)
        if not self._special_ids.intersection(closing):
            following = next((index for index in range(stop, len(ids)) if self._is_visible(ids[index])), None)
            if following is not None and ids[following] in (self._special_ids if closing else self._added_ids):
                closing, stop = [ids[following]], following + 1
        if not closing:
            cause = "the chat template ends a reply with no special token, so the model could not learn to stop."
            raise Refusal(cause, "Set data.chat_template to a file that puts {{ eos_token }} after each reply.")
        if is_last and reply["role"] == "assistant" and not reply.get("tool_calls"):
            special = [token for token in closing if token in self._special_ids]
            self.stop_tokens.add(special[-1] if special else closing[0])
        return start, stop

    def _is_visible(self, token: int) -> bool:
        return bool(self.tokenizer.decode([token]).strip())

    def _render(self, messages: list[Message], options: dict[str, Any], as_prompt: bool = False) -> str:
        """Return the messages as text. With `as_prompt`, the text ends with the header of a reply that is to follow."""
        return self._apply_template(messages, options, tokenize=False, add_generation_prompt=as_prompt)

    def _apply_template(self, messages: list[Message], options: dict[str, Any], **flags: bool) -> Any:
        if self._arguments_as_json:
            messages = [map_tool_arguments(message, _as_json) for message in messages]
        if self._content_as_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=self.custom_template, **options, **flags)
        except Exception as error:
            raise Refusal(f"the chat template refuses the conversation: {first_line(error)}") from None

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _read_template(setting: str) -> str:
    """Return the template that `data.chat_template` gives, either as its text or as the path of its file."""
    if "{%" in setting or "{{" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = f"cannot read data.chat_template={setting}: {first_line(error)}."
        raise Refusal(cause, "Name a .jinja file.") from None
