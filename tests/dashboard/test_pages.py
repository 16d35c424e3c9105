"""What the pages say, and what the changes do, with tasks waiting on a real worker."""

import html
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery
from werkzeug.test import Client
from werkzeug.wrappers import Response

from governor import Concurrency, FixedWindow, Governor, LeakyBucket, Policy, RetryAfter, TokenBucket
from governor.operate.binding import reconsider
from governor.operate.dashboard.reasons import reason_of
from lab.process import until
from tests.dashboard.line import MARKUP
from tests.dashboard.visitor import Visitor, words
from tests.support import await_waiting
from tests.test_docs import blocks

pytestmark = pytest.mark.xdist_group("dashboard")


def test_one_glance_says_why_tasks_wait(line):
    line.fill("why", ["a"] * 6 + ["b"] * 2, 6)
    visitor, why = Visitor(line.limiter), "At its limit Tasks wait for the limit “hourly”, 2/h."
    assert re.search(rf"why {why} \S+ 6 ", visitor.read(q=" WHY "))
    page = visitor.read("/policy", name="why")
    assert why in page and "0 left, 2 used" in page and re.search(r"Busiest keys tenant=a ?[456] ", page)
    line.limiter.pause("why", duration="2h")
    assert re.search(r"why Paused Nothing starts for (2h|1h 59m) more", visitor.read())


def test_a_vendors_refusal(line):
    line.fill("vendor", [("a", 0, "", "refused")], 1)
    assert "Held The vendor said to back off (RetryAfter), for " in Visitor(line.limiter).read("/policy", name="vendor")


def test_a_key_has_a_page_with_its_own_quota(line):
    line.fill("tenants", [7] * 5 + [8], 2)
    until(lambda: "tenants/8" in line.fleet.seen())
    visitor = Visitor(line.limiter)
    assert "0 left, 3 used" in visitor.read("/policy", name="tenants", key="tenant=7")
    other = visitor.read("/policy", name="tenants", key=" 8 ")
    assert "2 left, 1 used" in other and "Tasks wait" not in other


def test_the_search_by_task_id(line):
    ids = line.fill("find", ["a"] * 6, 4)
    visitor = Visitor(line.limiter)
    page = visitor.read("/task", id=f" {ids[-1]}\n")
    assert "It waits for the limit “hourly”, in find." in page and "Ahead of it 3 " in page
    assert "No task with this id is in line" in visitor.read("/task", id="nothing")


def test_the_pages_of_waiting_tasks_hold_each_once(line):
    ids = line.fill("pages", [n % 3 for n in range(27)], 25)
    visitor, address, seen = Visitor(line.limiter), "/policy?name=pages", []
    while address:
        page = visitor.get(address).text
        seen += re.findall(r'href="/task\?id=([^"]+)', page)
        address = html.unescape("".join(re.findall(r'id="next"[^>]* href="([^"#]+)', page)))
    assert len(seen) == len(set(seen) & set(ids)) == 25


def test_secrets_stay_masked_and_arguments_unseen(line):
    ids = line.fill("secrets", [("a", 0, "hunter2", "Dear Ann")] * 3, 2)
    visitor = Visitor(line.limiter)
    line.limiter.pause("secrets", key="hunter2")
    pages = [visitor.get(path) for path in ("/", "/policy?name=secrets", f"/task?id={ids[-1]}")]
    pages.append(visitor.ask("purge", "secrets"))
    assert not any("hunter2" in page.text or "Dear Ann" in page.text for page in pages)
    masked = re.search(r"api_key=\*\*\*[\w-]{6}", words(pages[1]))[0]
    assert "key=api_key" not in pages[1].text  # a link would lead to another key
    assert "type its whole value" in words(visitor.ask("resume", "secrets", key=masked))
    question = visitor.ask("resume", "secrets", key="hunter2")
    assert masked in words(question) and "hunter2" not in words(question)
    assert "Resumed." in visitor.confirm(question)


def test_a_purge_gives_the_count_first(line):
    line.limiter.pause("purge")
    line.fill("purge", ["a"] * 5 + ["b"] * 3, 8)
    visitor = Visitor(line.limiter)
    question = visitor.ask("purge", "purge", key="tenant=a")
    assert "Purge 5 tasks from tenant=a in “purge”?" in words(question) and line.status("purge")["waiting"] == 8
    assert "Purged 5 tasks." in visitor.confirm(question)
    await_waiting(line.fleet, 3, "purge")
    assert "No waiting task matched" in visitor.confirm(visitor.ask("purge", "purge", key="tenant=c"))


def test_a_purge_by_argument(line):
    line.limiter.pause("where")
    for campaign in (42, 42, 43, 43, 43):
        line.fleet.task("where", "a", campaign=campaign).delay()
    await_waiting(line.fleet, 5, "where")
    visitor = Visitor(line.limiter)
    question = visitor.ask("purge", "where", where="campaign = 42", duration="10m")
    assert "Purge 2 tasks" in words(question) and "Purged 2 tasks." in visitor.confirm(question)
    await_waiting(line.fleet, 3, "where")
    assert "fails matching tasks as they arrive" in visitor.read(q="where")
    assert "Purging arrivals" in visitor.confirm(visitor.ask("resume", "where"))
    [label_digest] = re.findall(r'name="label_digest" value="(.*?)"', visitor.get("/policy?name=where").text)
    question = visitor.ask("stop_purge", "where", label_digest=label_digest)
    assert "Stop the purge of campaign=42 in “where”?" in words(question)
    assert "Purging arrivals" not in visitor.confirm(question)


def test_pause_resume_set_and_unset(limiter):
    visitor = Visitor(limiter)

    def state(field):
        return limiter.status("api")["policies"][0][field]

    question = visitor.ask("pause", duration=" 5m ")
    assert "0 waiting tasks, and any that arrive, for 5m" in words(question) and not state("holds")
    assert "Paused." in visitor.confirm(question) and 0 < state("holds")[0]["seconds"] <= 300
    assert "Resumed." in visitor.confirm(visitor.ask("resume")) and not state("holds")
    assert "Nothing was held" in visitor.confirm(visitor.ask("resume"))
    assert "no task has had that key" in visitor.confirm(visitor.ask("pause", key="tenant=typo"))
    question = visitor.ask("set", limit="daily", rate="4,500", key="tenant=7")
    assert "Set “daily” to 4,500/d for tenant=7 in “api”?" in words(question) and not state("overrides")
    visitor.confirm(question)
    assert state("overrides") == [{"limit": "daily", "key": "tenant=7", "rate": "4500/d"}]
    assert "is removed" in visitor.confirm(visitor.ask("unset", limit="daily", key="tenant=7"))
    assert not state("overrides")


@pytest.mark.parametrize(
    ("action", "fields", "cause"),
    [
        ("pause", {"duration": "soon"}, "a pause must be"),
        ("purge", {"duration": "0"}, "above 0"),
        ("pause", {"key": "tennant=7"}, "tennant"),
        ("set", {"limit": "rate", "rate": "1000/M"}, "minutes or months"),
        ("set", {"limit": "rate", "rate": ""}, "is not a rate"),
        ("set", {"limit": "rat", "rate": "5"}, "'rat'"),
        ("set", {"limit": "rate", "rate": "5", "key": "7"}, "all keys share"),
        ("purge", {"where": "42"}, "campaign=42"),
    ],
)
def test_bad_input_is_named_before_anyone_is_asked(limiter, action, fields, cause):
    refusal = Visitor(limiter).ask(action, **fields)
    assert refusal.status_code == 400 and cause in words(refusal)
    assert all(f'value="{value}"' in refusal.text for name, value in fields.items() if name != "limit")


def test_bad_addresses(limiter):
    visitor = Visitor(limiter)
    for path in ("/policy", "/policy?name=apj", "/policy?name=api&cursor=x", "/policy?name=api&key=a%3D1", "/x"):
        assert visitor.get(path).status_code in (400, 404)
    assert "Call us" not in visitor.read("/policy", name="api", done="purge", count="Call us")
    assert "\u202e" not in visitor.read("/task", id="\u202eabc") and "No id" in visitor.read("/task")
    assert "No policy has" in visitor.read(q=MARKUP)


def test_two_hundred_policies_with_the_stopped_one_first(app):
    limiter = Governor(app, policies=[Policy(f"p{n:03}", LeakyBucket("5/s")) for n in range(200)])
    limiter.pause("p150")
    names = re.findall(r"\bp\d{3}\b", Visitor(limiter).read())
    assert names == ["p150", *(f"p{n:03}" for n in range(200) if n != 150)]


@pytest.mark.parametrize(
    ("limits", "heading"),
    [
        ([LeakyBucket("50/s"), FixedWindow("1000/d", name="daily")], "Starts a second “rate”, 50/s"),
        ([LeakyBucket("12/m")], "Starts in each 5 seconds “rate”, 12/m"),
        ([TokenBucket("600/m"), TokenBucket("60/m", cost="n")], "Starts a second “rate”, 600/m: 10/s on average"),
        ([FixedWindow("2400/d")], "Starts a second “rate”, 2,400/d: 1.7/m on average"),
        ([Concurrency(2), LeakyBucket("1/s", key="tenant")], "Starts a second No line"),
    ],
)
def test_the_plot_draws_only_a_limit_in_its_own_units(app, limits, heading):
    assert heading in Visitor(Governor(app, policies=[Policy("api", *limits)])).read("/policy", name="api")


def test_what_an_adaptive_policy_has_learned(app):
    limiter = Governor(app, policies=[Policy("api", LeakyBucket("100/s"), adaptive=True)])
    for _ in range(2):
        with pytest.raises(RetryAfter), limiter.acquire("api"):
            raise RetryAfter(0.05)
    learned = until(lambda: limiter.status("api")["policies"][0]["limits"][0]["learned"])
    assert learned != "100/s"
    assert "Learned from the vendor; configured as 100/s" in Visitor(limiter).read("/policy", name="api")


def test_a_spent_quota_and_a_line_with_no_worker(app):
    quota = FixedWindow("2/month", start=datetime.now(UTC) - timedelta(hours=1))
    queue = app.conf.governor_namespace
    limiter = Governor(app, policies=[Policy("api", quota), Policy("mail", LeakyBucket("1/s"), queues=[queue])])
    app.send_task("anything", queue=queue)
    with ThreadPoolExecutor() as pool:
        assert limiter.try_acquire("api") and "50%" in Visitor(limiter).read()
        assert limiter.try_acquire("api")
        caller = pool.submit(limiter.acquire("api", timeout=40).__enter__)
        try:
            until(lambda: "api Quota spent The quota “rate”, 2/month, resets in " in Visitor(limiter).read())
            assert "A caller of acquire" in Visitor(limiter).read("/policy", name="api")
        finally:
            limiter.reset("api")
        caller.result(30)
    assert "mail No worker" in Visitor(limiter).read()


@pytest.mark.parametrize(
    ("limit", "starts", "remaining", "word"),
    [
        (LeakyBucket("20/s"), 19, 1, "At its limit"),
        (LeakyBucket("20/s"), 5, 1, "Waiting"),
        (LeakyBucket("2/m"), 0, 1, "At its limit"),
        (TokenBucket("100/m"), 0, 0, "At its limit"),
        (TokenBucket("100/m"), 0, 90, "Waiting"),
        (TokenBucket("100/m", cost="n"), 0, 90, "At its limit"),
    ],
)
def test_a_limit_with_room_is_not_blamed_for_busy_workers(app, limit, starts, remaining, word):
    [policy] = Governor(app, policies=[Policy("api", limit)]).status()["policies"]
    policy["limits"][0] |= {"remaining": remaining, "used": 100 - remaining}
    line = {"waiting": 50, "eligible": 50, "oldest_wait": 30, "in_use": True, "binding": policy["limits"][0]["name"]}
    assert reason_of(reconsider(policy | line | {"history": [starts] * 60})).word == word


def test_with_every_limit_off(limiter):
    limiter.app.conf.governor_enabled = False
    assert all("Every limit is off" in Visitor(limiter).get(path).text for path in ("/", "/policy?name=api"))


def test_a_wrong_password_for_redis_is_not_shown(new_redis):
    server = new_redis("--requirepass", "right")
    app = Celery(broker=server.url.replace("//", "//:hunter2@"), set_as_current=False)
    page = Visitor(Governor(app)).get("/")
    assert page.status_code == 503 and "Redis refuses" in page.text and "hunter2" not in page.text


def test_the_manuals_example_of_a_login(limiter):
    names = {"app": limiter.app, "governor": limiter, "site": Response(), "is_staff": lambda e: "HTTP_STAFF" in e}
    exec(blocks("docs/dashboard.md")[0], names)
    site, where = Client(names["application"]), ("/limits/", "https://ops.example.com")
    assert site.get(*where).status_code == 403
    assert "/limits/policy?name=api" in site.get(*where, headers={"Staff": "1"}).text
