"""Replaces the descriptions of tools, so that a project can sharpen them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup


@dataclass(frozen=True)
class Descriptions(Layer):
    by_tool: Mapping[str, str]

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        sharpened = [
            replace(tool, spec=replace(tool.spec, description=self.by_tool[name]))
            for name, tool in setup.tools.items()
            if name in self.by_tool
        ]
        return await next(run, setup.adding(tools=sharpened))
