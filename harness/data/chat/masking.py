"""From a conversation to its tokens, and to which of them are trained: the replies, each with its stop token.

A template with `{% generation %}` markers says so itself. With any other, a reply is what the conversation up to its
end has beyond the prompt that the model would be given for it. That is sound only if the template leaves the earlier
text as it is when messages are added, and so that is checked for every reply.
"""

import bisect
import re
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.chat.records import Conversation, Message, common_length
from harness.errors import Refusal, first_line

_MARKED = "set data.chat_template to a file with {% generation %} markers around each reply and its stop token"


class Tokens(NamedTuple):
    """One sequence of ids, with the ranges that are trained."""

    ids: list[int]
    spans: list[tuple[int, int]]


class Masker:
    """`template` is data.chat_template. `stop_tokens` collects those that end the conversations."""

    def __init__(self, tokenizer: Any, template: str | None, splits_turns: bool) -> None:
        self._tokenizer, self._splits_turns = tokenizer, splits_turns
        self.own_template = None if template in (None, "none") else _read_template(str(template))
        self.template: str | None = self.own_template
        if template is None and tokenizer.chat_template:
            self.template = tokenizer.get_chat_template()
        self._has_markers = bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.template or ""))
        self._added = set(tokenizer.added_tokens_decoder) | set(tokenizer.all_special_ids)
        self._special = {key for key, it in tokenizer.added_tokens_decoder.items() if it.special}
        self._special |= set(tokenizer.all_special_ids)
        texts = sorted(map(re.escape, tokenizer.convert_ids_to_tokens(sorted(self._special))), key=len, reverse=True)
        self._any_special = re.compile("|".join(texts) or "(?!)")
        self.stop_tokens: set[int] = set()
        self._wants_parts = False
        if self.template and not self._shows_texts():
            self._wants_parts = True  # as the templates of models that also take images do
            if not self._shows_texts():
                raise Refusal("the chat template leaves out a reply's text.", "Set data.chat_template to another.")

    def sequences(self, conversation: Conversation) -> list[Tokens]:
        """One; or one for each reply, where the template rewrites earlier turns and `splits_turns` is on."""
        if self._is_plain(conversation):
            return [self.completion(conversation)]
        messages, trained = conversation.messages, conversation.trained
        whole = self._whole(messages, trained, conversation.options)
        if whole is not None and conversation.has_prompt and trained == [len(messages) - 1]:
            start = self.completion(conversation).spans[0][0]
            return [Tokens(whole.ids, [(start, whole.spans[0][1])])]
        if whole is not None:
            return [whole]
        turns = [self._whole(messages[: at + 1], [at], conversation.options) for at in trained]
        if None in turns:
            raise Refusal(
                "the chat template's prompt for a reply is not how it begins the conversation with that reply.",
                f"It cannot be masked safely: {_MARKED}.",
            )
        if not self._splits_turns:
            raise Refusal(
                "the chat template rewrites a reply once more messages follow, so this cannot be masked safely.",
                f"Set data.split_turns=true, which makes each reply a sample of its own; or {_MARKED}.",
            )
        return [it for it in turns if it]

    def completion(self, conversation: Conversation) -> Tokens:
        """With everything after the prompt trained, as preference tuning wants it."""
        if self._is_plain(conversation):
            prompt, reply = conversation.plain or ("", "")
            if (end := self._tokenizer.eos_token) is None:
                raise Refusal("the tokenizer has no end token, with which a completion could stop.")
            start, ids = (
                self._tokenizer(it, verbose=False)["input_ids"]
                for it in (prompt, prompt + reply.removesuffix(end) + end)
            )
            ids = ids[:-1] if ids[-2:] == [self._tokenizer.eos_token_id] * 2 else ids  # the tokenizer has added its own
            return Tokens(ids, [(common_length(start, ids), len(ids))])
        messages, options, first = conversation.messages, conversation.options, conversation.trained[0]
        ids = self._encode(self._render(messages, options))
        start = common_length(self._encode(self._render(messages[:first], options, prompts=True)), ids)
        return Tokens(ids, [self._with_stop(ids, start, len(ids), messages[-1], is_last=False)])

    def _shows_texts(self) -> bool:
        trial = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "an answer"}]
        try:
            return "an answer" in self._render(trial, {})
        except Refusal:  # it may want a system message, which the real conversations then show
            return not self._wants_parts

    def _is_plain(self, conversation: Conversation) -> bool:
        """Whether the texts are joined as they are: for want of a template, or of a prompt to give it."""
        if self.template is None and conversation.plain is None:
            raise Refusal(
                "this is a conversation, but there is no chat template.",
                "Use a chat model, or set data.chat_template to a .jinja file; or give prompt and completion as texts.",
            )
        return self.template is None or (conversation.plain is not None and len(conversation.messages) == 1)

    def _whole(self, messages: list[Message], trained: list[int], options: dict[str, Any]) -> Tokens | None:
        """None if the template changes its earlier text."""
        replies = [at for at, it in enumerate(messages) if it["role"] == "assistant"]
        if self._has_markers:
            encoded = self._apply(messages, options, return_dict=True, return_assistant_tokens_mask=True)
            ids, mask = encoded["input_ids"], "".join(map(str, encoded["assistant_masks"]))
            spans = [found.span() for found in re.finditer("1+", mask)]
            if spans and (trained == replies or len(spans) == len(replies)):
                spans = spans if trained == replies else [spans[replies.index(at)] for at in trained]
                last = messages[trained[-1]]
                return Tokens(ids, [self._with_stop(ids, *it, last, is_last=it == spans[-1]) for it in spans])
        text, spans = self._render(messages, options), []
        encoded = self._tokenizer(text, add_special_tokens=False, verbose=False)
        for at in trained:
            if at == 0:
                raise Refusal("the conversation begins with a reply.", "Put a user's or a system message first.")
            prompt = self._render(messages[:at], options, prompts=True)
            through = self._render(messages[: at + 1], options)
            # Some templates close the whole conversation with the end token, besides each turn's own.
            ends = (through, through.rstrip(), through.rstrip().removesuffix(self._tokenizer.eos_token or ""))
            through = next((it for it in ends if text.startswith(it)), "")
            if not (through and through.startswith(prompt)):
                return None
            said = messages[at]["content"].strip()[-8:]
            if not messages[at].get("tool_calls") and said not in through[len(prompt) :]:
                raise Refusal("the chat template leaves out a reply's text.", f"Check the roles, or {_MARKED}.")
            span = self._span(encoded, prompt, self._without_next_header(through, len(prompt), messages[at]))
            spans.append(self._with_stop(encoded["input_ids"], *span, messages[at], is_last=at == trained[-1]))
        return Tokens(encoded["input_ids"], spans)

    def _without_next_header(self, through: str, start: int, message: Message) -> str:
        """Some templates begin another reply after the last, whether or not they are asked to."""
        said = message["content"].strip()
        if message.get("tool_calls") or through.count(said, start) != 1:
            return through
        stop = self._any_special.search(through, through.index(said, start) + len(said))
        has_more = stop and self._any_special.sub("", through[stop.end() :]).strip()
        return through[: stop.end()] if stop and has_more else through

    def _span(self, encoded: Any, prompt: str, through: str) -> tuple[int, int]:
        """The tokens that hold some of the text which `through` has beyond `prompt`."""
        if not encoded.is_fast:  # it does not say where its tokens are
            ids = encoded["input_ids"]
            return common_length(self._encode(prompt), ids), common_length(self._encode(through), ids)
        starts, ends = zip(*encoded.encodings[0].offsets, strict=True)
        return bisect.bisect_right(ends, len(prompt)), bisect.bisect_left(starts, len(through))

    def _with_stop(self, ids: list[int], start: int, stop: int, message: Message, is_last: bool) -> tuple[int, int]:
        """The span; made longer, if the template has the stop token only after it."""
        closing = []
        for token in reversed(ids[start:stop]):
            if token in self._added and self._tokenizer.decode([token]).strip():
                closing.append(token)
            elif self._tokenizer.decode([token]).strip():
                break
        if not self._special & set(closing):
            following = next((at for at in range(stop, len(ids)) if self._tokenizer.decode([ids[at]]).strip()), None)
            if following is not None and ids[following] in (self._special if closing else self._added):
                closing, stop = [ids[following]], following + 1
        if not closing:
            raise Refusal(
                "the chat template ends a reply with no special token, so the model could not learn to stop.",
                "Set data.chat_template to a file that puts {{ eos_token }} after each reply.",
            )
        if is_last and message["role"] == "assistant" and not message.get("tool_calls"):
            self.stop_tokens.add(next((it for it in reversed(closing) if it in self._special), closing[0]))
        return start, stop

    def _render(self, messages: list[Message], options: dict[str, Any], prompts: bool = False) -> str:
        return self._apply(messages, options, tokenize=False, add_generation_prompt=prompts)

    def _apply(self, messages: list[Message], options: dict[str, Any], **how: bool) -> Any:
        if self._wants_parts:
            messages = [it | {"content": [{"type": "text", "text": it["content"]}]} for it in messages]
        try:
            return self._tokenizer.apply_chat_template(messages, chat_template=self.own_template, **options, **how)
        except Exception as error:
            raise Refusal(f"the chat template refuses the conversation: {first_line(error)}") from None

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _read_template(given: str) -> str:
    if "{%" in given or "{{" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"cannot read data.chat_template={given}: {first_line(error)}.", "Name a .jinja file.") from None
