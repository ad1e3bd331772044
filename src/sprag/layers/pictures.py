"""Keeps images and PDFs from wedging a run. One that a provider refuses would otherwise fail every later request."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from sprag.core.history import History
from sprag.core.layer import Layer, NextModel
from sprag.core.messages import Media, Message, ModelError, Part, Reply, Request, Text, media_in
from sprag.core.run import Run
from sprag.media import PDF, text_of_pages, with_stand_ins
from sprag.util.text import clip, some

REFUSED = "{text} (The model's provider refused this file, so you can't see it.{instead})"
DROPPED = "{text} (No longer shown, to keep requests small. Read it again if you need it.)"


@dataclass(frozen=True)
class Pictures(Layer):
    """Past `most` files or `most_bytes`, the older half gives way to words, since providers limit a request."""

    most: int = 80
    most_bytes: int = 20_000_000

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        history = run.history
        if not history.media or request.purpose == "summary":
            return await next(run, request)
        while request.purpose == "step" and len(history.media) > 1 and self._is_too_much(history.media):
            run.record(history.restarted("pictures", _without_the_older_half(history)))
        try:
            return await next(run, request)
        except ModelError as error:
            if error.kind != "bad_request":
                raise
            refusal = error
        # The error may have another cause, so the history changes only once a request without them has worked.
        newest = _newest(history.messages)
        for suspects in dict.fromkeys([tuple(newest), tuple(history.media)]):
            stand_in = partial(_in_words, run, suspects)
            with suppress(ModelError):
                reply = await next(run, replace(request, messages=with_stand_ins(request.messages, stand_in)))
                run.record(history.restarted("pictures", with_stand_ins(history.messages, stand_in)))
                run.notify(f"The model can't be shown {some([part.text.strip() for part in suspects])}. {refusal}")
                return reply
        raise refusal

    def _is_too_much(self, media: Sequence[Media]) -> bool:
        return len(media) > self.most or sum(part.size for part in media) > self.most_bytes


def _newest(messages: Sequence[Message]) -> list[Media]:
    return next(filter(None, map(media_in, reversed(messages))), [])


def _without_the_older_half(history: History) -> list[Message]:
    older = iter(history.media[: len(history.media) // 2])
    return with_stand_ins(history.messages, lambda it: Text(DROPPED.format(text=it.text)) if next(older, None) else it)


def _in_words(run: Run, suspects: Collection[Media], part: Media) -> Part:
    if part not in suspects:
        return part
    data = run.journal.load([part.blob]).get(part.blob) if part.media_type == PDF else None
    text = run.mask(clip(text_of_pages(data), 40_000)).strip() if data else ""
    return Text(REFUSED.format(text=part.text, instead=f" Its text, without the pictures, is:\n{text}" if text else ""))
