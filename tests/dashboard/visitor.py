"""A person at the dashboard, without a browser."""

import html
import re

from werkzeug.test import Client


def words(response):
    """What a page says."""
    return " ".join(
        html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</(dt|dd|td|th|li|p|h\d)>", " ", response.text))).split()
    )


def hidden_fields(response):
    found = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)">', response.text)
    return {name: html.unescape(value) for name, value in found}


class Visitor(Client):
    def __init__(self, limiter, allow_changes=True):
        super().__init__(limiter.dashboard(allow_changes))

    def read(self, path="/", **query):
        response = self.get(path, query_string=query)
        assert response.status_code == 200, response.text
        return words(response)

    def token(self, policy="api"):
        return hidden_fields(self.get("/policy", query_string={"name": policy}))["csrf_token"]

    def ask(self, action, policy="api", **fields):
        """Returns the confirmation, or the refusal."""
        return self.post(f"/{action}", data={"policy": policy, "csrf_token": self.token(policy)} | fields)

    def confirm(self, question):
        assert question.status_code == 200, words(question)
        return words(self.post(question.request.path, data=hidden_fields(question), follow_redirects=True))
