"""Render and tokenise one conversation, and decode what is learned."""

import itertools

from kfp_finetune.data.chat_template import ChatTemplate
from kfp_finetune.data.conversations import Conversation
from kfp_finetune.data.templating import Renderer
from kfp_finetune.data.tokenization import Encoder
from kfp_finetune.data.turn_forms import read_turns


class Pipeline:
    """The template, the renderer and the encoder, as preparation joins them."""

    def __init__(self, tokenizer, *, stops=(), as_text=True, **arguments):
        self.template = ChatTemplate(
            tokenizer, arguments, tokenizer.convert_tokens_to_ids([*stops])
        )
        self.renderer = Renderer(tokenizer, self.template, as_text=as_text)
        self.encoder = Encoder(tokenizer, self.template.prompt_end)

    def rows(self, messages, tools=None):
        is_text = isinstance(messages, str)
        content = messages if is_text else Conversation(read_turns(messages, "messages"), tools)
        return [*itertools.chain(*self.encoder.encode(self.renderer.render(content)))]


def encode(tokenizer, messages, tools=None, **options):
    (row,) = Pipeline(tokenizer, **options).rows(messages, tools)
    return row


def learned_runs(*rows):
    """Give the ids before each run of learned tokens, and the ids in it."""
    found = []
    for row in rows:
        for learned, run in itertools.groupby(range(len(row.ids)), row.learned.__getitem__):
            if learned:
                positions = list(run)
                found.append((row.ids[: positions[0]].tolist(), row.ids[positions].tolist()))
    return found


def learned_texts(tokenizer, *rows):
    return [tokenizer.decode(ids) for _, ids in learned_runs(*rows)]
