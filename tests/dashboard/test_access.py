"""Who is answered, and which requests change anything."""

import re
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client
from werkzeug.wrappers import Response

from governor import ConfigurationError, GovernorError
from governor.operate.dashboard import application, serve
from governor.operate.dashboard.access import Access
from lab.deployment import ROOT
from lab.process import Process, until
from tests.dashboard.visitor import Visitor, hidden_fields

PAUSE = {"policy": "api", "confirmed": "yes"}


def is_paused(limiter):
    return bool(limiter.status("api")["policies"][0]["holds"])


def answers(limiter, host):
    return Visitor(limiter).get("/", headers={"Host": host}).status_code == 200


def test_it_answers_only_to_loopback_names_by_default(limiter):
    own = ["localhost", "LOCALHOST:9810", "localhost.", "127.0.0.1:1", "[::1]:9810"]
    others = ["ops.example", "localhost.example", "127.0.0.1.example", "192.0.2.1", "[", ":"]
    assert [host for host in own + others if answers(limiter, host)] == own
    refusal = Visitor(limiter).get(
        "/static/style.css", headers={"Host": "ops.example", "X-Forwarded-Host": "localhost"}
    )
    assert refusal.status_code == 400 and "governor_dashboard_hosts" in refusal.text


@pytest.mark.parametrize(
    "hosts",
    [["ops.example", ".corp.example"], "OPS.example:8443, *.corp.example", ("https://ops.example/x", ".corp.example")],
)
def test_further_host_names_as_people_write_them(limiter, hosts):
    limiter.app.conf.governor_dashboard_hosts = hosts
    own = ["ops.example", "corp.example", "a.corp.example:80", "localhost"]
    assert [host for host in [*own, "a.ops.example", "notcorp.example"] if answers(limiter, host)] == own


@pytest.mark.parametrize(("name", "value"), [("hosts", ["ops*"]), ("hosts", [""]), ("hosts", True), ("password", 1234)])
def test_a_bad_setting_is_named(limiter, name, value):
    limiter.app.conf[f"governor_dashboard_{name}"] = value
    with pytest.raises(ConfigurationError, match=f"governor_dashboard_{name}"):
        application(limiter)


def test_a_server_on_every_address_answers_to_any_address_but_not_to_any_name(app):
    everywhere, one = Access.of(app, ["0.0.0.0", "box"]), Access.of(app, ["192.0.2.1"])
    assert [everywhere.answers_to(name) for name in ("192.0.2.7", "box", "ops.example")] == [True, True, False]
    assert [one.answers_to(name) for name in ("192.0.2.1", "192.0.2.7")] == [True, False]


def test_an_app_that_nobody_has_set_up_answers_only_its_own_machine(limiter, monkeypatch):
    afar = {"environ_base": {"REMOTE_ADDR": "192.0.2.1"}}
    assert Visitor(limiter).get("/", **afar).status_code == 403
    assert Visitor(limiter).get("/", environ_base={"REMOTE_ADDR": "::ffff:127.0.0.1"}).status_code == 200
    monkeypatch.setenv("GOVERNOR_DASHBOARD_HOSTS", "ops.example")
    assert Visitor(limiter).get("/", "http://ops.example", **afar).status_code == 200


def test_a_password_guards_everything(limiter):
    limiter.app.conf.governor_dashboard_password = "pässword: 1"
    visitor = Visitor(limiter)
    for path in ("/", "/policy?name=api", "/task?id=1", "/static/live.js", "/nowhere"):
        for auth in (None, ("me", ""), ("pässword: 1", "wrong")):
            refusal = visitor.get(path, auth=auth)
            assert refusal.status_code == 401 and refusal.www_authenticate.type == "basic"
    assert visitor.get("/", headers={"Authorization": "Bearer x"}).status_code == 401
    assert visitor.get("/", auth=("anyone", "pässword: 1")).status_code == 200
    assert "pässword" not in limiter.app.conf.humanize()  # as `celery report` prints it


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "ops.example"])
def test_another_address_needs_a_password(limiter, monkeypatch, host):
    monkeypatch.setenv("GOVERNOR_DASHBOARD_PASSWORD", " ")
    monkeypatch.setattr("governor.operate.dashboard.server._listen", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(ConfigurationError, match="GOVERNOR_DASHBOARD_PASSWORD"):
        serve(limiter, host, 0, False)


def test_a_port_that_is_taken(limiter, shared_redis):
    with pytest.raises(GovernorError, match=r"cannot listen on 127.0.0.1:\d+: Address already in use"):
        serve(limiter, "127.0.0.1", shared_redis.port, False)


def test_the_server_takes_its_password_from_the_environment_and_stops_cleanly(shared_redis, tmp_path, stack):
    program = f"""
import celery, governor.operate.dashboard
governor.operate.dashboard.serve(governor.Governor(celery.Celery(broker={shared_redis.url!r})), "127.0.0.2", 0, False)
"""
    env = {"GOVERNOR_DASHBOARD_PASSWORD": "sesame", "PYTHONPATH": str(ROOT)}
    server = stack.enter_context(Process([sys.executable, "-c", program], tmp_path / "log", env))
    url = until(lambda: re.search(r"(http://127.0.0.2:\d+/) \(read-only\)", server.log()))[1]
    with pytest.raises(HTTPError, match="401"):
        urlopen(url)
    assert b"Policies" in urlopen(Request(url, headers={"Authorization": "Basic OnNlc2FtZQ=="})).read()
    server.stop()
    assert server.popen.returncode == 0 and "sesame" not in server.log()


def test_every_answer_carries_a_strict_policy(limiter):
    visitor = Visitor(limiter)
    for response in (visitor.get("/"), visitor.get("/nowhere"), visitor.post("/pause")):
        policy = response.headers["Content-Security-Policy"]
        assert set(re.findall(r" ([^ ;]+)(?=;|$)", policy)) == {"'none'", "'self'"} and "unsafe" not in policy
        assert "frame-ancestors 'none'" in policy and response.headers["Cache-Control"] == "no-store"


def test_it_is_read_only_by_default(limiter):
    changer, reader = Visitor(limiter), Client(application(limiter))
    token = changer.token()
    reader.set_cookie("governor_csrf", token)
    assert 'method="post"' not in reader.get("/policy?name=api").text
    for action in ("pause", "resume", "set", "unset", "purge"):
        refusal = reader.post(f"/{action}", data=PAUSE | {"csrf_token": token})
        assert refusal.status_code == 403 and "--allow-changes" in refusal.text
    assert not is_paused(limiter)


def test_a_change_needs_a_post_from_our_own_form(limiter):
    visitor = Visitor(limiter)
    form = PAUSE | {"csrf_token": visitor.token()}
    assert visitor.get("/pause", query_string=form).status_code == 405
    refused = [
        visitor.post("/pause", data=PAUSE),
        visitor.post("/pause", data=PAUSE | {"csrf_token": "é"}),
        Visitor(limiter).post("/pause", data=form),
        Visitor(limiter).post("/pause", data=PAUSE | {"csrf_token": ""}),
        *(visitor.post("/pause", data=form, headers={"Origin": o}) for o in ("null", "http://localhost:81")),
        *(visitor.post("/pause", data=form, headers={"Sec-Fetch-Site": s}) for s in ("cross-site", "same-site")),
    ]
    assert {response.status_code for response in refused} == {403} and not is_paused(limiter)
    assert visitor.post("/pause", data=form | {"key": "x" * 300_000}).status_code == 413
    visitor.application = application(limiter, True)  # another process, which shares nothing with the first
    assert visitor.post("/pause", data=form, headers={"Origin": "http://localhost"}).status_code == 303
    assert is_paused(limiter)


def test_mounted_under_a_prefix(limiter):
    limiter.app.conf.governor_dashboard_hosts = ["ops.example"]
    site = Client(DispatcherMiddleware(Response("theirs", 404), {"/ops/limits": application(limiter, True)}))
    base = "https://ops.example"
    pages = [site.get(f"/ops/limits{path}", base, follow_redirects=True) for path in ("", "/policy?name=api")]
    links = {link for page in pages for link in re.findall(r'(?:href|src|action)="([^"#]+)', page.text)}
    assert len(links) > 8 and all(link.startswith("/ops/limits/") for link in links)
    assert all(site.get(link, base).status_code == 200 for link in links if "/static/" in link)
    cookie = site.get_cookie("governor_csrf", "ops.example", "/ops/limits")
    assert cookie.secure and cookie.http_only
    done = site.post("/ops/limits/pause", base, data=hidden_fields(pages[1]) | PAUSE)
    assert done.location.startswith("/ops/limits/policy?") and is_paused(limiter)
