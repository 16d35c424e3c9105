"""The pages in Chromium: their script, their layout, and the keyboard."""

import threading
from urllib.parse import urlencode

import pytest
from celery import Celery
from selenium.webdriver import ActionChains, Keys
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from governor import Governor, LeakyBucket, Policy
from governor.operate.dashboard import application
from lab.browser import Browser, is_installed
from lab.process import until
from tests.conftest import require
from tests.dashboard.line import MARKUP
from tests.support import await_waiting

pytestmark = pytest.mark.xdist_group("dashboard")


@pytest.fixture(scope="module")
def chromium():
    require(is_installed(), "Chromium, with its driver,")
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    chromium.get("about:blank")
    chromium.screen(1200, 800)
    chromium.get_log("browser")
    return chromium


@pytest.fixture
def mount(stack):
    def mount(limiter):
        site = DispatcherMiddleware(Response(status=404), {"/ops": application(limiter, True)})
        server = make_server("127.0.0.1", 0, site, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        stack.callback(server.shutdown)
        server.url = f"http://127.0.0.1:{server.port}/ops/"
        return server

    return mount


def press(browser, *keys):
    ActionChains(browser, duration=0).send_keys(*keys).perform()


def tab_to(browser, label):
    for _ in range(30):
        press(browser, Keys.TAB)
        if browser.value("document.activeElement.closest('label, a, button')?.innerText ?? ''").startswith(label):
            return
    pytest.fail(f"the keyboard does not reach {label!r}")


def see(browser, words, selector="main"):
    until(lambda: words in browser.text(selector), what=repr(words))


def test_a_search_and_a_purge_by_keyboard_alone(browser, mount, line):
    ids = line.fill("keyboard", ["a"] * 6, 4)
    url = mount(line.limiter).url
    browser.get(url)
    press(browser, "/", ids[-1], Keys.ENTER)
    see(browser, "Ahead of it 3")
    tab_to(browser, "keyboard")
    press(browser, Keys.ENTER)
    see(browser, "Waiting tasks")
    tab_to(browser, "Purge")
    press(browser, Keys.ENTER)
    tab_to(browser, "Key")
    press(browser, "tenant=a", Keys.ENTER)
    see(browser, "Purge 4 tasks from tenant=a")
    tab_to(browser, "Purge 4 tasks")
    press(browser, Keys.ENTER)
    see(browser, "Purged 4 tasks.")
    await_waiting(line.fleet, 0, "keyboard")
    assert all(
        name.startswith(url) for name in browser.value("performance.getEntriesByType('resource').map(e => e.name)")
    )
    assert browser.get_log("browser") == []  # where a breach of the content security policy would show


def test_a_page_follows_the_fleet_and_keeps_what_is_being_typed(browser, mount, line):
    browser.get(mount(line.limiter).url + "policy?name=live")
    assert browser.value("document.querySelector('.bars').getBBox().height") == 0
    tab_to(browser, "Pause")
    press(browser, Keys.ENTER)
    tab_to(browser, "For")
    press(browser, "1")
    line.fill("live", ["a"] * 5, 3)
    see(browser, "Waiting 3")
    until(lambda: browser.value("document.querySelector('.bars').getBBox().height"), what="a bar")
    press(browser, "0m", Keys.ENTER)
    see(browser, "3 waiting tasks, and any that arrive, for 10m")


def test_the_focus_stays_with_a_row_that_moves(browser, mount, app):
    limiter = Governor(app, policies=[Policy(name, LeakyBucket("1/s")) for name in ("first", "second")])
    browser.get(mount(limiter).url)
    tab_to(browser, "first")
    limiter.pause("second")
    see(browser, "second Paused", "tbody tr")
    assert browser.value("document.activeElement.innerText") == "first"


def test_names_keys_and_ids_stay_text(browser, mount, line):
    key = "<script>document.title='run'</script>\"'>"
    line.limiter.pause(MARKUP)
    line.fleet.send(MARKUP, [key], task_id=MARKUP)
    await_waiting(line.fleet, 1, MARKUP)
    browser.get(mount(line.limiter).url)
    for link, shown in [("tbody a[href*=img]", key), ("#keys a", key), ("#waiting a", f"tasks.{MARKUP}")]:
        browser.get(browser.value(f"document.querySelector({link!r}).href"))
        assert shown in browser.text("main") and MARKUP in browser.text("main")
        assert browser.value("document.querySelectorAll('main img, main script').length") == 0
    assert browser.get_log("browser") == []


def test_a_phone_needs_no_sideways_scrolling_in_light_or_dark(browser, mount, line):
    ids = line.fill("phone", ["w" * 50] * 4, 2)
    url, grounds = mount(line.limiter).url, set()
    pages = ["", "policy?name=phone", f"task?id={ids[-1]}", "policy?" + urlencode({"name": MARKUP})]
    for page, scheme in zip(pages, ["light", "dark"] * 2, strict=True):
        browser.screen(340, 700, phone=True, scheme=scheme)
        browser.get(url + page)
        edges = browser.value("[...document.querySelectorAll('body *')].map(e => e.getBoundingClientRect().right)")
        assert max(edges) <= 340
        grounds.add(browser.value("getComputedStyle(document.body).backgroundColor"))
    assert len(grounds) == 2


def test_it_says_when_redis_or_itself_is_down_and_comes_back(browser, mount, redis):
    app = Celery(broker=redis.url, set_as_current=False)
    server = mount(Governor(app, policies=[Policy("api", LeakyBucket("1/s"))]))
    browser.get(server.url)
    redis.kill()
    see(browser, "Redis is down", "#trouble")
    assert "api" in browser.text("tbody")
    browser.refresh()
    see(browser, "Redis is down")
    redis.launch()
    see(browser, "api", "tbody")
    server.shutdown()
    see(browser, "The dashboard does not answer", "#trouble")
