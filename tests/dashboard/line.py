"""Tasks that wait on a real worker."""

from governor import Governor
from lab.process import until
from tests.support import await_waiting

MARKUP = "../<img src=x onerror=\"document.title='run'\">&amp;{{7*7}}/?#"
TASKS = f"""
from governor import *

def define(name, *limits, **options):
    @app.task(base=GovernedTask, name=f"tasks.{{name}}", policy=Policy(name, *limits, **options))
    def call(tenant, campaign=0, api_key="", letter=""):
        record(f"{{name}}/{{tenant}}")
        if letter == "refused":
            raise RetryAfter(600)

for name in ("why", "find", "pages", "purge", "where", "keyboard", "live", "phone", {MARKUP!r}):
    define(name, SlidingWindowLog("2/h", name="hourly"), fair_by="tenant")
define("tenants", SlidingWindowLog("3/h", key="tenant", name="each"))
define("secrets", SlidingWindowLog("1/h", key="api_key"))
define("vendor", LeakyBucket("10/s"))
"""


class Line:
    def __init__(self, fleet):
        self.fleet, self.limiter = fleet, Governor(fleet.app)

    def fill(self, policy, calls, waiting):
        """Returns the tasks' ids."""
        sent = self.fleet.send(policy, calls)
        await_waiting(self.fleet, waiting, policy)
        until(lambda: self.status(policy)["binding"] and not self.status(policy)["in_broker"])
        return [result.id for result in sent]

    def status(self, policy):
        return self.limiter.status(policy)["policies"][0]
