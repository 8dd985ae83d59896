"""Render and tokenise one conversation, and decode what is learned."""

import itertools

from kfp_finetune.data.conversations import Conversation, read_turns
from kfp_finetune.data.templating import Renderer
from kfp_finetune.data.tokenization import Encoder


def encode(tokenizer, messages, tools=None):
    conversation = Conversation(read_turns(messages, "messages"), tools)
    return Encoder(tokenizer).encode([Renderer(tokenizer).render(conversation)])[0]


def learned_texts(tokenizer, row):
    runs = itertools.groupby(zip(row.ids, row.learned, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for learned, run in runs if learned]
