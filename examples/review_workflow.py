"""A workflow: plan, three reviewers side by side, merge, and revise until the plan is accepted.

SPRAG_MODEL=anthropic:claude-sonnet-5-6 python examples/review_workflow.py "Move our database to a new region"

`sprag serve --agent examples.review_workflow:reviewed_plan` serves the same workflow, alone or on a cluster.
"""

import asyncio
import os
import sys

from pydantic import BaseModel

from sprag import Agent, Flow, RunStopped, SpragError, models, workflow

MODEL = os.environ.get("SPRAG_MODEL") or models.default_name()
CONCERNS = ("safety", "cost", "simplicity")
MOST_ROUNDS = 3


class Review(BaseModel):
    accepted: bool
    objection: str = ""


planner = Agent(MODEL, instructions="You write short, numbered plans.")
reviewers = {
    concern: Agent(
        MODEL, instructions=f"You review a plan for {concern}. Object only to what matters.", output_type=Review
    )
    for concern in CONCERNS
}


def merge(reviews: list[Review]) -> list[str]:
    return [
        f"{concern}: {review.objection}"
        for concern, review in zip(CONCERNS, reviews, strict=True)
        if not review.accepted
    ]


@workflow(max_cost=2.0)
async def reviewed_plan(flow: Flow, task: str) -> str:
    """Write a plan that three reviewers accept."""
    plan = await flow.run("plan", planner, task)
    for rounds_left in reversed(range(MOST_ROUNDS)):
        question = f"Goal: {task}\n\nPlan:\n{plan}"
        reviews = await asyncio.gather(*(flow.run(concern, agent, question) for concern, agent in reviewers.items()))
        objections = await flow.step("merge", merge, reviews, repeatable=True)
        if not objections:
            return plan
        if rounds_left:
            plan = await flow.run(
                "revise", planner, "\n".join([question, "\nRevise it to meet these objections:", *objections])
            )
    raise RunStopped(f"The reviewers still object after {MOST_ROUNDS} rounds. {' '.join(objections)}")


if __name__ == "__main__":
    try:
        print(reviewed_plan.run_sync(" ".join(sys.argv[1:])).output)
    except SpragError as error:
        sys.exit(str(error))
