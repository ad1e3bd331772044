import asyncio
import datetime
import functools
import sys

import pytest
from pydantic import BaseModel

from sprag import Agent, Tool, ToolError, UsageError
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


def starred(*cities: str):
    """Many."""


@pytest.mark.parametrize(
    ("tools", "cause"),
    [([undocumented], "docstring"), ([starred], "by name"), ([book, book], "Two tools"), ([lambda: 1], "name")],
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
