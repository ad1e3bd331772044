import array
import asyncio
import collections
import datetime
import fractions
import functools
import sys
from typing import Annotated, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field

from sprag import Agent, Run, Tool, ToolError, UsageError, tool
from sprag.testing import call


class Guest(BaseModel):
    title: str


def book(day: datetime.date, guests: list[Guest], schema: str = "plain") -> dict:
    """Book a table.

    Args:
        day: When.
    """
    return {"weekday": day.strftime("%A"), "first": guests[0].title, "schema": schema}


def test_a_function_gives_the_schema_and_gets_typed_arguments(play):
    spec = Tool.from_function(book).spec
    assert (spec.description, spec.input_schema["required"]) == ("Book a table.", ["day", "guests"])
    assert spec.input_schema["properties"]["day"] == {"type": "string", "format": "date", "description": "When."}
    assert spec.input_schema["$defs"]["Guest"]["properties"] == {"title": {"type": "string"}}
    [result] = play(call("book", day="2027-01-01", guests=[{"title": "Dr"}]), tools=[book]).results
    assert result.text == '{"weekday": "Friday", "first": "Dr", "schema": "plain"}'


def test_a_hand_written_schema_is_enforced(play):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    double = Tool.from_schema({"name": "double", "description": "Double.", "input_schema": schema}, lambda n: 2 * n)
    bad, good = play([call("double", n=0), call("double", n=4)], tools=[double]).results
    assert (bad.is_error, "less than the minimum of 1" in bad.text, good.text) == (True, True, "8")


def undocumented(city: str): ...


def opaque(lock: asyncio.Lock):
    """Lock."""


class Till:
    price = 21

    @tool(read_only=True)
    def total(self, count: int) -> int:
        """Add up an order."""
        return count * self.price

    @tool
    @classmethod
    def kind(cls) -> str:
        """Say what it is."""
        return cls.__name__

    @tool
    @staticmethod
    def vat(cents: int) -> int:
        """Work out the tax."""
        return cents // 5


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([undocumented], "docstring"),
        ([opaque], "can't be described"),
        ([Till.total], "from an object"),
        ([book, book], "Two tools"),
        ([lambda: 1], "name"),
    ],
)
def test_a_tool_that_cannot_be_described_is_refused(tools, cause):
    with pytest.raises(UsageError, match=cause):
        Agent("ollama:m", tools=tools)


def test_every_result_says_something(play):
    def act(how: str, prefix: str):
        """Act."""
        if how == "refuse":
            raise ToolError(f"{prefix} closed.")
        return sys.exit(3) if how == "exit" else None

    steps = [call("act", how=how) for how in ("quiet", "refuse", "exit")]
    assert [result.text for result in play(steps, tools=[functools.partial(act, prefix="We are")]).results] == [
        "act finished and returned nothing.",
        "We are closed.",
        "act failed with SystemExit: 3",
    ]


def test_exceptions_that_asyncio_treats_specially_are_error_results_too(play):
    def find():
        """Find."""
        return next(iter([]))

    async def race():
        """Race."""
        task = asyncio.create_task(asyncio.sleep(60))
        task.cancel()
        await task

    assert [result.is_error for result in play(call("find"), call("race"), tools=[find, race]).results] == [True, True]


def test_null_means_left_out_only_where_null_is_no_value_of_the_argument(play):
    def find(word: str, limit: int = 5, after: int | None = 1) -> str:
        """Find a word."""
        return f"{word} {limit} {after}"

    given, missing = play(
        [call("find", word="a", limit=None, after=None), call("find", word=None)], tools=[find]
    ).results
    assert (given.text, missing.is_error) == ("a 5 None", True)


def test_wrong_arguments_are_answered_in_words_or_with_the_schema_if_words_would_leave_something_out(play):
    plain, nested = play([call("read_file", file="a"), call("book")], tools=[book]).results
    assert plain.text.endswith("It takes path (string); optionally offset (integer), limit (integer).")
    assert '"$defs"' in nested.text


def test_a_method_is_bound_to_its_own_object(play):
    cheap = Till()
    cheap.price = 1
    for till, total in ((Till(), "42"), (cheap, "2")):
        calls = [call("total", count=2), call("kind"), call("vat", cents=10)]
        assert [it.text for it in play(calls, tools=[till.total, till.kind, till.vat]).results] == [total, "Till", "2"]
    assert (list(cheap.total.spec.input_schema["properties"]), cheap.total(3)) == (["count"], 3)


def test_whatever_pydantic_can_describe_is_called_as_python_would(play):
    class Visit(BaseModel, strict=True):
        day: datetime.date
        rooms: tuple[int, int]

    def stay(visit: "Visit", run: "Run[str]") -> "KnownToTheTypeCheckerOnly":  # noqa: F821
        """Stay."""
        return [visit.day.year, visit.rooms, type(run).__name__]

    def tag(
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        *,
        more: Annotated[set[int], Field(default_factory=set)],
        size: int = Field(default=1, alias="howMany", description="Count."),
    ):
        """Tag."""
        tags.append("seen")
        return [tags, more, size]

    def spread(first: int, /, second: int = 2, *rest: int, last: str = "z", **others: float):
        """Spread."""
        return [first, second, rest, last, others]

    calls = [
        call("stay", visit={"day": "2031-05-06", "rooms": [1, 2]}),
        call("stay", visit={"day": "2031-05-06", "rooms": ["1", 2]}),
        call("tag"),
        call("tag", tags=None, more="[3]", howMany=4),
        call("spread", first=1, rest=[3, 4], x="0.5"),
        call("spread", first=1, x="no number"),
    ]
    assert [it.is_error or it.text for it in play(calls, tools=[stay, tag, spread]).results] == [
        '[2031, [1, 2], "Run"]',
        True,
        '[["seen"], [], 1]',
        '[["seen"], [3], 4]',
        '[1, 2, [3, 4], "z", {"x": 0.5}]',
        True,
    ]


def test_json_text_is_read_only_where_text_is_no_value_of_the_argument(play):
    def save(names: list[str], guest: Guest | None, body: str):
        """Save."""
        return [names, guest, body]

    [result] = play(call("save", names='["a"]', guest='{"title": "Dr"}', body="[1]"), tools=[save]).results
    assert result.text == '[["a"], {"title": "Dr"}, "[1]"]'


@pytest.mark.parametrize(
    "middle",
    [
        "Args:\n    order (int): Its\n        number.\n\nKeyword Args:\n cents: Zero is all.\nNote:\n Never twice.",
        "Parameters\n----------\norder : int\n    Its\n    number.\n\nNotes\n-----\nZero is all.\nNever twice.",
        "Zero is all.\n\n:param int order: Its\n    number.\n:raises KeyError: Never twice.",
    ],
)
def test_the_whole_docstring_reaches_the_model_once(middle):
    def refund(order: int, *, cents: int = 0): ...

    refund.__doc__ = f"Refund an order.\n\n{middle}\n\nAsk first."
    spec = Tool.from_function(refund).spec
    assert spec.input_schema["properties"]["order"]["description"].split() == ["Its", "number."]
    for words in ("Refund an order.", "number.", "Zero is all.", "Never twice.", "Ask first."):
        assert str(spec).count(words) == 1, words
    assert not {"Args:", "Parameters"} & set(spec.description.splitlines())


class Table:
    def __iter__(self):
        return iter(["a"])

    def to_dict(self):
        return {"a": array.array("i", [1, 2])}


class Report:
    def __str__(self):
        return "Report(rows=[1, ..., 9])"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Table(), '{"a": [1, 2]}'),
        (range(3), "[0, 1, 2]"),
        (collections.UserDict(a=1), '{"a": 1}'),
        (fractions.Fraction(1, 3), '"1/3"'),
        (Report(), None),
        (object(), None),
    ],
)
def test_a_result_is_whole_or_an_error_that_says_the_tool_ran(play, value, text):
    def look():
        """Look."""
        return [value]

    [result] = play(call("look"), tools=[look]).results
    assert result.text == f"[{text}]" if text else result.is_error and result.text.startswith("look ran, but")


class Options(TypedDict):
    city: str
    days: NotRequired[int]


def test_keywords_can_be_unpacked_or_aliased_but_never_replace_what_is_bound(play):
    def trip(cls: str, start: Annotated[int, Field(alias="from")], run: Run | None, **options: Unpack[Options]):
        """Plan."""
        return [cls, start, bool(run), options]

    def orders(customer: str, **filters: str):
        """List."""
        return customer

    calls = [call("trip", cls="a", city="Rome", **{"from": 1}), call("orders", customer="bob"), call("orders", x="y")]
    results = play(calls, tools=[trip, functools.partial(orders, customer="ada")]).results
    assert [it.is_error or it.text for it in results] == ['["a", 1, true, {"city": "Rome"}]', True, "ada"]
