import pytest

from sprag.util.markers import items, without_rules

TEXT = """# Rules

- Use uv,
  never pip. <!-- sprag:uv -->
  - Even in CI.
1. Run the tests. <!-- SPRAG: Tests -->
Then rest.

~~~
- Not an item. <!-- sprag:uv -->
~~~

Be brief. <!-- sprag:brief -->
* * *
"""


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")])
def test_items_are_read_as_markdown_reads_them(text):
    assert [(item.lines.start + 1, item.advice, item.rules) for item in items(text)] == [
        (1, "Rules", ()),
        (3, "Use uv, never pip.", ("uv",)),
        (5, "Even in CI.", ()),
        (6, "Run the tests.", ("tests",)),
        (7, "Then rest.", ()),
        (13, "Be brief.", ("brief",)),
    ]


def test_removing_a_rule_leaves_every_other_byte():
    assert without_rules(TEXT, ["uv"]) == TEXT.replace("- Use uv,\n  never pip. <!-- sprag:uv -->\n", "")
    assert without_rules(TEXT, ["tests"]) == TEXT.replace("1. Run the tests. <!-- SPRAG: Tests -->\n", "")
