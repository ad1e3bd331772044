"""Keeps attached files and pictures from wedging a run. One that can't be sent would fail every later request."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from sprag.core.history import History
from sprag.core.layer import Layer, NextModel
from sprag.core.messages import Media, Message, Model, ModelError, Note, Part, Reply, Request, Text, media_in
from sprag.core.run import Run
from sprag.errors import DoesNotFit
from sprag.media import PDF, text_of_pages, with_stand_ins
from sprag.util.text import clip, short_hash, some

REFUSED = "{text} (The model's provider refused this file, so you can't see it.{instead})"
WHOLE_IN = "\n[The whole is in {path}: use read_file or grep on it.]"
TOO_LARGE = "{text} (This file is too large for you to see.{instead})"
_USUAL_WINDOW = 200_000
DROPPED = "{text} (No longer shown, to keep requests small. Read it again if you need it.)"


@dataclass(frozen=True)
class Attachments(Layer):
    """Past `most` files, `most_bytes` or half the window, the older half gives way to words."""

    most: int = 80
    most_bytes: int = 20_000_000

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        history = run.history
        if isinstance(history.messages[-1], Note):
            await _shorten_long_texts(run, request.model)
        if not history.media:
            return await next(run, request)
        window = await request.model.window() or _USUAL_WINDOW
        while self._is_too_much(history.media, window):
            if len(history.media) > 1:
                fewer = _without_the_older_half(history)
            else:
                run.notify(f"{history.media[0].text.strip()} is too large for the model, which gets only its text.")
                fewer = with_stand_ins(history.messages, partial(_in_words, run, TOO_LARGE, window, history.media))
            run.record(history.restarted("attachments", fewer))
        try:
            return await next(run, request)
        except (ModelError, DoesNotFit) as error:
            if isinstance(error, ModelError) and error.kind != "bad_request":
                raise
            refusal = error
        # The error may have another cause, so the history changes only once a request without them has worked.
        newest = _newest(history.messages)
        for suspects in dict.fromkeys([tuple(newest), tuple(history.media)]):
            stand_in = partial(_in_words, run, REFUSED, window, suspects)
            with suppress(ModelError, DoesNotFit):
                reply = await next(run, replace(request, messages=with_stand_ins(request.messages, stand_in)))
                run.record(history.restarted("attachments", with_stand_ins(history.messages, stand_in)))
                run.notify(f"The model can't be shown {some([part.text.strip() for part in suspects])}. {refusal}")
                return reply
        raise refusal

    def _is_too_much(self, media: Sequence[Media], window: int) -> bool:
        size, tokens = sum(part.size for part in media), sum(part.tokens for part in media)
        return len(media) > self.most or size > self.most_bytes or tokens > window // 2


async def _shorten_long_texts(run: Run, model: Model) -> None:
    """Cut the text files of the latest messages to about a fifth of the window. The model can read the rest."""
    latest = list(takewhile(lambda it: isinstance(it, Note), reversed(run.history.messages)))
    files = [part for it in latest if isinstance(it, Note) for part in it.parts[1:] if isinstance(part, Text)]
    if not files or sum(len(it.text) for it in files) <= (room := await model.window() or _USUAL_WINDOW):
        return

    def shortened(part: Part) -> Part:
        if part not in files or len(part.text) <= room // len(files):
            return part
        where = ""
        if run.workspace:
            (path := run.workspace.outputs / f"{short_hash(part.text)}.txt").write_bytes(part.text.encode())
            where = WHOLE_IN.format(path=path)
        return Text(clip(part.text, room // len(files) * 3 // 4) + where)

    def with_less(note: Note) -> Note:
        return replace(note, content=(note.parts[0], *map(shortened, note.parts[1:])))

    messages = [with_less(it) if isinstance(it, Note) and it in latest else it for it in run.history.messages]
    run.record(run.history.restarted("attachments", messages))
    run.notify("What you attached is too long for the model's window, so it gets the start and the end.")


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
