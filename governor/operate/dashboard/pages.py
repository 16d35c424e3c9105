"""The pages that only read."""

from flask import Flask, abort, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from governor.app.settings import is_enabled
from governor.errors import GovernorError, Outage, StoreError
from governor.operate.dashboard import changes
from governor.operate.dashboard.reasons import TONES, reason_of
from governor.operate.dashboard.source import Source, key_in, status_of

PAGE = 10  # waiting tasks


def add(site: Flask, source: Source) -> None:
    @site.get("/")
    def overview() -> str:
        policies, wanted = source.status()["policies"], request.args.get("q", "").strip()
        rows = [(policy, reason_of(policy)) for policy in policies if wanted.casefold() in policy["name"].casefold()]
        rows.sort(key=lambda row: TONES.index(row[1].tone))
        return render_template(
            "overview.html", policies=policies, enabled=is_enabled(source.app), rows=rows, wanted=wanted
        )

    # Names and ids go in the query, since a path cannot carry every one: "a/b" and ".." are names.
    @site.get("/policy")
    def policy() -> str:
        name, key = request.args.get("name") or abort(404), key_in(request.args)
        state = status_of(source, name, key)
        tasks = source.waiting(name, key=key, limit=PAGE, cursor=request.args.get("cursor") or None)
        notice = changes.notice(request.args)
        return render_template("policy.html", policy=state, key=key, tasks=tasks, notice=notice)

    @site.get("/task")
    def task() -> str:
        task_id = request.args.get("id", "").strip()
        return render_template("task.html", task_id=task_id, found=source.find(task_id) if task_id else None)

    @site.errorhandler(StoreError)
    def outage(error: StoreError) -> ResponseReturnValue:
        title = "Redis is down" if isinstance(error, Outage) else "Redis refuses the dashboard"
        return render_template("outage.html", title=title, error=str(error)), 503

    @site.errorhandler(GovernorError)
    def refused(error: GovernorError) -> ResponseReturnValue:
        return render_template("error.html", title="That did not work", error=str(error)), 400

    @site.errorhandler(HTTPException)
    def failed(error: HTTPException) -> ResponseReturnValue:
        page = render_template("error.html", title=error.name, error=error.description)
        return page, error.code or 500, error.get_headers()
