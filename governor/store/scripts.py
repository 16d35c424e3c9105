"""Bundles each script with the modules that it requires, since Redis's Lua has no `require` of its own."""

import re
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

# Redis runs a script from the top at each call, so a module runs only when something first asks for it.
# The modules are branches of one function, since a function for each would be built at each call too.
_LOADER = """local loaded, run_module = {}
local function require(name)
  loaded[name] = loaded[name] or run_module(name) or true
  return loaded[name]
end
function run_module(name)
"""

_MAIN = "local function run_main() {}end\nlocal result = run_main()\nreturn require('journal')(result)\n"

# Indents and lines of comment, which a nearly full Redis has no room for. The lines stay, for `locate`.
_SPARE = re.compile(r"^ *(--.*)?", re.MULTILINE)


class Script(NamedTuple):
    sha: str
    source: str
    starts: dict[str, int]
    """The line of `source` on which each file begins."""

    def locate(self, error: str) -> str:
        """Rewrites the line numbers in one of Redis's errors as files and their lines."""

        def place(match: re.Match[str]) -> str:
            line = int(match[1])
            start, name = max(((at, name) for name, at in self.starts.items() if at <= line), default=(1, "loader"))
            return f"{name}.lua:{line - start + 1}"

        return re.sub(r"@?user_script: ?(\d+)", place, error)


@cache
def script(name: str) -> Script:
    texts, wanted = {}, [name, "lib/journal"]
    while wanted:
        if (path := wanted.pop(0)) not in texts:
            texts[path] = (files(__package__) / "lua" / f"{path}.lua").read_text(encoding="utf-8")
            wanted += (f"lib/{module}" for module in re.findall(r"require\('(\w+)'\)", texts[path]))
    source, starts = _LOADER, {}
    texts[name] = texts.pop(name)  # it runs last; the modules that it needs most come first
    for path, text in texts.items():
        source += "end\n" if path == name else f"if name == '{path.removeprefix('lib/')}' then\n"
        starts[path] = source.count("\n") + 1
        text = _SPARE.sub("", text)
        source += _MAIN.format(text) if path == name else f"{text}end\n"
    return Script(sha1(source.encode(), usedforsecurity=False).hexdigest(), source, starts)
