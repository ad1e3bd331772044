"""Start the application: python -m examples.compliance_review [--scripted]"""

import argparse
import os
import sys
from contextlib import suppress
from pathlib import Path

from sprag import SpragError, models
from sprag.server import bind, serve

from .app import create
from .library import Library
from .reviewer import reviewer
from .scripted import scripted_reviewer
from .store import Store

INVENTED_CODE = Path(__file__).with_name("invented_code")


def main() -> None:
    parser = argparse.ArgumentParser(description="Review structural reports against a building code.")
    parser.add_argument("--scripted", action="store_true", help="replay fixed findings for the sample reports; no key")
    parser.add_argument("--model", default=os.environ.get("SPRAG_MODEL"), help="such as anthropic:claude-sonnet-5-6")
    parser.add_argument("--code", type=Path, default=INVENTED_CODE, help="a folder of Markdown or text sections")
    parser.add_argument(
        "--data", type=Path, default=Path("compliance-data"), help="where reports and findings are kept"
    )
    parser.add_argument("--port", type=int, default=8766)
    options = parser.parse_args()

    options.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    library, store = Library(options.code), Store(options.data / "reviews.db")
    model = scripted_reviewer() if options.scripted else models.connect(options.model or models.default_name())
    agent = reviewer(model, library, store, options.data / "journal.db")
    service, app = create(agent, store, library, scripted=options.scripted, invented=options.code == INVENTED_CODE)
    listener, url = bind("127.0.0.1", options.port)
    print(f"Loaded {len(library)} sections. Model: {model.name}.\nOpen {url}/#token={service.token}", flush=True)
    with suppress(KeyboardInterrupt):
        serve(service, app, listener)


try:
    main()
except SpragError as error:
    sys.exit(str(error))
