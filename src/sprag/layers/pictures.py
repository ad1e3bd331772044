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
TOO_LARGE = "{text} (This file is too large for you to see.{instead})"
_USUAL_WINDOW = 200_000
DROPPED = "{text} (No longer shown, to keep requests small. Read it again if you need it.)"


@dataclass(frozen=True)
class Pictures(Layer):
    """Past `most` files, `most_bytes` or half the window, the older half gives way to words."""

    most: int = 80
    most_bytes: int = 20_000_000

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        history = run.history
        if not history.media:
            return await next(run, request)
        window = await request.model.window() or _USUAL_WINDOW
        while self._is_too_much(history.media, window):
            if len(history.media) > 1:
                fewer = _without_the_older_half(history)
            else:
                run.notify(f"{history.media[0].text.strip()} is too large for the model, which gets only its text.")
                fewer = with_stand_ins(history.messages, partial(_in_words, run, TOO_LARGE, window, history.media))
            run.record(history.restarted("pictures", fewer))
        try:
            return await next(run, request)
        except ModelError as error:
            if error.kind != "bad_request":
                raise
            refusal = error
        # The error may have another cause, so the history changes only once a request without them has worked.
        newest = _newest(history.messages)
        for suspects in dict.fromkeys([tuple(newest), tuple(history.media)]):
            stand_in = partial(_in_words, run, REFUSED, window, suspects)
            with suppress(ModelError):
                reply = await next(run, replace(request, messages=with_stand_ins(request.messages, stand_in)))
                run.record(history.restarted("pictures", with_stand_ins(history.messages, stand_in)))
                run.notify(f"The model can't be shown {some([part.text.strip() for part in suspects])}. {refusal}")
                return reply
        raise refusal

    def _is_too_much(self, media: Sequence[Media], window: int) -> bool:
        size, tokens = sum(part.size for part in media), sum(part.tokens for part in media)
        return len(media) > self.most or size > self.most_bytes or tokens > window // 2


def _newest(messages: Sequence[Message]) -> list[Media]:
    return next(filter(None, map(media_in, reversed(messages))), [])


def _without_the_older_half(history: History) -> list[Message]:
    older = iter(history.media[: len(history.media) // 2])
    return with_stand_ins(history.messages, lambda it: Text(DROPPED.format(text=it.text)) if next(older, None) else it)


def _in_words(run: Run, template: str, room: int, suspects: Collection[Media], part: Media) -> Part:
    if part not in suspects:
        return part
    data = run.journal.load([part.blob]).get(part.blob) if part.media_type == PDF else None
    text = run.mask(clip(text_of_pages(data), room)).strip() if data else ""
    return Text(
        template.format(text=part.text, instead=f" Its text, without the pictures, is:\n{text}" if text else "")
    )
